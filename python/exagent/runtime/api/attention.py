"""The one list of everything that will not move by itself. It is read from indexes alone.

It has three parts, in this order: what waits, with the oldest run first; recent failures, in the
order in which they happened; and what no worker serves. An item's id is its place in the list.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import merge
from itertools import chain, islice
from operator import attrgetter
from typing import cast

from exagent.core.rules.limits import MAX_CRASHES
from exagent.journal.indexes import FAILED, STOPPED, UNMOVED, index_and_place, range_of
from exagent.journal.record import request_from
from exagent.journal.store import (
    EntryQuery,
    Head,
    IndexEntry,
    Key,
    RequestQuery,
    RunQuery,
    Store,
    roster_of,
)
from exagent.journal.unmoved import note_in
from exagent.values import next_steps
from exagent.values.errors import NotFound
from exagent.values.fleet import Attention, AttentionKind
from exagent.values.runs import FINAL, Request, moment

PAGE = 500
UNSERVED_MS = 600_000
"""How long a run that could move is left alone before the lack of a worker is pointed out."""
KINDS: dict[str | None, AttentionKind] = {
    "model_unavailable": "outage",
    "crash_loop": "crash_loop",
    "no_progress": "no_progress",
}


class AttentionList:
    """One reading of the list. Its methods block."""

    def __init__(self, store: Store, namespace: str, failed_since: int, limit: int | None) -> None:
        self._store, self._namespace, self._failed_since = store, namespace, max(0, failed_since)
        self._limit, self._page = limit, min(limit or PAGE, PAGE)

    def read(self, after: str) -> list[Attention]:
        waiting = merge(
            self._requests(RequestQuery(self._namespace, after=after)),
            self._of_index(STOPPED, after),
            self._of_index(UNMOVED, after),
            key=attrgetter("id"),
        )
        failed = self._of_index(FAILED, max(f"{FAILED}-{self._failed_since:012x}", after))
        return list(islice(chain(waiting, failed, self._unserved(after)), self._limit))

    def read_about(self, ids: Sequence[str], after: str) -> list[Attention]:
        """The items of these records alone."""
        found: list[Attention] = []
        unserved = self._unserved_query()
        for head in filter(None, self._heads(ids)):
            found += self._requests(RequestQuery(self._namespace, run=head.key.id))
            entries = self._store.entries(EntryQuery(record=head.key))
            found += self._from_entries(entries)
            found += [_for_unserved(head)] if unserved and _is_unserved(head, unserved) else []
        return sorted((each for each in found if each.id > after), key=attrgetter("id"))[
            : self._limit
        ]

    def _requests(self, query: RequestQuery) -> Iterator[Attention]:
        while rows := self._store.requests(query._replace(limit=self._page)):
            requests = [*map(request_from, rows)]
            heads = self._heads([each.run_id for each in requests])
            yield from (
                _for_request(r, head) for r, head in zip(requests, heads, strict=True) if head
            )
            query = query._replace(after=rows[-1].id)

    def _of_index(self, index: str, after: str) -> Iterator[Attention]:
        query = range_of(index, self._namespace, after)._replace(limit=self._page)
        while entries := self._store.entries(query):
            yield from self._from_entries(entries)
            query = query._replace(after=entries[-1].key)

    def _from_entries(self, entries: Sequence[IndexEntry]) -> Iterator[Attention]:
        heads = self._heads([json.loads(each.value or b"")["id"] for each in entries])
        for entry, head in zip(entries, heads, strict=True):
            make = _for_note if index_and_place(entry)[0] == UNMOVED else _for_stop
            if head and (item := make(entry, head)):
                yield item

    def _unserved(self, after: str) -> Iterator[Attention]:
        last = None
        if after.startswith("unserved-"):
            last = self._store.find(self._namespace, after.removeprefix("unserved-"))
            if last is None:
                raise NotFound(f"There is no item {after!r} to list after.")
        query = self._unserved_query()
        query = query and query._replace(after=last and last.id)
        while query and (heads := self._store.runs(query)):
            yield from (_for_unserved(head) for head in heads if _is_unserved(head, query))
            query = query._replace(after=heads[-1].key.id)

    def _unserved_query(self) -> RunQuery | None:
        if (roster := roster_of(self._store)) is None:
            return None
        now = self._store.now()
        seen = (row for row in roster.processes() if now < row.seen_at + row.lease_ms)
        served = {name for row in seen for name in json.loads(row.serves).get(self._namespace, ())}
        return RunQuery(
            self._namespace,
            ("ready", "running"),
            limit=self._page,
            kind=None,
            other_than=tuple(served),
            lease_ended_by=now - UNSERVED_MS,
        )

    def _heads(self, ids: Sequence[str]) -> list[Head | None]:
        return self._store.heads([Key(self._namespace, id) for id in ids]) if ids else []


def _item(head: Head) -> partial[Attention]:
    listing = head.listing
    return partial(
        Attention,
        run_id=head.key.id,
        name=listing.name,
        parent=listing.link if listing.kind == "run" else None,
        status=listing.status,
        reason=listing.reason,
        due_at=None if listing.alarm is None else moment(listing.alarm),
    )


def _for_request(request: Request, head: Head) -> Attention:
    step = next_steps.FOR_REQUESTS[request.kind].format(request.id)
    if head.listing.status in FINAL:
        step += "   (the run has ended, so this only records what happened)"
    return _item(head)(
        id=request.id,
        kind=request.kind,
        detail=request.detail or f"{request.tool} waits for approval.",
        next_step=step,
        since=request.created_at,
        request=request,
    )


def _for_stop(entry: IndexEntry, head: Head) -> Attention | None:
    (index, place), stop = index_and_place(entry), json.loads(entry.value or b"")
    id, listing = head.key.id, head.listing
    if (stop["status"], stop["reason"]) != (listing.status, listing.reason):  # It has just moved.
        return None
    kind = KINDS.get(listing.reason) or cast(AttentionKind, listing.status)
    if index == FAILED:
        kind = "failed"
    if kind == "exhausted":
        step = next_steps.for_budget(id, listing.link, listing.reason, stop["detail"])
    elif kind == "failed" and not stop["may_retry"]:
        is_turn = listing.reason != "safety_violation"
        step = next_steps.for_the_end(id, listing.link if is_turn else None)
    else:
        step = next_steps.for_run(kind, id, listing.name)
    return _item(head)(
        id=place,
        kind=kind,
        detail=stop["detail"],
        next_step=step,
        since=moment(stop["since"]),
    )


def _for_note(entry: IndexEntry, head: Head) -> Attention | None:
    note = note_in(entry)
    is_poison = note.deaths >= MAX_CRASHES
    if not (note.holds_for(head) and (note.error or is_poison)):
        return None
    kind: AttentionKind = "crash_loop" if is_poison else "cannot_resume"
    return _item(head)(
        id=index_and_place(entry)[1],
        kind=kind,
        detail=f"The last {note.deaths} workers to take it up died." if is_poison else note.error,
        next_step=_step_for(kind, head),
        since=moment(note.since),
    )


def _is_unserved(head: Head, query: RunQuery) -> bool:
    is_due = head.listing.status in query.statuses and head.lease_until <= query.lease_ended_by
    return is_due and head.listing.name not in query.other_than


def _for_unserved(head: Head) -> Attention:
    return _item(head)(
        id=f"unserved-{head.listing.lifetime}",
        kind="no_worker",
        detail=f"It could go on, but no live worker has {head.listing.name} among its agents.",
        next_step=_step_for("no_worker", head),
        since=moment(head.lease_until),
    )


def _step_for(kind: AttentionKind, head: Head) -> str:
    step = next_steps.for_run if head.listing.kind == "run" else next_steps.for_conversation
    return step(kind, head.key.id, head.listing.name)
