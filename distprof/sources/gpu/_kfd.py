"""AMD GPUs as the kernel's compute driver lists them. This needs no library."""

import os
import re
from collections import defaultdict
from pathlib import Path

from distprof.contract import gpu_devices
from distprof.contract.host import read_or_empty
from distprof.sources.gpu._vendor import Agent, numa_node

_TWO_DIES = (0x7408, 0x740C)  # the device ids of MI250X and MI250
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def _card(address: str) -> str:
    return address[:-1] + "0"


class Topology:
    def __init__(self, root: Path) -> None:
        self._kfd, self._cards = root / "sys/class/kfd/kfd", _cards(root)
        self.agents: list[Agent] = []
        self._addresses: dict[str, str] = {}  # by the driver's gpu_id
        self.count, known = 0, []
        for node in sorted(self._kfd.glob("topology/nodes/*"), key=lambda path: int(path.name)):
            words = read_or_empty(f"{node}/properties").split()  # empty if a cgroup hides it
            properties = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            self.count += properties.get("simd_count") != 0
            if properties.get("simd_count"):
                address = gpu_devices.pci_address(
                    properties.get("domain", 0), properties["location_id"]
                )
                known.append(address)
                if gpu_devices.is_usable(f"{root}/dev/dri/renderD{properties['drm_render_minor']}"):
                    self._addresses[read_or_empty(f"{node}/gpu_id").strip()] = address
                    self.agents.append(self._agent(address, node, properties))

        if len(known) < self.count:  # hidden cards are taken to be partitioned alike
            cards = {*self._cards, *map(_card, known)}
            each = range(max(1, self.count // max(1, len(cards))))
            known += [f"{card[:-1]}{partition}" for card in cards for partition in each]
        known = sorted(set(known))
        for agent in self.agents:
            agent.index = known.index(agent.pci)

    def _agent(self, address: str, node: Path, properties: dict[str, int]) -> Agent:
        def card_file(name: str) -> str:
            folder = self._cards.get(_card(address))
            return read_or_empty(f"{folder}/{name}").strip() if folder else ""

        target, mode = properties.get("gfx_target_version"), card_file("current_compute_partition")
        bank = re.search(r"size_in_bytes (\d+)", read_or_empty(f"{node}/mem_banks/0/properties"))
        serial = card_file("serial_number") if properties.get("device_id") in _TWO_DIES else ""
        return Agent(
            index=0,
            pci=address,
            uuid=f"GPU-{properties.get('unique_id', 0):016x}",
            vendor="AMD",
            package=serial or _card(address),
            model=card_file("product_name") or None,
            architecture=(
                f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else None
            ),
            partition=f"{mode} {address[-1]}" if mode not in ("", "SPX") else mode or None,
            compute_units=properties["simd_count"] // (properties.get("simd_per_cu") or 4),
            memory_bytes=int(bank[1]) if bank else None,
            numa_node=numa_node(card_file("numa_node")),
        )

    def processes(self) -> dict[str, set[int]]:
        """A process opens every GPU that it can see, but has queues only where it works."""
        found = defaultdict(set)
        for pid in filter(str.isdecimal, _listed(f"{self._kfd}/proc")):
            for queue in _listed(queues := f"{self._kfd}/proc/{pid}/queues"):
                if address := self._addresses.get(read_or_empty(f"{queues}/{queue}/gpuid").strip()):
                    found[address].add(int(pid))
        return found


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # its process has ended
        return []


def _cards(root: Path) -> dict[str, Path]:
    """The PCI folder of each AMD GPU. No cgroup hides these."""
    devices = (link.resolve() for link in root.glob("sys/class/drm/renderD*/device"))
    return {
        device.name: device
        for device in devices
        if _PCI_ADDRESS.fullmatch(device.name) and "0x1002" in read_or_empty(f"{device}/vendor")
    }
