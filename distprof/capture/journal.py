"""Append-only files of checksummed blocks. docs/capture-format.md is the specification."""

import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

from distprof.contract.errors import UserError

VERSION = 1
SUFFIX, DIGEST_SUFFIX = ".journal", ".digests"
MAX_PAYLOAD = 64 << 20

_MAGIC = b"\xd7DPF"
_FIELDS = struct.Struct("<4sHII")  # magic, version, the payload's length and checksum
_HEADER = struct.Struct("<4sHIII")  # the same, and their own checksum


def frame(payload: bytes, version: int = VERSION) -> bytes:
    fields = _FIELDS.pack(_MAGIC, version, len(payload), crc32(payload))
    return fields + crc32(fields).to_bytes(4, "little") + payload


class Writer:
    """A new journal, created by the first append."""

    def __init__(self, folder: Path, name: str, suffix: str = SUFFIX) -> None:
        self._path = folder / f"{name}-{os.urandom(4).hex()}{suffix}"
        self._fd: int | None = None

    def touch(self) -> None:
        if self._fd is not None:
            os.utime(self._fd)

    def append(self, payloads: list[bytes]) -> None:
        """Return once the payloads are on disk. After an OSError, later appends still read."""
        if self._fd is None:
            self._fd = os.open(
                self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644
            )
        rest = memoryview(b"".join(map(frame, payloads)))
        while rest:
            rest = rest[os.write(self._fd, rest) :]
        os.fdatasync(self._fd)


class Reader:
    """Yields the payload of each intact block, and counts the stretches in between."""

    def __init__(self, data: bytes | mmap.mmap, start: int = 0) -> None:
        self._data, self._start = data, start
        self.damaged = 0
        self.position = 0  # just after the latest payload

    def __iter__(self) -> Iterator[bytes]:
        data, position, intact_to = self._data, self._start, self._start
        while 0 <= position <= len(data) - _HEADER.size:
            magic, version, length, checksum, header_checksum = _HEADER.unpack_from(data, position)
            start = position + _HEADER.size
            if magic == _MAGIC and crc32(data[position : start - 4]) == header_checksum:
                if version > VERSION:
                    raise UserError(
                        f"this capture has format version {version}, and this distprof reads "
                        f"up to {VERSION}; upgrade distprof"
                    )
                payload = data[start : start + length] if length <= MAX_PAYLOAD else b""
                if len(payload) == length and crc32(payload) == checksum:
                    self.damaged += position != intact_to
                    self.position = position = intact_to = start + length
                    yield payload
                    if isinstance(data, mmap.mmap) and start >> 25 != position >> 25:
                        data.madvise(mmap.MADV_DONTNEED)  # or all of it would count as our memory
                    continue
            position = data.find(_MAGIC, position + 1)
        self.damaged += intact_to != len(data)
