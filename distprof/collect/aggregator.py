"""The aggregator: stores every sampler's batches in one journal, and answers clock probes."""

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils import z85

from distprof.capture import batch, journal
from distprof.capture.recorder import Recorder
from distprof.capture.run_folder import RunFolder
from distprof.collect import protocol
from distprof.collect.rendezvous import LOOPBACK, Rendezvous

MAX_BACKLOG = 128 << 20  # bytes awaiting the disk; beyond it samplers use their own files
_OWN_BATCH_S = 1.0
_SILENCE_S = 3.0  # a live sampler sends every half second
_DONT_WAIT = int(zmq.DONTWAIT)

_Receipt = tuple[bytes, int] | None  # whom to tell, and the batch's number


class _Store(threading.Thread):
    """Writes off the socket thread, with one fdatasync for all that arrived during the last."""

    def __init__(self, file: journal.Writer, on_disk_error: Callable[[OSError], None]) -> None:
        super().__init__(daemon=True)
        self._file, self._on_disk_error = file, on_disk_error
        self._waiting: queue.SimpleQueue[tuple[bytes, _Receipt] | None] = queue.SimpleQueue()
        self._accepted = self._handled = 0  # bytes; each is written by one thread only
        self.receipts: queue.SimpleQueue[tuple[bytes, int]] = queue.SimpleQueue()
        self.doorbell = os.eventfd(0)

    def put(self, payload: bytes, receipt: _Receipt) -> None:
        if self._accepted - self._handled < MAX_BACKLOG:
            self._accepted += len(payload)
            self._waiting.put((payload, receipt))

    def run(self) -> None:
        while True:
            items = [self._waiting.get()]
            items += [self._waiting.get() for _ in range(self._waiting.qsize())]
            payloads = [item[0] for item in items if item]
            try:
                self._file.append(payloads)
            except OSError as error:
                self._on_disk_error(error)
            else:
                for item in items:
                    if item and item[1]:
                        self.receipts.put(item[1])
                os.eventfd_write(self.doorbell, 1)
            self._handled += sum(map(len, payloads))
            if None in items:
                return

    def close(self) -> None:
        self._waiting.put(None)
        self.join()


class Aggregator:
    def __init__(
        self,
        run: RunFolder,
        recorder: Recorder,
        node: str,
        addresses: list[str],
        on_disk_error: Callable[[OSError], None],
    ) -> None:
        """With no `addresses`, it listens on loopback alone."""
        self._run, self._recorder = run, recorder
        self._store = _Store(journal.Writer(run.capture, "aggregator"), on_disk_error)
        self._open_streams: dict[int, float] = {}  # when each was last heard
        self._next_own_batch = 0.0

        server_key, server_secret = zmq.curve_keypair()
        client_key, client_secret = zmq.curve_keypair()
        self._client_key = z85.decode(client_key)
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._gate = context.socket(zmq.REP)  # without it, CURVE admits any client's key
        self._gate.bind("inproc://zeromq.zap.01")
        self._router = router = context.socket(zmq.ROUTER)
        router.curve_server, router.curve_secretkey = True, server_secret
        router.maxmsgsize, router.rcvhwm, router.backlog = protocol.MAX_FRAME, 8, 1 << 14
        router.linger = 100
        router.ipv6 = any(":" in address for address in addresses)
        router.bind(f"tcp://{'*' if addresses else LOOPBACK}:*")
        port = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

        keys = server_key.decode(), client_key.decode(), client_secret.decode()
        Rendezvous(node, addresses, port, *keys).publish(run.rendezvous)
        self._store.start()

    def serve_until_readable(self, fd: int) -> None:
        while not self._step([(fd, zmq.POLLIN)], _OWN_BATCH_S):
            pass

    def serve_until_quiet(self) -> None:
        """Go on while any stream is open and alive."""
        while time.monotonic() - max(self._open_streams.values(), default=-1e9) < _SILENCE_S:
            self._step([], 0.1)

    @property
    def lost_a_stream(self) -> bool:
        return bool(self._open_streams)

    def close(self) -> None:
        with suppress(OSError):
            self._run.rendezvous.unlink()
        self._store.put(self._recorder.next_batch(last=True)[1], None)
        self._store.close()
        self._acknowledge()
        self._router.close()
        self._gate.close()
        self._router.context.term()  # waits for the last acknowledgements to leave

    def _step(self, others: list[tuple[int, int]], timeout_s: float) -> bool:
        """Returns whether one of `others` is ready."""
        if (now := time.monotonic()) >= self._next_own_batch:
            self._store.put(self._recorder.next_batch()[1], None)
            self._next_own_batch = now + _OWN_BATCH_S
        own = [(each, zmq.POLLIN) for each in (self._router, self._gate, self._store.doorbell)]
        other_is_ready = False
        events: list[tuple[Any, int]] = zmq.zmq_poll(own + others, int(timeout_s * 1000))
        for ready, _ in events:
            if ready is self._router:
                self._receive()
            elif ready is self._gate:
                self._check_key()
            elif ready == self._store.doorbell:
                os.eventfd_read(self._store.doorbell)
                self._acknowledge()
            else:
                other_is_ready = True
        return other_is_ready

    def _check_key(self) -> None:
        version, request, *_, key = self._gate.recv_multipart()
        status = b"200" if key == self._client_key else b"400"
        self._gate.send_multipart([version, request, status, b"", b"", b""])

    def _receive(self) -> None:
        for _ in range(256):  # then let handshakes and acknowledgements have their turn
            try:
                peer, frame, *_ = self._router.recv_multipart(_DONT_WAIT)
            except zmq.Again:
                return
            if frame[:1] == protocol.PROBE and len(frame) == protocol.NUMBER.size:
                self._answer(peer, frame + time.monotonic_ns().to_bytes(8, "little"))
            elif frame[:1] == protocol.BATCH:
                with suppress(batch.BadBatch):
                    self._take(peer, frame[1:])

    def _take(self, peer: bytes, payload: bytes) -> None:
        envelope = batch.open_envelope(payload)
        if envelope.last:
            self._open_streams.pop(envelope.stream, None)
        else:
            self._open_streams[envelope.stream] = time.monotonic()
        self._store.put(payload, (peer, envelope.number % (1 << 63)))

    def _acknowledge(self) -> None:
        for _ in range(self._store.receipts.qsize()):
            peer, number = self._store.receipts.get()
            self._answer(peer, protocol.NUMBER.pack(protocol.BATCH, number))

    def _answer(self, peer: bytes, frame: bytes) -> None:
        self._router.send(peer, zmq.SNDMORE)  # a ROUTER drops what it cannot send
        self._router.send(frame)
