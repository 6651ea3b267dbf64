#!/bin/bash
# distprof-sbatch cpu.sbatch ./app [arguments]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# pmix is for Open MPI. MPICH and its relatives need pmi2, and Cray MPICH no option.
srun --mpi=pmix distprof -- "$@"
