"""The one list of everything that will not move by itself. It is read from indexes alone.

It has three parts, in this order: what waits, with the oldest run first; recent failures, in the
order in which they happened; and what no worker serves. An item's id is its place in the list.
"""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from heapq import merge
from itertools import chain, islice
from operator import attrgetter

from exagent.journal.cas import movable_since
from exagent.journal.indexes import FAILED, STOPPED, UNMOVED, index_and_place, range_of
from exagent.journal.record import request_from
from exagent.journal.store import (
    EntryQuery,
    Head,
    IndexEntry,
    Key,
    ProcessRow,
    RequestQuery,
    RunQuery,
    Store,
    roster_of,
)
from exagent.runtime.api.attention_items import for_note, for_request, for_stop, for_unserved
from exagent.runtime.api.labelled import unsettled_with
from exagent.runtime.api.requests import with_messages
from exagent.values.errors import NotFound
from exagent.values.fleet import Attention

PAGE = 500
FEW_RUNS = 100
FAILED_WITHIN = timedelta(days=7)
ITEM_ID = re.compile(r"(failed-[0-9a-f]{12}-|unserved-)?[0-9a-f]{24}(-[-0-9a-z]+)?")
UNSERVED_MS = 600_000
"""How long a run that could move is left alone before the lack of a worker is pointed out."""


class AttentionList:
    """One reading of the list. Its methods block."""

    def __init__(
        self, store: Store, namespace: str, now: int, failed_since: int, limit: int | None
    ) -> None:
        self._store, self._namespace = store, namespace
        self._first_failed = f"{FAILED}-{max(0, failed_since):012x}"
        self._now, self._limit, self._page = now, limit, min(limit or PAGE, PAGE)

    def read(self, after: str) -> list[Attention]:
        return list(islice(self._all(after), self._limit))

    def read_labelled(self, labels: dict[str, str], after: str) -> list[Attention]:
        """A few runs are looked up one by one. With more, going through the list is quicker."""
        ids = unsettled_with(self._store, self._namespace, labels)
        if len(ids) <= FEW_RUNS:
            return self.read_about(sorted(ids), after)
        return list(islice((it for it in self._all(after) if it.run_id in ids), self._limit))

    def _all(self, after: str) -> Iterator[Attention]:
        waiting = merge(
            self._requests(RequestQuery(self._namespace, after=after)),
            self._of_index(STOPPED, after),
            self._of_index(UNMOVED, after),
            key=attrgetter("id"),
        )
        failed = self._of_index(FAILED, max(self._first_failed, after))
        return chain(waiting, failed, self._unserved(after))

    def read_about(self, ids: Sequence[str], after: str) -> list[Attention]:
        """The items of these records alone."""
        found: list[Attention] = []
        unserved = self._unserved_query()
        for head in filter(None, self._heads(ids)):
            if head.listing.pending:
                found += self._requests(RequestQuery(self._namespace, run=head.key.id))
            entries = self._store.entries(EntryQuery(record=head.key))
            found += self._from_entries([it for it in entries if self._is_listed(it)])
            found += [for_unserved(head)] if unserved and _is_unserved(head, unserved) else []
        later = sorted((each for each in found if each.id > after), key=attrgetter("id"))
        return later[: self._limit]

    def _requests(self, query: RequestQuery) -> Iterator[Attention]:
        while rows := self._store.requests(query._replace(limit=self._page)):
            requests = [*map(request_from, rows)]
            found = self._heads_and_parents([each.run_id for each in requests])
            requests = with_messages(self._store, requests, [head for head, _ in found])
            for request, (head, parent) in zip(requests, found, strict=True):
                if head:
                    yield for_request(request, head, parent, self._silent)
            if len(rows) < self._page:
                return
            query = query._replace(after=rows[-1].id)

    def _is_listed(self, entry: IndexEntry) -> bool:
        index, place = index_and_place(entry)
        return index in (STOPPED, UNMOVED) or (index == FAILED and place > self._first_failed)

    def _of_index(self, index: str, after: str) -> Iterator[Attention]:
        query = range_of(index, self._namespace, after)._replace(limit=self._page)
        while entries := self._store.entries(query):
            yield from self._from_entries(entries)
            query = query._replace(after=entries[-1].key)

    def _from_entries(self, entries: Sequence[IndexEntry]) -> Iterator[Attention]:
        found = self._heads_and_parents([json.loads(each.value or b"")["id"] for each in entries])
        for entry, (head, parent) in zip(entries, found, strict=True):
            if head and index_and_place(entry)[0] == UNMOVED:
                yield from filter(None, [for_note(entry, head)])
            elif head:
                yield from filter(None, [for_stop(entry, head, parent, self._now)])

    def _unserved(self, after: str) -> Iterator[Attention]:
        last = None
        if after.startswith("unserved-"):
            last = self._store.find(self._namespace, after.removeprefix("unserved-"))
            if last is None:
                raise NotFound(f"There is no item {after!r} to list after.")
        query = self._unserved_query()
        query = query and query._replace(after=last and last.id)
        while query and (heads := self._store.runs(query)):
            yield from (for_unserved(head) for head in heads if _is_unserved(head, query))
            query = query._replace(after=heads[-1].key.id)

    @cached_property
    def _processes(self) -> list[ProcessRow]:
        return roster.processes() if (roster := roster_of(self._store)) else []

    @cached_property
    def _silent(self) -> set[str]:
        now = self._store.now()
        return {row.name for row in self._processes if row.silent_from <= now}

    def _unserved_query(self) -> RunQuery | None:
        if roster_of(self._store) is None:
            return None
        seen = (row for row in self._processes if row.name not in self._silent)
        served = {name for row in seen for name in row.agents_in(self._namespace)}
        return RunQuery(
            self._namespace,
            ("ready", "running", "waiting"),
            limit=self._page,
            kind=None,
            other_than=tuple(served),
            movable_by=self._store.now() - UNSERVED_MS,
        )

    def _heads_and_parents(self, ids: Sequence[str]) -> list[tuple[Head | None, Head | None]]:
        heads = self._heads(ids)
        links = [head.listing.link if head else None for head in heads]
        parents = {head.key.id: head for head in filter(None, self._heads([*filter(None, links)]))}
        return [(head, parents.get(link or "")) for head, link in zip(heads, links, strict=True)]

    def _heads(self, ids: Sequence[str]) -> list[Head | None]:
        return self._store.heads([Key(self._namespace, id) for id in ids]) if ids else []


def _is_unserved(head: Head, query: RunQuery) -> bool:
    is_due = head.listing.status in query.statuses and movable_since(head) <= query.movable_by
    return is_due and head.listing.name not in query.other_than
