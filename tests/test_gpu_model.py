"""Binding, energy and topology, on inputs with known answers."""

import tarfile

import pytest

from distprof.capture import gpu_series
from distprof.capture.series import ABSENT
from distprof.model import gpus
from distprof.model.job import Gpu
from distprof.model.loading import load
from distprof.sources.gpu._kfd import Topology
from tests.support import VENDOR_DATA
from tests.support.built import SECOND, BuiltRun


@pytest.mark.parametrize(
    ("vendor", "variables", "expected"),
    [
        ("AMD", "", "abcd"),
        ("AMD", "ROCR=3,1,2 HIP=2,0", "cd"),
        ("AMD", "HIP=1 CUDA=2", "b"),
        ("AMD", "HIP= CUDA=2", "c"),
        ("AMD", "ROCR=", ""),
        ("AMD", "ROCR=0,0,1", "a"),
        ("AMD", "ROCR=2,9,1", "c"),
        ("AMD", "ROCR=GPU-0D,1", "db"),
        ("AMD", "ROCR=GPU-0", ""),
        ("NVIDIA", "CUDA=2,-1,0 ROCR=1", "c"),
        ("NVIDIA", "CUDA=GPU-0b", "b"),
        ("NVIDIA", "CUDA=", ""),
    ],
)
def test_visible_devices(vendor, variables, expected):
    usable = [Gpu(0, name, {"vendor": vendor, "uuid": f"GPU-0{name}11"}, {}) for name in "abcd"]
    pairs = (word.split("=") for word in variables.split())
    settings = {f"{name}_VISIBLE_DEVICES": value for name, value in pairs}
    assert "".join(gpu.pci for gpu in gpus.visible(usable, settings)) == expected


@pytest.mark.parametrize(
    ("meter", "joules"),
    [
        ([5000, 5110, 5220, 5330, 5440], 440),
        ([5000, ABSENT, 5300, ABSENT, ABSENT], 500),  # killed before the next slow reading
        ([5000, 5110, 20, 130, 240], 430),  # reset
        ([7, 7, 7, 7, 7], 400),
        ([ABSENT] * 5, 400),
    ],
)
def test_energy_is_the_drivers_count_wherever_there_is_one(tmp_path, meter, joules):
    run = BuiltRun(tmp_path)
    stream = run.stream("gpu")
    stream.fact("agent", type="GPU", index=0, pci="a", package="a")
    table = stream.table([gpu_series.series(name, 0) for name in ("Power", "Energy")])
    for second, total in enumerate(meter):
        table.add(second * SECOND, 100, total)
    run.flush(stream, last=True)
    assert load([run.write()], False).nodes[0].gpus[0].energy_j == pytest.approx(joules)


def kfd_tree(root, hidden=()):
    """Two cards of four partitions, the later address first."""
    for node, (bus, partition) in enumerate((b, p) for b in (0xC1, 0x05) for p in range(4)):
        card = root / f"sys/devices/0000:{bus:02x}:00.0"
        folder, link = root / f"sys/class/kfd/kfd/topology/nodes/{node}", f"renderD{128 + node}"
        for each in (card, folder, root / "dev/dri", root / "sys/class/drm" / link):
            each.mkdir(parents=True, exist_ok=True)
        (card / "vendor").write_text("0x1002\n")
        (root / "sys/class/drm" / link / "device").symlink_to(card if partition == 0 else root)
        (root / "dev/dri" / link).touch()
        if node not in hidden:
            text = f"simd_count 8 location_id {bus << 8 | partition} drm_render_minor {128 + node}"
            (folder / "properties").write_text(text)
    return Topology(root)


def test_a_gpu_keeps_its_number_when_a_cgroup_hides_the_others(tmp_path):
    whole, part = kfd_tree(tmp_path / "a"), kfd_tree(tmp_path / "b", {0, 1, 3, 4, 5, 6, 7})
    assert [agent.index for agent in whole.agents] == [4, 5, 6, 7, 0, 1, 2, 3]
    assert ([(a.index, a.pci) for a in part.agents], part.count) == ([(6, "0000:c1:00.2")], 8)


def test_a_real_mi308_topology(tmp_path):
    archive = VENDOR_DATA / "kfd_topology/topology-parsing-mi308.tar.gz"
    if not archive.exists():
        pytest.skip("needs the vendor files")
    with tarfile.open(archive) as files:
        files.extractall(tmp_path / "unpacked", filter="data")
    (tmp_path / "sys/class/kfd/kfd/topology").mkdir(parents=True)
    next((tmp_path / "unpacked").rglob("nodes")).rename(
        tmp_path / "sys/class/kfd/kfd/topology/nodes"
    )
    (tmp_path / "dev/dri").mkdir(parents=True)
    for minor in range(128, 256):
        (tmp_path / f"dev/dri/renderD{minor}").touch()
    agents = Topology(tmp_path).agents
    assert sorted(agent.index for agent in agents) == list(range(32))
    assert len({agent.package for agent in agents}) == 8
    assert {agent.architecture for agent in agents} == {"gfx942"}
