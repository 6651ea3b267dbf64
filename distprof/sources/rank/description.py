"""Each rank's command, affinity and settings."""

import os
import re

from distprof.sources import Context

# Names, not prefixes: launchers keep keys among their own variables.
_RECORDED = re.compile(
    r"""OMP_(NUM_THREADS|PLACES|PROC_BIND|SCHEDULE|WAIT_POLICY) | (MKL|OPENBLAS)_NUM_THREADS
    | GOMP_CPU_AFFINITY | KMP_AFFINITY | (CUDA|HIP|ROCR)_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL
    | HSA_XNACK | MPICH_GPU_SUPPORT_ENABLED | FI_PROVIDER | UCX_TLS | OMPI_MCA_(btl|mtl|pml)
    | I_MPI_(FABRICS|PIN_DOMAIN) | LOADEDMODULES | PBS_JOBID | LSB_JOBID | FLUX_JOB_ID
    | SLURM_(JOB_(ID|NAME|PARTITION|NODELIST) | STEP_(ID|NODELIST) | ARRAY_(JOB|TASK)_ID
             | RESTART_COUNT | CLUSTER_NAME | CPUS_PER_TASK)""",
    re.VERBOSE,
)

MASK = "***"
_SECRET = r"(?:token|key|passw(?:or)?d|passphrase|secret|credentials?|auth(?:orization)?|pass|pwd)"
# The last word of the name counts: --api-key and HF_TOKEN, but not --tokenizer or --max-tokens.
_SECRET_NAME = rf"(?<!by){_SECRET}(?:[-_.]?(?:id|value))?"
_SECRET_FLAG = re.compile(rf"-[\w.-]*{_SECRET_NAME}", re.IGNORECASE)
_VALUE = r"""(?:(?:bearer|basic)\s+)?(?:"[^"]*"|'[^']*'|[^\s&]+)"""
_SECRETS_WITHIN = re.compile(
    rf"""({_SECRET_NAME}["']?\s*[=:]\s*){_VALUE}
    | ((?<!\S)-[\w.-]{{0,64}}{_SECRET_NAME}\s+){_VALUE}
    | (://[^/\s:@]*:)[^/\s]+(?=@)""",
    re.IGNORECASE | re.VERBOSE,
)
_MAX_WORDS, _MAX_LENGTH = 256, 4096


def masked(command: list[str]) -> list[str]:
    """Hide the values of arguments named like secrets, also inside `sh -c` text and URLs."""
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        name, assigns, _ = word.partition("=")
        if _SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
            words.append(MASK)
        elif assigns and name.startswith("-") and _SECRET_FLAG.fullmatch(name):
            words.append(f"{name}={MASK}")
        else:
            words.append(_SECRETS_WITHIN.sub(lambda m: f"{m[m.lastindex or 0]}{MASK}", word))
    return words


def _text(word: str) -> str:
    text = os.fsencode(word).decode(errors="backslashreplace")
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}..."


class Description:
    doorbell: int | None = None

    def __init__(self, context: Context) -> None:
        self._recorder, self._rank = context.recorder, (rank := context.assignment)
        self._was_told = False
        command = [_text(word) for word in masked(rank.command[:_MAX_WORDS])]
        if (more := len(rank.command) - _MAX_WORDS) > 0:
            command.append(f"... and {more} more")
        context.recorder.fact(
            "process",
            pid=rank.pid,
            time=rank.started,
            local_rank=rank.identity.local_rank,
            command=command,
            affinity=rank.affinity,
            environment={
                name: _text(value)
                for name, value in sorted(rank.environment.items())
                if _RECORDED.fullmatch(name)
            },
        )

    def sample(self, now: int) -> None:
        pass

    def drain(self, last: bool) -> bool:
        number, when, is_from_slurm = self._rank.told_to_end
        if not when or self._was_told:
            return False
        self._was_told = True
        self._recorder.fact("told_to_end", signal=number, time=when, by_slurm=bool(is_from_slurm))
        return not last


SOURCE = Description
