"""Removes the records that are over, and that nothing refers to."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial

from exagent.journal.kinds import KINDS
from exagent.journal.record import Record
from exagent.journal.store import PRUNED, Erases, Head, Key, RunQuery, Store, usage_book_of
from exagent.journal.tallies import unpacked, without_labels
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import NotFound
from exagent.values.runs import FINAL

logger = logging.getLogger("exagent")

PAGE = 500


class Pruner:
    """One call of `prune`. It removes only records that were last changed by the time `newest`."""

    def __init__(
        self,
        client: StoreClient,
        newest: int,
        forget: bool,
        check: Callable[[Head], Awaitable[object]] | None,
        dry_run: bool,
    ) -> None:
        """`check` raises for a record that may not be removed."""
        self._dry_run = dry_run
        self._client, self._newest, self._forget, self._check = client, newest, forget, check
        self._statuses = (*sorted(FINAL), "closed", *([PRUNED] if forget else []))
        self._referred: dict[Key, set[str]] = {}

    async def one(self, head: Head) -> list[str]:
        """Prune one record. This is the only way to prune a conversation, which must be idle."""
        if head.listing.kind == "conversation" and head.listing.status not in ("idle", PRUNED):
            logger.warning(
                "%r is not pruned, since it has messages to answer. erase removes those too.",
                head.key.id,
            )
        return await self._remove(
            [head] if head.listing.status in (*self._statuses, "idle") else []
        )

    async def all(self, namespace: str) -> AsyncGenerator[list[str]]:
        """Prune a namespace, and yield the ids of each page.

        The last record of a page is removed with the next page, because it marks the place.
        """
        query, last = RunQuery(namespace, self._statuses, limit=PAGE, kind=None), list[Head]()
        while heads := await self._client.ask(partial(self._client.store.runs, query)):
            yield await self._remove([*last, *heads[:-1]])
            query, last = query._replace(after=heads[-1].key.id), heads[-1:]
        yield await self._remove(last)

    async def finish(self) -> None:
        """Have the store erase what it has removed, in this call or in an earlier one."""
        if isinstance(store := self._client.store, Erases) and not self._dry_run:
            await self._client.ask(store.erase_removed)

    async def _remove(self, heads: list[Head]) -> list[str]:
        heads = [head for head in heads if await self._may_go(head)]
        for head in heads:
            if self._check:
                await self._check(head)
        if self._dry_run:
            return [head.key.id for head in heads]
        if self._forget and heads:  # Afterwards, `erase` could not find them.
            await self._client.ask(partial(drop_labels, self._client.store, heads), is_long=True)
        remove = partial(self._client.store.remove, heads, forget=self._forget)
        removed = await self._client.ask(remove, is_long=True) if heads else []
        return [head.key.id for head, is_gone in zip(heads, removed, strict=True) if is_gone]

    async def _may_go(self, head: Head) -> bool:
        listing = head.listing
        if listing.pending or head.updated_at > self._newest:
            return False
        if listing.link is None or listing.status == PRUNED:
            return True
        parent = Key(head.key.namespace, listing.link)
        return listing.kind == "run" and head.key.id not in await self._runs_of(parent)

    async def _runs_of(self, parent: Key) -> set[str]:
        """The runs that a conversation or a session still needs.

        The answer can be kept, because any later turn is newer than `newest`.
        """
        if parent not in self._referred:
            self._referred[parent], head = set(), await self._client.head(parent)
            with suppress(NotFound):
                if head and head.listing.kind != "run":
                    _, record = await self._client.read(
                        Record(parent, KINDS[head.listing.kind].empty)
                    )
                    self._referred[parent] = set(record.state.runs)
        return self._referred[parent]


def drop_labels(store: Store, heads: list[Head]) -> None:
    """Take the labels off these runs' usage. They are all of one namespace. This blocks."""
    book, lifetimes = usage_book_of(store), [head.listing.lifetime for head in heads]
    while book and lifetimes:
        namespace = heads[0].key.namespace
        stored = zip(lifetimes, book.summaries(namespace, lifetimes), strict=True)
        changes = [
            (it, without_labels(namespace, lifetime, summary))
            for lifetime, it in stored
            if it and (summary := unpacked(it)).labels
        ]
        done = zip(changes, book.retally(changes) if changes else (), strict=True)
        lifetimes = [tally.lifetime for (_, tally), is_done in done if not is_done]
