"""A store as the event loop uses it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from exagent.journal.kinds import AnyState, kind_of
from exagent.journal.pubsub import HINT, PubSub
from exagent.journal.record import Commit, Record, catch_up, damaged
from exagent.journal.store import Append, Head, Key, Lease, Reply, SendsSoon, Store
from exagent.runtime.host.machine import Host, on_thread
from exagent.runtime.storage.folded import FoldedRuns
from exagent.runtime.storage.group_commit import Group
from exagent.values.errors import NewerFormat, NotFound, Pruned, StoreUnavailable

T = TypeVar("T")
S = TypeVar("S", bound=AnyState)

PATIENCE_MS = 15_000
"""How long a commit is sent again before the caller is told that the store is unavailable."""
FIRST_PAUSE = 0.005
LONG_SECONDS = 120

logger = logging.getLogger("exagent")


def topic_of(key: Key) -> str:
    return f"{HINT}{key.namespace}\n{key.id}"


def work_topic(namespace: str | None) -> str:
    """With no namespace, this is the topic for workers that serve several."""
    return f"{HINT}{namespace or ''}"


class StoreClient:
    """Groups commits, sends them again when their answer is lost, and verifies what it reads."""

    def __init__(self, store: Store, host: Host, pubsub: PubSub) -> None:
        self.store, self._host, self.pubsub = store, host, pubsub
        # The class is asked, so that commits do not bypass a wrapper that forwards unknown names.
        soon = self._append_soon if hasattr(type(store), "append_soon") else None
        self.appends = Group(self.append, host, store.blocking, soon)
        self._renewals = Group(store.renew, host, store.blocking)
        self._folded = FoldedRuns()
        self._lookups = Group(store.heads, host, store.blocking)

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        """Append, and tell followers and workers. This blocks."""
        replies = self.store.append(appends)
        self._hint(appends)
        return replies

    def _append_soon(self, appends: Sequence[Append], then: Callable[[list[Any]], None]) -> bool:
        def answered(replies: list[Reply | None]) -> None:
            then(replies)
            self._hint(appends)

        return cast(SendsSoon, self.store).append_soon(appends, answered)

    def _hint(self, appends: Sequence[Append]) -> None:
        """Tell followers and workers to look. It does no harm if an append was refused."""
        for append in appends:
            self.pubsub.publish(topic_of(append.key), append.revision)
            if append.listing and append.listing.status == "ready":
                self.pubsub.publish(work_topic(append.key.namespace), None)
                self.pubsub.publish(work_topic(None), None)

    async def ask(self, question: Callable[[], T], *, is_long: bool = False) -> T:
        """Call a function that uses the store, on a thread if the store blocks.

        One that `is_long` also folds journals or handles many, and has a later deadline.
        """
        if not self.store.blocking:
            return question()
        seconds = LONG_SECONDS if is_long else None
        return await on_thread(partial(self._host.store_thread, seconds=seconds), question)

    async def commit(self, append: Append) -> Reply:
        """Send the same bytes until the store has said what became of them."""
        reply = await self.insist(partial(self.appends.ask, append))
        while reply == "yield":
            await asyncio.sleep(0.005)
            reply = await self.insist(partial(self.appends.ask, append))
        if reply in ("corrupt", "receipt"):
            raise damaged(append.key, f"the store refused commit {append.revision} ({reply})")
        if reply == "newer":
            raise NewerFormat(f"Run {append.key.id!r} was written by a later exagent.")
        return reply

    async def renew(self, lease: Lease) -> int | None:
        return await self.insist(partial(self._renewals.ask, lease))

    async def head(self, key: Key) -> Head | None:
        return await self.insist(partial(self._lookups.ask, key))

    async def read(
        self, record: Record[S], news: list[Commit] | None = None
    ) -> tuple[Head, Record[S]]:
        """Return the head, and the record with every commit that it lacks.

        `news` gets those commits, decoded.
        """
        return await self.insist(
            partial(self.ask, partial(self.read_now, record, news), is_long=True)
        )

    def read_now(
        self, record: Record[S], news: list[Commit] | None = None
    ) -> tuple[Head, Record[S]]:
        """As `read`, but it blocks, and does not try again."""
        head, commits = self._commits_after(record)
        return head, catch_up(record, head, commits, news)

    async def read_whole(self, key: Key) -> Record:
        """Read and verify all of a run."""

        def read() -> Record:
            return self._folded.record_of(key, *self._commits_after(Record(key)))

        return await self.insist(partial(self.ask, read, is_long=True))

    def _commits_after(self, record: Record[Any]) -> tuple[Head, list[bytes]]:
        if (found := self.store.read(record.key, record.revision)) is None:
            error = Pruned if record.revision else NotFound
            raise error(f"There is no {kind_of(record.state).name} {record.key.id!r}.")
        return found

    async def insist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again for as long as the store is unavailable, up to `PATIENCE_MS`."""
        give_up, pause = self._host.time().steady + PATIENCE_MS, FIRST_PAUSE
        while True:
            try:
                return await attempt()
            except StoreUnavailable as error:
                if pause == FIRST_PAUSE:  # However long the first try took, there is a second.
                    logger.warning("Trying the store again: %s", error)
                elif self._host.time().steady >= give_up:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)
