"""The NVIDIA reader's handling of errors, over a simulated NVML. tests/hardware has the rest."""

from types import SimpleNamespace

import pynvml
import pytest

from distprof.sources.gpu._nvidia import Nvidia
from distprof.sources.gpu._vendor import Unreadable


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    queries = (name[4:] for name in dir(pynvml) if name.startswith("nvmlDeviceGet"))
    answer(**dict.fromkeys(queries, failing(pynvml.NVML_ERROR_NOT_SUPPORTED)))
    answer(
        Init=lambda: None,
        SystemGetNVMLVersion=lambda: "13",
        DeviceGetCount=lambda: 1,
        DeviceGetHandleByIndex=lambda index: index,
        DeviceGetPciInfo=lambda _: SimpleNamespace(domain=0, bus=0x8A, device=0),
        DeviceGetUUID=lambda _: "GPU-1",
        DeviceGetName=lambda _: "Simulated",
    )
    return answer


def test_an_unsupported_query_is_dropped_and_a_failed_one_is_tried_again(nvml, tmp_path):
    for address in ("0000:17:00.0", "0000:8A:00.0"):
        (tmp_path / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
    vendor = Nvidia(tmp_path)
    vendor.connect()
    [agent] = vendor.agents
    assert (agent.index, agent.pci, vendor.count) == (1, "0000:8a:00.0", 2)

    read = vendor.reader(agent, frozenset({"temp", "clock", "power"}), pytest.fail)
    nvml(DeviceGetTemperature=failing(pynvml.NVML_ERROR_UNKNOWN), DeviceGetPowerUsage=lambda _: 250)
    assert read() == {"Power": 0.25}
    nvml(DeviceGetTemperature=lambda *_: 61, DeviceGetClockInfo=lambda *_: 1980)
    assert read() == {"Power": 0.25, "Temperature": 61}


def test_a_driver_that_does_not_start_is_named(nvml, tmp_path):
    nvml(Init=failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(Unreadable, match="version mismatch"):
        Nvidia(tmp_path).connect()
