"""A queue from any thread to one reader, who may be async or blocking. Writers never wait."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class Feed(Generic[T]):
    """A queue that any thread can write to without waiting, and that has one reader.

    Once `limit` items are waiting, they are passed to `shrink`, which must return far fewer.
    """

    def __init__(self, limit: int, shrink: Callable[[list[T]], list[T]]) -> None:
        self._limit = self._least_limit = limit
        self._shrink = shrink
        self._lock = threading.Lock()
        self._items: list[T] = []
        self._wake: Callable[[], object] | None = None
        self._error: BaseException | None = None
        self.has_ended = False

    def put(self, item: T) -> None:
        with self._lock:
            if self.has_ended:
                return
            if len(self._items) >= self._limit:
                self._items = self._shrink(self._items)
                self._limit = max(self._least_limit, 2 * len(self._items))
            self._items.append(item)
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def end(self, error: BaseException | None = None) -> None:
        """Close the feed. The reader still gets the waiting items, and then `error` is raised."""
        with self._lock:
            if not self.has_ended:
                self.has_ended, self._error = True, error
            wake, self._wake = self._wake, None
        if wake:
            wake()

    async def __aiter__(self) -> AsyncGenerator[T]:
        try:
            while (items := await self.batch()) is not None:
                for item in items:
                    yield item
        finally:
            self._detach()

    async def batch(self, seconds: float | None = None) -> list[T] | None:
        """Return all waiting items, as soon as there are any or `seconds` have passed.

        Returns None once the feed has ended and is empty.
        """
        loop = asyncio.get_running_loop()
        waker = _WAKERS.get(loop) or _WAKERS.setdefault(loop, _Waker())
        ready: asyncio.Future[None] = loop.create_future()
        if (items := self._take(partial(waker.wake, ready))) != []:
            return items
        timer = None if seconds is None else loop.call_later(seconds, _resolve, ready)
        try:
            await ready
        finally:
            if timer:
                timer.cancel()
        return self._take(None)

    def take(self) -> list[T]:
        """Return the items that are waiting now, if any."""
        return self._take(None) or []

    def __iter__(self) -> Generator[T]:
        ready = threading.Semaphore(0)
        try:
            while (items := self._take(ready.release)) is not None:
                yield from items
                if not items:
                    ready.acquire()
        finally:
            self._detach()

    def _take(self, wake: Callable[[], object] | None) -> list[T] | None:
        with self._lock:
            items, self._items = self._items, []
            if items or not self.has_ended:
                self._wake = None if items else wake
                return items
        if self._error:
            raise self._error
        return None

    def _detach(self) -> None:
        """End the feed and drop its items, because the reader has left.

        This takes no lock, because the garbage collector may call it while the lock is held.
        """
        self.has_ended, self._items = True, []


class _Waker:
    """Wakes the readers on one loop. A burst for many of them interrupts that loop only once."""

    def __init__(self) -> None:
        self._readers: deque[asyncio.Future[None]] = deque()
        self._is_due = False

    def wake(self, reader: asyncio.Future[None]) -> None:
        if reader.done():
            return
        self._readers.append(reader)
        if not self._is_due:
            self._is_due = True
            try:
                reader.get_loop().call_soon_threadsafe(self._wake_all)
            except RuntimeError:  # The loop has closed.
                self._readers.clear()

    def _wake_all(self) -> None:
        self._is_due = False
        while self._readers:
            _resolve(self._readers.popleft())


def _resolve(reader: asyncio.Future[None]) -> None:
    if not reader.done():
        reader.set_result(None)


_WAKERS: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = WeakKeyDictionary()
