"""Calls into a driver, on a thread that is left behind if one of them hangs."""

import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

STUCK_S = 2.0


class DriverThread:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Hashable, Callable[[], Any]]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Hashable, Any]] = queue.SimpleQueue()
        self._pending: set[Hashable] = set()
        self._abandoned: set[Hashable] = set()
        self._current: tuple[Hashable, float] | None = None  # and since when
        self._idle = threading.Event()
        self._start()

    def run(self, calls: Mapping[Any, Callable[[], Any]], patience_s: float) -> Iterator[Any]:
        """Yields the key and result of each call that has ended, earlier calls' too.

        A key whose earlier call has not ended is passed over.
        """
        self._idle.clear()
        for key, call in calls.items():
            if key not in self._pending:
                self._pending.add(key)
                self._waiting.put((key, call))
        if self._pending != self._abandoned:
            self._idle.wait(patience_s)
        for _ in range(self._results.qsize()):
            key, result = self._results.get()
            self._pending.discard(key)
            self._abandoned.discard(key)
            if isinstance(result, Exception):
                raise result
            yield key, result

    def abandon_stuck(self) -> Hashable | None:
        """Returns the key of a call that hangs. The others go on, on a new thread."""
        if (current := self._current) and time.monotonic() - current[1] > STUCK_S:
            self._abandoned.add(current[0])
            self._start()
            return current[0]
        return None

    def _start(self) -> None:
        self._thread, self._current = threading.Thread(target=self._work, daemon=True), None
        self._thread.start()

    def _work(self) -> None:
        while True:
            key, call = self._waiting.get()
            self._current = key, time.monotonic()
            try:
                self._results.put((key, call()))
            except Exception as error:  # noqa: BLE001 - raised again in the sampler's thread
                self._results.put((key, error))
            if self._thread is not threading.current_thread():
                return
            self._current = None
            if self._waiting.empty():
                self._idle.set()
