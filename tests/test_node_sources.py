import pytest

from distprof.sources import Unavailable
from distprof.sources.kernel_files import JIFFY_S
from distprof.sources.node import (
    cpu,
    description,
    frequency,
    infiniband,
    memory,
    memory_cgroup,
    network,
    pressure,
    rapl,
)
from tests.support.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_cpu_is_a_share_of_all_cores(machine):
    second = round(1 / JIFFY_S)
    lines = (f"cpu  {t} 0 {t} {2 * t} 0 0 0 0 0 0\ncpu0\ncpu1\ncpu2\ncpu3" for t in (0, second))
    values = machine.values(cpu, *({"proc/stat": line} for line in lines))
    assert (values["CPU"][0], values["CPU System"][0]) == (50, 25)


def test_memory(machine):
    text = "MemTotal: 9 kB\nMemAvailable: 4 kB\nCached: 2 kB\nSwapTotal: 3 kB\nSwapFree: 2 kB"
    values = machine.values(memory, {"proc/meminfo": text})
    assert values == {"Memory": [5120], "Page Cache": [2048], "Swap": [1024]}


def test_cgroup_v2_is_read_where_the_limit_is(machine):
    job = "sys/fs/cgroup/slurm/job_7"
    files = {
        "proc/self/cgroup": "0::/slurm/job_7/step_0",
        "proc/self/mountinfo": "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        f"{job}/memory.current": 10,
        f"{job}/memory.max": 99,
        f"{job}/memory.events": "oom 0\noom_kill 2",
        f"{job}/step_0/memory.current": 5,
        f"{job}/step_0/memory.max": "max",
    }
    values = machine.values(memory_cgroup, files, {f"{job}/memory.events": "oom 1\noom_kill 3"})
    assert values == {"Job Memory": [10, 10], "Job Memory Limit": [99, 99], "OOM Kills": [0, 1]}


def test_cgroup_v1_without_a_limit_shows_none(machine):
    job = "sys/fs/cgroup/memory/job_7"
    files = {
        "proc/self/cgroup": "4:memory:/job_7\n0::/",
        "proc/self/mountinfo": "1 1 0:1 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
        f"{job}/memory.usage_in_bytes": 10,
        f"{job}/memory.limit_in_bytes": 9223372036854771712,
    }
    assert machine.values(memory_cgroup, files) == {"Job Memory": [10]}


def test_network_leaves_out_loopback_and_bonds(machine):
    def state(n):
        rows = (f"{name}: {n} 0 0 0 0 0 0 0 {2 * n} 0" for name in ("lo", "eth0", "bond0"))
        return {"proc/net/dev": "\n\n" + "\n".join(rows), "sys/class/net/bond0/lower_eth0": ""}

    values = machine.values(network, state(1000), state(1100))
    assert (values["Network In"][0], values["Network Out"][0]) == (100, 200)


def test_infiniband_counts_words(machine):
    port = "sys/class/infiniband/mlx5_0/ports/1/counters/port_"
    states = ({f"{port}rcv_data": 2**60 + n, f"{port}xmit_data": 0} for n in (0, 25))
    assert machine.values(infiniband, *states)["InfiniBand In"][0] == 100


def test_rapl_survives_a_wrap_and_counts_no_part_twice(machine):
    def state(microjoules):
        return {
            f"sys/class/powercap/intel-rapl:{zone}/{file}": content
            for zone, name in (("0", "package-0"), ("0:0", "core"))
            for file, content in (
                ("name", name),
                ("energy_uj", microjoules),
                ("max_energy_range_uj", 10**9),
            )
        }

    assert machine.values(rapl, state(950_000_000), state(50_000_000)) == {"CPU Power": [100, 100]}


def test_frequency(machine):
    files = {f"sys/devices/system/cpu/cpu{n}/cpufreq/scaling_cur_freq": n * 10**6 for n in (1, 3)}
    values = machine.values(frequency, files)
    assert values == {"CPU Frequency Mean": [2000], "CPU Frequency Max": [3000]}


def test_pressure(machine):
    states = (
        {
            f"proc/pressure/{name}": f"some avg10=0 total={n}\nfull total=0"
            for name in pressure._RESOURCES
        }
        for n in (0, 250_000)
    )
    assert machine.values(pressure, *states)["I/O Pressure"][0] == pytest.approx(25)


def test_sockets_cores_and_numa(machine):
    cpus = (
        f"processor: {n}\nmodel name: X\nphysical id: {n // 4}\ncore id: {n % 2}" for n in range(8)
    )
    files = {"proc/cpuinfo": "\n\n".join(cpus), "proc/meminfo": "MemTotal: 1 kB"}
    files |= {f"sys/devices/system/node/node{n}/cpulist": f"{4 * n}-{4 * n + 3}" for n in (0, 1)}
    node = machine.node(description, files)
    assert (node.info["sockets"], node.info["numa_cpus"]) == (2, ["0-3", "4-7"])
    assert [(agent["cores"], agent["threads"]) for agent in node.agents] == [(2, 4), (2, 4)]


@pytest.mark.parametrize("module", [frequency, infiniband, memory_cgroup, pressure, rapl])
def test_what_a_machine_lacks_is_unavailable(machine, module):
    with pytest.raises(Unavailable):
        module.SOURCE(machine.context)
