"""distprof-sbatch: sbatch, and a small dependent job that merges what the first one leaves."""

import os
import re
import shlex
import subprocess
import sys

from distprof.contract.errors import UserError, message
from distprof.contract.options import RUNS_VARIABLE
from distprof_launcher.inheritance import Inheritance
from distprof_slurm import distprof_command

USAGE = """\
usage: distprof-sbatch [sbatch options] job.sh [arguments]

Submits the job, and a one-core job that runs after it and writes the trace and report of any of
its runs that was killed before it could. The script itself uses srun distprof -- ./app.
The output and status are those of sbatch."""

_SUBMITTED = re.compile(r"(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?")
_INHERITED = {"account": "%a", "partition": "%P", "qos": "%q", "chdir": "%Z"}


def main(words: list[str], inheritance: Inheritance) -> int:
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    runs = os.path.abspath(f".distprof-runs-{os.urandom(6).hex()}")
    environment, job = inheritance.environment, None
    try:
        sbatch = subprocess.Popen(
            ["sbatch", *words],
            env=environment | {RUNS_VARIABLE: runs},
            stdout=subprocess.PIPE,
            text=True,
            close_fds=False,
        )
    except FileNotFoundError:
        raise UserError("sbatch: command not found") from None
    with sbatch:
        for line in sbatch.stdout or ():  # with --wait, the id comes long before the end
            print(line, end="", flush=True)
            if not job and (job := _SUBMITTED.fullmatch(line.strip())):
                _submit_finisher(job[1], job[2], runs, environment)
    if not job and sbatch.returncode == 0 and {"-Q", "--quiet"}.intersection(words):
        sys.stderr.write(
            message("with --quiet there is no job id, and so no job to merge its runs")
        )
    return sbatch.returncode if sbatch.returncode >= 0 else 128 - sbatch.returncode


def _submit_finisher(job: str, cluster: str | None, runs: str, environment: dict[str, str]) -> None:
    # Those variables size the user's own job.
    env = {k: v for k, v in environment.items() if not k.startswith(("SBATCH_", "SQUEUE_"))}
    flags = [f"--clusters={cluster}"] if cluster else []
    query = ["squeue", *flags, "-h", "-t", "all", "-j", job, "-o", "\t".join(_INHERITED.values())]
    lines = subprocess.run(query, env=env, capture_output=True, text=True).stdout.splitlines()
    for name, value in zip(_INHERITED, lines[-1].split("\t") if lines else (), strict=False):
        flags += [f"--{name}={value}"] if value not in ("", "(null)") else []

    outputs = [runs, environment.get("DISTPROF_OUTPUT") or "distprof-out"]
    merge = shlex.join([distprof_command(), "merge", "--unmerged", "--", *outputs])
    script = f'said=$({merge} 2>&1); [ -z "$said" ] || echo "$said" >>distprof-{job}.out'
    flags += [f"--dependency=afterany:{job}", f"--job-name=distprof-{job}", "--output=/dev/null"]
    flags += ["--nodes=1", "--ntasks=1", "--time=30", "--time-min=5"]
    finisher = ["sbatch", *flags, f"--wrap={script}; rm -rf {shlex.quote(runs)}"]
    done = subprocess.run(finisher, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.stderr.write(
            message(
                f"job {job} is submitted, but Slurm refused the job that would merge its runs "
                f"({' '.join(done.stderr.split())}); if it is killed, use distprof report"
            )
        )
