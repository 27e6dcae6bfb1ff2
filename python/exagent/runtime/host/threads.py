"""Threads for blocking calls.

A `ThreadPoolExecutor` will not do, because the interpreter joins its threads at exit. One hung tool
would then keep its process from ever ending, and so from proving that the tool has ended.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

IDLE_SECONDS = 30
RETRY_SECONDS = 0.1

logger = logging.getLogger("exagent")

Ending: TypeAlias = tuple[Any, BaseException | None]
"""What a function returned, and what it raised."""
Then: TypeAlias = Callable[[Ending], None]
_Task: TypeAlias = tuple[asyncio.AbstractEventLoop, Callable[[], Any], Then]


def keep_trying_to(start: Callable[[], None], *, has_warned: bool = False) -> None:
    """Start a thread now or, if the system has none to spare, as soon as it has."""
    try:
        start()
    except RuntimeError as error:
        if not has_warned:
            logger.warning("Waiting for a thread: %s", error)
        again = partial(keep_trying_to, start, has_warned=True)
        asyncio.get_running_loop().call_later(RETRY_SECONDS, again)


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
            self._calls += 1
        self._queue.put((asyncio.get_running_loop(), function, then))
        if self._calls > self._threads:
            keep_trying_to(self._add_thread)

    def _add_thread(self) -> None:
        with self._lock:
            if self._threads < min(self._calls, self._limit):
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1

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
