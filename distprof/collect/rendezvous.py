"""How samplers find the aggregator: a file in the run folder that only its owner can read."""

import json
import os
import socket
from pathlib import Path
from typing import NamedTuple

import zmq

from distprof.capture.run_folder import drafting
from distprof.collect import protocol

LOOPBACK = "127.0.0.1"
_MAX_BYTES = 1 << 16


class Rendezvous(NamedTuple):
    node: str
    addresses: list[str]  # literal, because name services fail and hang
    port: int
    server_key: str
    client_key: str
    client_secret: str

    def publish(self, path: Path) -> None:
        with drafting(path, mode=0o600) as draft:
            draft.write_text(json.dumps(self._asdict()))

    @classmethod
    def read(cls, path: Path) -> "Rendezvous | None":
        """None if the file is not there yet, or if someone else could have written it."""
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                info = os.fstat(file.fileno())
                if info.st_uid != os.geteuid() or info.st_mode & 0o022:
                    return None
                return cls(**json.loads(file.read(_MAX_BYTES)))
        except (OSError, ValueError, TypeError):
            return None

    def dial(self, node: str) -> "list[zmq.Socket[bytes]]":
        """Start to connect from `node` to every address. Some may be dead; none blocks."""
        dealers = []
        for address in [LOOPBACK] if node == self.node else self.addresses:
            dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
            dealer.curve_serverkey = self.server_key.encode()
            dealer.curve_publickey = self.client_key.encode()
            dealer.curve_secretkey = self.client_secret.encode()
            dealer.linger, dealer.sndhwm, dealer.maxmsgsize = 0, 16, protocol.MAX_FRAME
            dealer.reconnect_ivl_max = 5000
            dealer.ipv6 = ":" in address
            dealer.connect(f"tcp://{f'[{address}]' if ':' in address else address}:{self.port}")
            dealers.append(dealer)
        return dealers


def own_addresses() -> list[str]:
    """This node's IPv4 addresses or, if it has none, its routable IPv6 ones."""
    import psutil  # only the aggregator needs it

    entries = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    for family, local in ((socket.AF_INET, ("127.",)), (socket.AF_INET6, ("::1", "fe80:"))):
        addresses = [e.address for e in entries if e.family == family]
        if addresses := [address for address in addresses if not address.startswith(local)]:
            return addresses
    return []
