"""Ranks that share a GPU while another on their node has none."""

from collections.abc import Iterator

from distprof.analysis.findings import Finding, _gpus
from distprof.analysis.study import Study
from distprof.model import words


def find(study: Study) -> Iterator[Finding]:
    if not (shared := _gpus.crowded(list(_gpus.uses(study)))):
        return
    worst = max(shared, key=lambda use: use.busy * len(use.ranks))
    spare = [gpu.index for gpu in worst.node.gpus if not worst.node.ranks_on(gpu)]
    cost_s = study.runtime_s * worst.busy / 100 * (1 - 1 / min(len(worst.ranks), 1 + len(spare)))
    summary = (
        f"{words.ranks(worst.ranks).capitalize()} shared {_gpus.names([worst])}, while no rank "
        f"used GPU {words.ranges(spare, 4)}."
    )
    if len(shared) > 1:
        summary += f" In all, {len(shared):,} GPUs are shared like this."
    variable = "ROCR" if worst.gpu.info["vendor"] == "AMD" else "CUDA"
    advice = (
        "Give each rank its own: srun --gpus-per-task=1, or "
        f"{variable}_VISIBLE_DEVICES=$SLURM_LOCALID."
    )
    evidence: dict[str, object] = {"busy": worst.busy, "unused": spare}
    yield Finding(
        "gpu_shared",
        _gpus.ranks_of(shared),
        "gpu_shared",
        cost_s,
        summary,
        advice,
        [study.window],
        evidence,
    )
