"""The kernel files (sysfs, KFD topology, /dev) of simulated AMD GPUs."""

import argparse
import fcntl
import json
from pathlib import Path
from typing import NamedTuple

import linux
import metrics


class Model(NamedTuple):
    device_id: int
    revision: int  # of the gpu_metrics table: 1.<revision>
    gfx_target: int
    compute_units: int
    vram_gib: int
    dies: int
    partitions: int


MODELS = {
    "mi250x": Model(0x7408, 3, 90010, 110, 64, 1, 1),
    "mi300x-v15": Model(0x74A1, 5, 90402, 304, 192, 8, 1),
    "mi300x-v16": Model(0x74A1, 6, 90402, 304, 192, 8, 1),
    "mi300x": Model(0x74A1, 8, 90402, 304, 192, 8, 1),
    "mi300x-cpx": Model(0x74A1, 8, 90402, 304, 192, 8, 8),
}
# PCI buses in KFD order, which as on real nodes is not PCI order.
BUSES = [0xC1, 0x05, 0x85, 0x26, 0xE5, 0x46, 0xA6, 0x65]
SENSORS = ("busy", "power", "temperature", "clock", "throttle", "energy")  # %, W, C, MHz, %, J
GIB = 1 << 30

CLASS = Path("/sys/class")
KFD_NODES = CLASS / "kfd/kfd/topology/nodes"
TREE = CLASS / "simulated"  # links gpu0, gpu1, ... (in PCI order) to their folders


def parse(text: str) -> tuple[str, int]:
    """Parse MODEL:COUNT for argparse."""
    model, _, count = text.partition(":")
    if model not in MODELS or not count.isdecimal() or not 1 <= int(count) <= 8:
        raise argparse.ArgumentTypeError(
            f"expected one of {', '.join(MODELS)}, a colon, and a count from 1 to 8"
        )
    return model, int(count)


def plug_in(name: str, count: int, node: int = 0) -> Path:
    """Add GPUs to this (private) mount namespace and return their tree.

    `node` makes the unique ids differ between the nodes of a cluster.
    """
    linux.make_extensible(CLASS, hide={"drm", "hwmon", "kfd", TREE.name})
    linux.make_extensible(Path("/sys/module"), hide={"amdgpu"})
    linux.make_extensible(Path("/dev"), hide={"dri", "kfd"})
    _put(Path("/sys/module/amdgpu"), initstate="live", version="6.14.14")
    _put(Path("/dev"), kfd="")
    for empty in ("hwmon", "scsi_host", "kfd/kfd/proc"):
        _put(CLASS / empty)
    cpu = _properties(
        cpu_cores_count=2,
        simd_count=0,
        location_id=0,
        domain=0,
        drm_render_minor=0,
        hive_id=0,
    )
    _put(KFD_NODES / "0", gpu_id=0, name="", properties=cpu)
    _put(KFD_NODES / "0/io_links")

    model, buses = MODELS[name], BUSES[:count]
    for position, bus in enumerate(buses):
        index = sorted(buses).index(bus)
        unique_id = 0xA1B2C3D400000000 | node << 8 | index
        _add_device(name, index, bus, unique_id)
        for partition in range(model.partitions):
            card = position * model.partitions + partition
            _add_drm(model, index, bus, partition, card)
            _add_kfd(model, unique_id, bus, partition, card)
    return TREE


def update(tree: Path, index: int, **readings: int | None) -> None:
    """Change some of a GPU's SENSORS at once. None removes the sensor."""
    device = tree / f"gpu{index}"
    with (device / "state.json").open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.load(file) | readings
        model = MODELS[state["model"]]
        busy, power, temperature = (state[name] for name in SENSORS[:3])
        if state.get("throttle") is not None:  # each update is 100 ticks of the firmware
            state["ticks"] = state.get("ticks", 0) + 100
            state["throttled_ticks"] = state.get("throttled_ticks", 0) + state["throttle"]
        table = metrics.table(model.revision, model.partitions, state)
        _put(device, gpu_metrics=table, gpu_busy_percent=busy)
        power_file = "power1_average" if model.revision == 3 else "power1_input"
        _put(
            device / f"hwmon/hwmon{index}",
            temp2_label=None if temperature is None else "junction",
            temp2_input=None if temperature is None else temperature * 1000,
            **{power_file: None if power is None else power * 1_000_000},
        )
        file.seek(0)
        file.truncate()
        json.dump(state, file)


def _add_device(name: str, index: int, bus: int, unique_id: int) -> None:
    """Write the PCI device's folder."""
    model, device = MODELS[name], _pci_folder(bus)
    _link(TREE / f"gpu{index}", Path(device.name))
    hwmon = device / f"hwmon/hwmon{index}"
    _put(
        device,
        vendor="0x1002",
        device=hex(model.device_id),
        subsystem_vendor="0x1002",
        subsystem_device=hex(model.device_id),
        revision="0x00",
        unique_id=f"{unique_id:x}",
        product_name=f"Simulated {name}",
        serial_number=f"6922{index // 2 if name == 'mi250x' else index:08}",  # two dies to a card
        uevent=f"DRIVER=amdgpu\nPCI_SLOT_NAME={device.name}",
        numa_node=0,
        local_cpulist="0-1",
        xgmi_physical_id=index,
        mem_busy_percent=metrics.CONSTANTS["umc"],
        mem_info_vram_total=model.vram_gib * GIB,
        mem_info_vram_used=(index + 1) * GIB,
        mem_info_vis_vram_total=model.vram_gib * GIB,
        mem_info_vis_vram_used=(index + 1) * GIB,
        mem_info_gtt_total=64 * GIB,
        mem_info_gtt_used=1 << 24,
        pp_dpm_sclk="0: 500Mhz\n1: 2100Mhz *",
        pp_dpm_mclk="0: 900Mhz\n1: 1300Mhz *",
        max_link_width=16,
        max_link_speed="32.0 GT/s PCIe",
    )
    _put(hwmon, name="amdgpu", temp3_label="mem", temp3_input=52_000)
    _put(hwmon, power1_label="PPT", power1_cap=750_000_000)
    if model.revision == 3:
        _put(hwmon, temp1_label="edge", temp1_input=48_000)
    else:
        _put(
            device,
            current_compute_partition="CPX" if model.partitions > 1 else "SPX",
            available_compute_partition="SPX, DPX, QPX, CPX",
            current_memory_partition="NPS1",
        )
    _link(hwmon / "device", device)
    _link(CLASS / "hwmon" / hwmon.name, hwmon)
    (device / "state.json").write_text(json.dumps({"model": name}))
    update(TREE, index, busy=70 + index, power=400 + index, temperature=60 + index)


def _add_drm(model: Model, index: int, bus: int, partition: int, card: int) -> None:
    """Write one partition's DRM nodes. Only the first is backed by the PCI device."""
    device = TREE / f"amdgpu_xcp_{card}" if partition else _pci_folder(bus)
    vram = model.vram_gib * GIB // model.partitions
    units = model.compute_units // model.partitions
    answers = f"{bus} {model.device_id} {vram} {(index + 1) * GIB} {units}"
    for name in (f"card{card}", f"renderD{128 + card}"):
        _link(device / "drm" / name / "device", device)
        _link(CLASS / "drm" / name, device / "drm" / name)
        _put(Path("/dev/dri"), **{name: answers})  # read by fakedrm.c


def _add_kfd(model: Model, unique_id: int, bus: int, partition: int, card: int) -> None:
    """Write one partition's KFD topology node."""
    number = card + 1  # node 0 is the CPU
    node = KFD_NODES / str(number)
    gpu = _properties(
        cpu_cores_count=0,
        simd_count=model.compute_units * 4 // model.partitions,
        simd_per_cu=4,
        wave_front_size=64,
        array_count=8 if model.dies == 1 else 32 // model.partitions,
        simd_arrays_per_engine=1,
        cu_per_simd_array=14 if model.dies == 1 else 10,
        num_xcc=model.dies // model.partitions,
        gfx_target_version=model.gfx_target,
        vendor_id=0x1002,
        device_id=model.device_id,
        domain=0,
        location_id=bus << 8 | partition,
        drm_render_minor=128 + card,
        hive_id=77,
        unique_id=unique_id,
        mem_banks_count=1,
        io_links_count=1,
        caches_count=0,
    )
    memory = _properties(
        heap_type=1,
        size_in_bytes=model.vram_gib * GIB // model.partitions,
        flags=0,
        width=8192,
        mem_clk_max=1300,
    )
    link_to_cpu = _properties(
        type=2,
        node_from=number,
        node_to=0,
        weight=20,
        min_bandwidth=0,
        max_bandwidth=64000,
        flags=1,
    )
    _put(node, gpu_id=1000 + number, name="ip discovery", properties=gpu)
    _put(node / "mem_banks/0", properties=memory)
    _put(node / "io_links/0", properties=link_to_cpu)


def _pci_folder(bus: int) -> Path:
    # The old library loops for ever on a DRM link without a PCI address in it.
    return TREE / f"0000:{bus:02x}:00.0"


def _properties(**values: int) -> str:
    return "\n".join(f"{key} {value}" for key, value in values.items())


def _put(folder: Path, **files: object) -> None:
    """Write files by rename, so that no reader sees half of one. None deletes."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        if value is None:
            (folder / name).unlink(missing_ok=True)
            continue
        draft = folder / ".draft"
        draft.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
        draft.replace(folder / name)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
