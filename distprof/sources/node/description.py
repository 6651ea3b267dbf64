"""Each node's kernel, processors, NUMA layout and memory size."""

import os
from collections import defaultdict

from distprof.sources import Context
from distprof.sources.kernel_files import field


class Description:
    def __init__(self, context: Context) -> None:
        system, recorder = os.uname(), context.recorder
        packages = defaultdict(list)
        for block in (context.root / "proc/cpuinfo").read_text().split("\n\n"):
            lines = (line.partition(":") for line in block.splitlines())
            if "processor" in (cpu := {name.strip(): value.strip() for name, _, value in lines}):
                topology = context.root / f"sys/devices/system/cpu/cpu{cpu['processor']}/topology"
                package, core = (
                    path.read_text().strip() if path.exists() else cpu.get(key)
                    for path, key in (
                        (topology / "physical_package_id", "physical id"),
                        (topology / "core_id", "core id"),
                    )
                )
                packages[package].append((core or cpu["processor"], _model(cpu)))

        for index, cpus in enumerate(packages.values()):
            cores = len({core for core, _ in cpus})
            recorder.fact(
                "agent", type="CPU", index=index, model=cpus[0][1], cores=cores, threads=len(cpus)
            )
        numa = (context.root / "sys/devices/system/node").glob("node[0-9]*/cpulist")
        numa_cpus = {int(path.parent.name[4:]): path.read_text().strip() for path in numa}
        recorder.fact(
            "node",
            kernel=f"{system.sysname} {system.release}",
            architecture=system.machine,
            cpu_model=next((cpus[0][1] for cpus in packages.values()), None),
            sockets=len(packages),
            cpus=sum(map(len, packages.values())),
            numa_cpus=[numa_cpus[node] for node in sorted(numa_cpus)],
            memory_bytes=field((context.root / "proc/meminfo").read_bytes(), b"MemTotal:") * 1024,
        )

    def sample(self, now: int) -> None:
        pass


def _model(cpu: dict[str, str]) -> str:
    if "CPU part" in cpu and "model name" not in cpu:  # Arm kernels give only numbers
        return f"Arm implementer {cpu.get('CPU implementer')} part {cpu['CPU part']}"
    return cpu.get("model name", "unknown")


SOURCE = Description
