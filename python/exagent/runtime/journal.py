"""A store as the event loop uses it: grouped commits, repaired acknowledgements, verified reads."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from exagent.journal.record import Record, catch_up, damaged
from exagent.journal.store import Append, Head, Key, Lease, Reply, Store
from exagent.runtime.host import Host, unwrap
from exagent.runtime.threads import Ending
from exagent.values.errors import NewerFormat, NotFound, Pruned, StoreUnavailable

A = TypeVar("A")
T = TypeVar("T")

PATIENCE_MS = 15_000
"""How long a commit is sent again before the caller is told that the store is unavailable."""
MAX_GROUP = 1000

logger = logging.getLogger("exagent")


class Group(Generic[A, T]):
    """Items that arrive in one pass of the loop, or while the store is busy, share a call."""

    def __init__(self, call: Callable[[Sequence[A]], list[T]], host: Host) -> None:
        self.call, self._host = call, host
        self._waiting: list[tuple[A, asyncio.Future[T]]] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._last: asyncio.Future[Ending] | None = None

    def submit(self, item: A) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        if self._loop is not loop:
            self._loop, self._waiting = loop, []
            loop.call_soon(self._send)
        self._waiting.append((item, future))
        return future

    async def settle(self) -> None:
        """Wait for the call that is under way, which may hold an item whose sender has left."""
        if self._last and not self._last.done():
            await asyncio.wait([self._last])

    def _send(self) -> None:
        group = [each for each in self._waiting[:MAX_GROUP] if not each[1].cancelled()]
        del self._waiting[:MAX_GROUP]
        self._last = self._host.store_thread(partial(self.call, [item for item, _ in group]))
        self._last.add_done_callback(partial(self._answer, [future for _, future in group]))

    def _answer(self, futures: list[asyncio.Future[T]], call: asyncio.Future[Ending]) -> None:
        answers, error = call.result()
        for index, future in enumerate(futures):
            if future.cancelled():
                continue
            if error is None:
                future.set_result(answers[index])
            else:
                future.set_exception(error)
        if self._waiting:
            self._send()
        else:
            self._loop = None


class Journal:
    def __init__(self, store: Store, host: Host) -> None:
        self.store, self._host = store, host
        self._appends = Group(store.append, host)
        self._renewals = Group(store.renew, host)
        self._lookups = Group(store.heads, host)

    async def ask(self, question: Callable[[], T]) -> T:
        """Make a call that uses the store."""
        if not self.store.blocking:
            return question()
        answer: T = unwrap(await self._host.store_thread(question))
        return answer

    async def commit(self, append: Append) -> Reply:
        """Send the same bytes until the store has said what became of them."""
        reply = await self._insist(self._appends, append)
        while reply == "yield":
            await asyncio.sleep(0.005)
            reply = await self._insist(self._appends, append)
        if reply in ("corrupt", "receipt"):
            raise damaged(append.key, f"the store refused commit {append.revision} ({reply})")
        if reply == "newer":
            raise NewerFormat(f"Run {append.key.id!r} was written by a later exagent.")
        return reply

    async def renew(self, lease: Lease) -> int | None:
        return await self._insist(self._renewals, lease)

    async def head(self, key: Key) -> Head | None:
        return await self._insist(self._lookups, key)

    async def settle(self) -> None:
        await self._appends.settle()

    async def read(self, record: Record) -> tuple[Head, Record]:
        """The record with every commit that it lacks."""

        def read() -> tuple[Head, Record]:
            found = self.store.read(record.key, record.revision)
            if found is None:
                error = Pruned if record.revision else NotFound
                raise error(f"There is no run {record.key.id!r}.")
            return found[0], catch_up(record, *found)

        return await self.ask(read)

    async def _insist(self, group: Group[A, T], item: A) -> T:
        give_up, pause = None, 0.005
        while True:
            try:
                return await group.submit(item) if self.store.blocking else group.call([item])[0]
            except StoreUnavailable as error:
                now = self._host.time().steady
                if give_up is None:
                    give_up = now + PATIENCE_MS
                    logger.warning("Trying the store again: %s", error)
                if now >= give_up:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)
