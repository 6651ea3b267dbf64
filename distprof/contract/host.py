"""Telling nodes apart."""

import os
from _blake2 import blake2s  # hashlib would load OpenSSL


def digest(*parts: object) -> str:
    return blake2s(repr(parts).encode(errors="backslashreplace"), digest_size=8).hexdigest()


def read_or_empty(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def node_key() -> str:
    """Equal for processes that share a host name and a monotonic clock.

    No part is enough alone: containers share a boot id, and cloned machines a name.
    """
    return digest(
        os.uname().nodename,
        read_or_empty("/proc/sys/kernel/random/boot_id"),
        read_or_empty("/proc/self/timens_offsets"),
    )
