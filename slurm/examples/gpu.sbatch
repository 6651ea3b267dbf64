#!/bin/bash
# distprof-sbatch --gpus-per-node=2 gpu.sbatch ./app [arguments]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

# One GPU for each rank. distprof sees a binding that is made after it has started.
bind='export ROCR_VISIBLE_DEVICES=$SLURM_LOCALID; exec "$@"'
[[ -e /dev/nvidiactl ]] && bind=${bind/ROCR/CUDA}

distprof-srun --mpi=pmix -- bash -c "$bind" bind "$@"
