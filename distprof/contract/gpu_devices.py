"""The GPU device files of this node, and which of them this process may use."""

import os


def present() -> list[str]:
    paths = [f"/dev/{name}" for name in _names("/dev", "nvidia")]
    if os.path.exists("/dev/kfd"):  # without it, render nodes belong to displays
        paths += [f"/dev/dri/{name}" for name in _names("/dev/dri", "renderD")] or ["/dev/kfd"]
    return paths


def is_usable(path: str) -> bool:
    """This also asks the device cgroup, with which Slurm gives each task its own GPUs."""
    return os.access(path, os.R_OK | os.W_OK)


def view() -> str | None:
    """Equal for the ranks of a node that can use the same GPUs. None on a node without any."""
    paths = present()
    return " ".join(filter(is_usable, paths)) if paths else None


def pci_address(domain: int, location: int) -> str:
    """A partition's number takes the place of the PCI function."""
    return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"


def _names(folder: str, prefix: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return sorted(n for n in names if n.startswith(prefix) and n.removeprefix(prefix).isdigit())
