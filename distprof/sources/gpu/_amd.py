"""AMD GPUs through the amdsmi package.

Readings use the package's low-level binding. Its dictionaries cost more than the reads
themselves, and let some of the "no value" marks through as numbers.
"""

import ctypes
import importlib
import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from distprof.capture import gpu_series
from distprof.contract.gpu_devices import pci_address
from distprof.sources.gpu._amd_metrics import MetricsTable
from distprof.sources.gpu._kfd import Topology
from distprof.sources.gpu._vendor import Agent, Readings, Unreadable, Warn

_SUCCESS, _NOT_SUPPORTED, _UNEXPECTED_DATA = 0, 2, 43
_FAILURES_IN_A_ROW = 3  # of a call that has never worked, before it counts as unsupported
_VRAM, _JUNCTION, _CURRENT = 0, 1, 0  # values of amdsmi's enums, the same in every version
_NO_VALUE = {0xFFFF, 0xFFFF_FFFF, 0xFFFF_FFFF_FFFF_FFFF, -1}


def load() -> Any:
    """ROCm's own copy comes first, since it is sure to match the library."""
    homes = filter(None, (os.environ.get("ROCM_PATH"), "/opt/rocm"))
    folders = [f"{home}/share/amd_smi" for home in homes]
    problems, path = [], sys.path
    for first in (*([f] for f in dict.fromkeys(folders) if os.path.isdir(f"{f}/amdsmi")), []):
        sys.path = first + path
        try:
            with redirect_stdout(io.StringIO()):
                amdsmi = importlib.import_module("amdsmi")
                amdsmi.amdsmi_init()
        except Exception as error:  # noqa: BLE001 - a missing library raises KeyError, and worse
            where = first[0] if first else "the installed amdsmi"
            problems.append(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}")
            for name in [name for name in sys.modules if name.partition(".")[0] == "amdsmi"]:
                del sys.modules[name]
        else:
            return amdsmi
        finally:
            sys.path = path
    raise Unreadable(
        f"cannot read the AMD GPUs ({problems[0]}); load your ROCm module, or set ROCM_PATH"
    )


class Amd:
    def __init__(self, root: Path) -> None:
        topology = Topology(root)
        self.agents, self.count = topology.agents, topology.count
        self.processes = topology.processes
        self._handles: dict[str, Any] = {}

    def connect(self) -> None:
        self._amdsmi = amdsmi = load()
        for handle in amdsmi.amdsmi_get_processor_handles():
            with suppress(amdsmi.AmdSmiException):
                bdf = amdsmi.amdsmi_get_gpu_bdf_id(handle)
                self._handles[pci_address(bdf >> 32, bdf & 0xFFFF | bdf >> 28 & 7)] = handle
        version = amdsmi.amdsmi_get_lib_version()
        parts = (version[key] for key in ("year", "major", "minor", "release") if key in version)
        library = f"amdsmi {'.'.join(map(str, parts))}"
        for agent in self.agents:
            agent.library = library
            if agent.pci in self._handles and not agent.model:
                with suppress(amdsmi.AmdSmiException):
                    name = amdsmi.amdsmi_get_gpu_asic_info(self._handles[agent.pci])["market_name"]
                    agent.model = None if name == "N/A" else name

    def reader(self, agent: Agent, metrics: frozenset[str], warn: Warn) -> Callable[[], Readings]:
        if agent.pci not in self._handles:
            warn(f"{agent.library} does not list the GPU at {agent.pci}; try a newer ROCm")
            return dict
        binding = self._amdsmi.amdsmi_wrapper
        return _Reader(binding, self._handles[agent.pci], agent, metrics, warn).read


class _Call:
    """A function that fills in `result`. One that this device does not support is given up."""

    def __init__(self, function: Any, *arguments: object, result: Any) -> None:
        self._function, self._arguments = function, (*arguments, ctypes.byref(result))
        self.result = result
        self.status = _SUCCESS
        self._has_worked, self._failures = False, 0

    def __call__(self) -> bool:
        if self._failures >= _FAILURES_IN_A_ROW:
            return False
        self.status = int(self._function(*self._arguments))
        if self.status == _SUCCESS:
            self._has_worked, self._failures = True, 0
        elif not self._has_worked:
            self._failures += self.status == _NOT_SUPPORTED
        return self.status == _SUCCESS


class _Reader:
    def __init__(
        self, binding: Any, handle: Any, agent: Agent, metrics: frozenset[str], warn: Warn
    ) -> None:
        self._agent, self._metrics, self._warn = agent, metrics, warn
        self._is_partition = not agent.pci.endswith(".0")
        raw = binding.amdsmi_gpu_metrics_t()
        self._table, self._mismatches = MetricsTable(raw, metrics), 0
        self._read_table = _Call(binding.amdsmi_get_gpu_metrics_info, handle, result=raw)
        self._temperature = _Call(
            binding.amdsmi_get_temp_metric, handle, _JUNCTION, _CURRENT, result=ctypes.c_int64()
        )
        if self._is_partition:  # where the finer call fails
            usage = binding.amdsmi_vram_usage_t()
            call = _Call(binding.amdsmi_get_gpu_vram_usage, handle, result=usage)
            self._memory = call, "vram_used", 1 << 20
        else:
            used = ctypes.c_uint64()
            call = _Call(binding.amdsmi_get_gpu_memory_usage, handle, _VRAM, result=used)
            self._memory = call, "value", 1

    def read(self) -> Readings:
        readings: Readings = {}
        if self._table.is_wanted and not self._is_partition:  # the first one's table covers all
            if self._read_table():
                readings, self._mismatches = self._table.decode(), -sys.maxsize
            elif self._read_table.status == _UNEXPECTED_DATA:
                self._mismatches += 1
                if self._mismatches == _FAILURES_IN_A_ROW:
                    self._table.is_wanted = False
                    self._warn(
                        f"{self._agent.library} is older than the GPU driver, so only temperature "
                        "and memory are read; load a newer ROCm"
                    )
        if "temp" in self._metrics and gpu_series.TEMPERATURE not in readings:
            self._take(readings, gpu_series.TEMPERATURE, self._temperature, "value")
        if "mem_usage" in self._metrics:
            self._take(readings, gpu_series.MEMORY, *self._memory)
        return readings

    @staticmethod
    def _take(readings: Readings, name: str, call: _Call, field: str, scale: int = 1) -> None:
        if call() and (value := getattr(call.result, field)) not in _NO_VALUE:
            readings[name] = value * scale
