"""One reader for each GPU, where the samplers of a node see sets of GPUs that overlap."""

import socket
from contextlib import suppress

from distprof.contract.host import digest
from distprof.contract.peers import is_own_user

_NAMES = 64  # to get past those that another user holds


class Claims:
    """A claim is an abstract socket, so it ends with its sampler."""

    def __init__(self, *scope: object) -> None:
        self._scope = scope
        self._held: list[socket.socket] = []

    def take(self, pci: str) -> bool:
        for suffix in range(_NAMES):
            address = f"\0distprof-{digest(self._scope, pci)}-{suffix}"
            end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                end.bind(address)
            except OSError:
                with end:
                    if end.connect_ex(address) != 0 or is_own_user(end):
                        return False
            else:
                end.listen(4096)
                self._held.append(end)
                return True
        return False

    def answer_rivals(self) -> None:
        for listener in self._held:
            with suppress(BlockingIOError):
                while True:
                    listener.accept()[0].close()
