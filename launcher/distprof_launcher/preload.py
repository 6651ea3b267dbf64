"""Putting the library into the application, and holding the shared memory that it hands back.

The wrapper holds that memory, so it outlives both the application and any one sampler.
"""

import _socket
import os
import select
import sys

from distprof.contract import preload
from distprof.contract.identity import identify
from distprof.contract.options import Options
from distprof.contract.peers import credentials

FOLDER = os.path.dirname(os.path.abspath(__file__))
LIBRARY = f"{FOLDER}/libdistprof.so"

_NVTX = "NVTX_INJECTION64_PATH"


class Preload:
    def __init__(self, options: Options, environment: dict[str, str]) -> None:
        self.variables: dict[str, str] = {}
        self.segments: preload.Segments | None = None
        if options.mpi == "off" and not options.kernels:
            return
        name = f"distprof-{os.urandom(16).hex()}"
        self._listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._bell = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self._bell_address = f"\0{name}{preload.BELL}"
        self._listener.bind(f"\0{name}")
        self._listener.listen(preload.MAX_SEGMENTS)
        self._bell.bind(self._bell_address)
        self._listener.setblocking(False)
        self._bell.setblocking(False)
        self._connections: list[tuple[_socket.socket, int]] = []
        self._events = select.epoll()
        self._events.register(self._listener, select.EPOLLIN)
        self.segments = preload.Segments(LIBRARY, self._bell.fileno())

        path = LIBRARY
        if " " in path or ":" in path:  # LD_PRELOAD has no way to quote them
            path = f"/proc/{os.getpid()}/fd/{os.open(LIBRARY, os.O_RDONLY)}"
        interval = preload.interval_ns(options.mpi, identify(environment).size or 1)
        self.variables[preload.VARIABLE] = f"{name} {interval} {int(options.delay > 0)}"
        if options.mpi != "off":
            # Ours goes first. It passes each call on, also to another tool's wrappers.
            self.variables["LD_PRELOAD"] = ":".join(
                filter(None, (path, environment.get("LD_PRELOAD")))
            )
            self.variables[_NVTX] = environment.get(_NVTX) or path

    def fileno(self) -> int:
        """Readable when `receive` has work."""
        return self._events.fileno()

    def receive(self) -> None:
        if self.segments is None:
            return
        self._accept()
        for connection, pid in list(self._connections):
            try:
                extras = connection.recvmsg(1, _socket.CMSG_LEN(4), _socket.MSG_CMSG_CLOEXEC)[1]
            except BlockingIOError:
                continue
            self._connections.remove((connection, pid))
            self._events.unregister(connection)
            connection.close()
            if extras and len(extras[0][2]) == 4:
                self.segments.append(int.from_bytes(extras[0][2], sys.byteorder), pid)
                try:
                    self._bell.sendto(b"", self._bell_address)
                except OSError:  # it is ringing already
                    continue

    def _accept(self) -> None:
        assert self.segments is not None
        while self._listener.fileno() >= 0:
            try:
                connection = _socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
            except OSError:
                return
            pid, uid = credentials(connection)
            if uid != os.geteuid():
                connection.close()
                continue
            connection.setblocking(False)
            self._connections.append((connection, pid))
            self._events.register(connection, select.EPOLLIN)
            if len(self.segments) + len(self._connections) == preload.MAX_SEGMENTS:
                self._listener.close()

    def left_mpi_open(self) -> bool:
        """Whether MPI was initialised and not finalised, so that other ranks may wait for ever."""
        segments = self.segments or ()
        states = (int.from_bytes(os.pread(fd, 8, 0), sys.byteorder) for fd, _ in segments)
        return next((s for s in states if s != preload.NO_MPI), None) in preload.UNFINISHED

    def stop_listening(self) -> None:
        """Without a bell to ring, the application knows not to wait for a sampler."""
        if self.segments is not None:
            self._bell.close()
            self._listener.close()
