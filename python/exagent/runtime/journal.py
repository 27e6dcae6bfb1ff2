"""A store as the event loop uses it: grouped commits, repaired acknowledgements, verified reads."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

from exagent.core.events import Event
from exagent.journal.record import Record, catch_up, damaged
from exagent.journal.store import Append, Head, Key, Lease, Reply, Store
from exagent.runtime.group import Group
from exagent.runtime.host import Host, on_thread
from exagent.values.errors import NewerFormat, NotFound, Pruned, StoreUnavailable

A = TypeVar("A")
T = TypeVar("T")

PATIENCE_MS = 15_000
"""How long a commit is sent again before the caller is told that the store is unavailable."""

logger = logging.getLogger("exagent")


class Journal:
    def __init__(self, store: Store, host: Host) -> None:
        self.store, self._host = store, host
        self.appends = Group(store.append, host, store.blocking)
        self._renewals = Group(store.renew, host, store.blocking)
        self._lookups = Group(store.heads, host, store.blocking)

    async def ask(self, question: Callable[[], T]) -> T:
        """Make a call that uses the store."""
        if not self.store.blocking:
            return question()
        return await on_thread(self._host.store_thread, question)

    async def commit(self, append: Append) -> Reply:
        """Send the same bytes until the store has said what became of them."""
        reply = await self._insist(self.appends, append)
        while reply == "yield":
            await asyncio.sleep(0.005)
            reply = await self._insist(self.appends, append)
        if reply in ("corrupt", "receipt"):
            raise damaged(append.key, f"the store refused commit {append.revision} ({reply})")
        if reply == "newer":
            raise NewerFormat(f"Run {append.key.id!r} was written by a later exagent.")
        return reply

    async def renew(self, lease: Lease) -> int | None:
        return await self._insist(self._renewals, lease)

    async def head(self, key: Key) -> Head | None:
        return await self._insist(self._lookups, key)

    async def read(self, record: Record, news: list[Event] | None = None) -> tuple[Head, Record]:
        """The record with every commit that it lacks. Their events are added to `news`."""

        def read() -> tuple[Head, Record]:
            found = self.store.read(record.key, record.revision)
            if found is None:
                error = Pruned if record.revision else NotFound
                raise error(f"There is no run {record.key.id!r}.")
            return found[0], catch_up(record, *found, news)

        return await self.ask(read)

    async def _insist(self, group: Group[A, T], item: A) -> T:
        give_up, pause = None, 0.005
        while True:
            try:
                return await group.ask(item)
            except StoreUnavailable as error:
                now = self._host.time().steady
                if give_up is None:
                    give_up = now + PATIENCE_MS
                    logger.warning("Trying the store again: %s", error)
                if now >= give_up:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)
