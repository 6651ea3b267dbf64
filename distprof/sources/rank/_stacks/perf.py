"""One thread's perf event: its registers and a copy of its stack, at intervals of CPU time."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from distprof.contract.host import read_or_empty

_IS_X86 = os.uname().machine == "x86_64"
_OPEN = 298 if _IS_X86 else 241
_REGISTER_MASK = 0xFF01FF if _IS_X86 else (1 << 33) - 1
# From perf's order to DWARF's. In both, the last is then the program counter.
_TO_DWARF = (0, 3, 2, 1, 4, 5, 6, 7, *range(9, 17), 8) if _IS_X86 else tuple(range(33))
STACK_POINTER, REGISTERS = (7 if _IS_X86 else 31), len(_TO_DWARF)

_TIME, _USER_REGISTERS, _USER_STACK = 1 << 2, 1 << 12, 1 << 13
# exclude_kernel, exclude_hv, mmap, watermark, sample_id_all, mmap2, use_clockid
_FLAGS = sum(1 << bit for bit in (5, 6, 8, 14, 18, 23, 25))
_LOST, _SAMPLE, _MMAP2, _ABI_64 = 2, 9, 10, 2
_SET_PERIOD, _CLOSE_ON_EXEC = 0x40082404, 8
_HEAD, _TAIL = 128, 129  # as words of the first page
_HEADER, _MAPPING = struct.Struct("<IHH"), struct.Struct("<8xQQQ8xQ")
_REGISTERS = struct.Struct(f"<qQ{REGISTERS}QQ")
# The ring and the copy, in KiB. Where locked memory runs out, the next pair is tried.
SIZES = ((512, 32), (256, 32), (128, 16), (64, 8), (32, 4))

_libc = ctypes.CDLL(None, use_errno=True)


class Sample(NamedTuple):
    time: int
    registers: list[int]
    stack: bytes


class Mapping(NamedTuple):
    time: int
    start: int
    end: int
    offset: int
    inode: int
    path: str


class Event:
    def __init__(self, tid: int, period_ns: int, sizes: tuple[tuple[int, int], ...]) -> None:
        """Raises OSError, with ENOMEM where no ring can be locked."""
        for ring_kib, copy_kib in sizes:
            size = max(ring_kib << 10, mmap.PAGESIZE)
            self.fd = _open(tid, period_ns, copy_kib << 10, size // 2)
            try:
                self._ring = mmap.mmap(self.fd, mmap.PAGESIZE + size)
                break
            except PermissionError:
                os.close(self.fd)
        else:
            raise OSError(errno.ENOMEM, "no locked memory is left")
        self._size, self.capacity = size, ring_kib // copy_kib - 1
        self._control = memoryview(self._ring)[: mmap.PAGESIZE].cast("Q")
        self.lost = 0

    def set_period(self, period_ns: int) -> None:
        fcntl.ioctl(self.fd, _SET_PERIOD, struct.pack("<Q", period_ns))

    def cpu_ns(self) -> int:
        """Since it was opened, also in the kernel, where it takes no samples."""
        return int.from_bytes(os.read(self.fd, 8), "little")

    def records(self) -> Iterator[Sample | Mapping]:
        head, position = self._control[_HEAD], self._control[_TAIL]
        while position < head:
            kind, _, length = _HEADER.unpack(self._read(position, _HEADER.size))
            body = position + _HEADER.size
            if kind == _SAMPLE and length > _REGISTERS.size + 16:
                when, abi, *registers, copied = _REGISTERS.unpack(self._read(body, _REGISTERS.size))
                if abi == _ABI_64:
                    used = (
                        int.from_bytes(self._read(position + length - 8, 8), "little")
                        if copied
                        else 0
                    )
                    stack = self._read(body + _REGISTERS.size, used)
                    yield Sample(when, [registers[index] for index in _TO_DWARF], stack)
            elif kind == _MMAP2:
                data = self._read(body, length - _HEADER.size)
                start, size, offset, inode = _MAPPING.unpack_from(data)
                path = os.fsdecode(data[64:].partition(b"\0")[0])
                yield Mapping(
                    int.from_bytes(data[-8:], "little"), start, start + size, offset, inode, path
                )
            elif kind == _LOST:
                self.lost += int.from_bytes(self._read(body + 8, 8), "little")
            position += length
        self._control[_TAIL] = position

    def _read(self, position: int, length: int) -> bytes:
        start = mmap.PAGESIZE + position % self._size
        data = self._ring[start : start + length]
        if len(data) < length:
            data += self._ring[mmap.PAGESIZE : mmap.PAGESIZE + length - len(data)]
        return data

    def close(self) -> None:
        self._control.release()
        self._ring.close()
        os.close(self.fd)


def _open(tid: int, period_ns: int, copy_bytes: int, wake_bytes: int) -> int:
    software, cpu_clock, wanted = 1, 0, _TIME | _USER_REGISTERS | _USER_STACK
    attributes = struct.pack(
        "<IIQQQ8xQI28xQIi",
        *(software, 96, cpu_clock, period_ns, wanted, _FLAGS, wake_bytes),
        *(_REGISTER_MASK, copy_bytes, time.CLOCK_MONOTONIC),
    )
    numbers = map(ctypes.c_long, (tid, -1, -1, _CLOSE_ON_EXEC))
    fd: int = _libc.syscall(ctypes.c_long(_OPEN), ctypes.create_string_buffer(attributes), *numbers)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def clock_offset() -> int:
    """To add to a sample's time. perf ignores time namespaces."""
    words = read_or_empty("/proc/self/timens_offsets").split()
    return int(words[1]) * 10**9 + int(words[2]) if words else 0
