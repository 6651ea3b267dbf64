"""A process's code: from a copy of a stack to named frames."""

import ctypes
import os
import struct
import time
from bisect import bisect_right, insort
from contextlib import suppress
from functools import cache

from distprof.capture.stack_tree import NO_UNWIND_INFO, TRUNCATED, Frame, StackTree
from distprof.contract.host import read_or_empty
from distprof.sources.rank._stacks import libdw, names
from distprof.sources.rank._stacks.perf import Mapping

_LOADABLE, _EXECUTABLE = 1, 1


class _Module:
    def __init__(self, mapping: Mapping) -> None:
        self.mapping, self.name = mapping, _text(os.path.basename(mapping.path)).strip("[]")
        self.handle: int | None = None
        self.is_opened = False
        self.functions: list[tuple[int, int, str]] = []  # libdw's own search is linear


class AddressSpace:
    def __init__(self, pid: int, tree: StackTree) -> None:
        self._pid, self._tree, self._started = pid, tree, time.time()
        self._root = os.open(f"/proc/{pid}/root", os.O_PATH)  # a container's, and it outlives pid
        self._modules: list[_Module] = []
        self._session = libdw.Session(self._visit)
        self._known: dict[int, tuple[int, bool]] = {}  # the frame, and whether it can be unwound
        self._frames: list[int] = []
        self._is_unwindable = True
        self._marks = [tree.frame(mark) for mark in (NO_UNWIND_INFO, TRUNCATED)]
        self.read_maps()

    def close(self) -> None:
        self._session.close()
        os.close(self._root)

    @property
    def is_python(self) -> bool:
        """Many programs link Python and never run it, so the library must be seen at work."""
        return any(
            module.name.startswith("python")
            or (module.name.startswith("libpython") and module.is_opened)
            for module in self._modules
        )

    def read_maps(self) -> None:
        self._next_read, self._has_missed = time.monotonic() + 0.5, False
        for line in read_or_empty(f"/proc/{self._pid}/maps").splitlines():
            span, permissions, offset, _, inode, *path = line.split(None, 5)
            if "x" in permissions:
                start, end = (int(number, 16) for number in span.split("-"))
                name = "".join(path).removesuffix(" (deleted)")
                self.map(Mapping(0, start, end, int(offset, 16), int(inode), name))

    def map(self, new: Mapping) -> None:
        replaced = [
            m for m in self._modules if m.mapping.start < new.end and new.start < m.mapping.end
        ]
        if any(m.mapping[1:4] == new[1:4] and m.mapping.path == new.path for m in replaced):
            return
        self._modules = [module for module in self._modules if module not in replaced]
        insort(self._modules, _Module(new), key=lambda module: module.mapping.start)
        self._known = {a: known for a, known in self._known.items() if not new.start <= a < new.end}
        if any(module.handle for module in replaced):  # libdw cannot forget just one
            self._session.close()
            self._session, self._known = libdw.Session(self._visit), {}
            for module in self._modules:
                module.handle, module.is_opened = None, False

    def unwind(
        self, registers: dict[int, int] | list[int], sp: int, pc: int, stack: bytes
    ) -> list[int]:
        """The frames, from the outermost in."""
        is_whole, self._frames = True, []
        if self._visit(pc):
            self._frames = []
            is_whole = self._session.unwind(registers, sp, pc, stack)
        if self._has_missed and time.monotonic() > self._next_read:
            self.read_maps()  # a thread that has no event may have loaded a library
            return self.unwind(registers, sp, pc, stack)
        if not (is_whole and self._is_unwindable):
            self._frames.append(self._marks[self._is_unwindable])
        return self._frames[::-1]

    def _visit(self, address: int) -> bool:
        """Without unwind information libdw would guess, so stop there."""
        known = self._known.get(address) or self._known.setdefault(address, self._resolve(address))
        frame, self._is_unwindable = known
        self._frames.append(frame)
        return self._is_unwindable

    def _resolve(self, address: int) -> tuple[int, bool]:
        module = self._module_at(address)
        self._has_missed |= not module
        if module and not module.is_opened:
            self._open(module)
        unknown = Frame(f"[{module.name if module and module.mapping.inode else 'unknown'}]")
        if not module or not module.handle:
            return self._tree.frame(unknown), False
        frame = Frame(f"[{module.name}]", module=module.name)
        if symbol := self._symbol(module, module.handle, address):
            path, line = self._session.line(module.handle, address)
            file = _text(os.fsdecode(path))
            frame = Frame(_readable(symbol, file), file, line, module.name)
        return self._tree.frame(frame), self._session.can_unwind(module.handle, address)

    def _module_at(self, address: int) -> _Module | None:
        index = bisect_right(self._modules, address, key=lambda module: module.mapping.start) - 1
        return (
            self._modules[index]
            if index >= 0 and address < self._modules[index].mapping.end
            else None
        )

    def _symbol(self, module: _Module, handle: int, address: int) -> str | None:
        index = bisect_right(module.functions, address, key=lambda function: function[0]) - 1
        if index >= 0 and address < module.functions[index][1]:
            return module.functions[index][2]
        if not (found := self._session.symbol(handle, address)):
            return None
        insort(module.functions, (*found[1:], name := _text(os.fsdecode(found[0]))))
        return name

    def _open(self, module: _Module) -> None:
        module.is_opened, mapping = True, module.mapping
        with suppress(OSError):
            fd = os.dup(_own_vdso()) if mapping.path == "[vdso]" else self._open_file(mapping)
            try:
                bias = _bias(fd, mapping)
            except (struct.error, StopIteration):  # it is not ELF
                os.close(fd)
            else:
                module.handle = self._session.add(mapping.path, fd, bias)

    def _open_file(self, mapping: Mapping) -> int:
        if not mapping.inode:
            raise FileNotFoundError
        with suppress(OSError):  # a container's root changes as it starts
            root, self._root = self._root, os.open(f"/proc/{self._pid}/root", os.O_PATH)
            os.close(root)
        for path in (mapping.path.lstrip("/"), f"/proc/{self._pid}/exe", mapping.path):
            with suppress(OSError):
                info = os.stat(path, dir_fd=self._root)
                # Overlay file systems renumber inodes, so an old file is taken to be the same.
                is_old = info.st_ctime < self._started and not path.startswith("/")
                if info.st_ino == mapping.inode or is_old:
                    return os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._root)
        raise FileNotFoundError


_readable = cache(names.readable)


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _bias(fd: int, mapping: Mapping) -> int:
    """What the loader added to the file's addresses."""
    first, size, count = struct.unpack("<32xQ14xHH", os.pread(fd, 58, 0))
    segments = struct.iter_unpack("<IIQQ8xQ16x", os.pread(fd, size * count, first))
    shift: int = next(
        address - offset
        for kind, flags, offset, address, length in segments
        if kind == _LOADABLE and flags & _EXECUTABLE and offset + length > mapping.offset
    )
    return (mapping.start - mapping.offset - shift) % (1 << 64)


@cache
def _own_vdso() -> int:
    """It is no file, but every process has the same."""
    line = next(line for line in read_or_empty("/proc/self/maps").splitlines() if "[vdso]" in line)
    start, end = (int(number, 16) for number in line.split()[0].split("-"))
    fd = os.memfd_create("vdso")
    os.write(fd, ctypes.string_at(start, end - start))
    return fd
