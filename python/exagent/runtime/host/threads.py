"""Threads for blocking calls.

A `ThreadPoolExecutor` will not do, because the interpreter joins its threads at exit. One hung tool
would then keep its process from ever ending, and so from proving that the tool has ended.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

IDLE_SECONDS = 30

Ending: TypeAlias = tuple[Any, BaseException | None]
"""What a function returned, and what it raised."""
Then: TypeAlias = Callable[[Ending], None]
_Task: TypeAlias = tuple[asyncio.AbstractEventLoop, Callable[[], Any], Then]


class Threads:
    """A pool that starts a thread whenever none is idle. Past `limit`, calls wait their turn."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: SimpleQueue[_Task] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._calls = 0

    def submit(self, function: Callable[[], Any], then: Then) -> None:
        """`then` is called on this loop, with what `function` returned or raised."""
        with self._lock:
            if self._calls >= self._threads and self._threads < self._limit:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._calls += 1
        self._queue.put((asyncio.get_running_loop(), function, then))

    def _serve(self) -> None:
        while True:
            try:
                self._call(*self._queue.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._calls < self._threads:
                        self._threads -= 1
                        return

    def _call(
        self, loop: asyncio.AbstractEventLoop, function: Callable[[], Any], then: Then
    ) -> None:
        try:
            ending: Ending = function(), None
        except BaseException as error:
            ending = None, error
        with self._lock:
            self._calls -= 1
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(then, ending)
