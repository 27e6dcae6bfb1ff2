"""A store in this process's memory. Several runtimes may share one."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from operator import add
from typing import Any

from exagent.journal import cas
from exagent.journal.pubsub import MemoryPubSub, PubSub
from exagent.journal.store import (
    PRUNED,
    AgeQuery,
    Append,
    EntryQuery,
    ExportedRecord,
    Head,
    IndexEntry,
    Key,
    Lease,
    ProcessRow,
    Reply,
    RequestQuery,
    RequestRow,
    RunQuery,
    Tally,
    UsageKey,
    UsageQuery,
    WorkQuery,
    wall_clock,
)
from exagent.values.errors import NotFound
from exagent.values.runs import process_of


class MemoryStore:
    """Keeps journals in dicts, so that they are lost with the process."""

    blocking = False

    def __init__(self, *, clock: Callable[[], int] = wall_clock) -> None:
        self._clock = clock
        self.pubsub: PubSub = MemoryPubSub()
        self._lock = threading.Lock()
        self._heads: dict[Key, Head] = {}
        self._commits: dict[Key, list[bytes]] = {}
        self._lifetimes: dict[tuple[str, str], Key] = {}
        self._requests: dict[str, tuple[Key, RequestRow]] = {}
        self._entries: dict[Key, dict[str, bytes]] = {}
        self._summaries: dict[tuple[str, str], bytes] = {}
        self._totals: dict[UsageKey, tuple[int, ...]] = {}
        self._alive: dict[str, bool] = {}
        self._processes: dict[str, ProcessRow] = {}

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        with self._lock:
            now = self._clock()
            return [self._append(append, now) for append in appends]

    def _append(self, append: Append, now: int) -> Reply:
        key, commits = append.key, self._commits.get(append.key, [])
        stored = commits[append.revision - 1] if 0 < append.revision <= len(commits) else None
        reply, head = cas.append(self._heads.get(key), append, stored, now)
        if head:
            self._heads[key] = head
        if head and reply == "committed":
            if not commits:
                self._commits[key] = commits
                self._lifetimes[key.namespace, head.listing.lifetime] = key
            commits.append(append.commit)
            for id in append.ended:
                del self._requests[id]
            for row in append.raised:
                self._requests[row.id] = (key, row)
            if append.entries:
                self._put(key, append.entries)
            if append.tally:
                self._tally(append.tally)
        return reply

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        with self._lock:
            now = self._clock()
            heads = [cas.renew(self._heads.get(lease.key), lease, now) for lease in leases]
            self._heads.update((head.key, head) for head in heads if head)
            return [head.revision if head else None for head in heads]

    def heads(self, keys: Sequence[Key]) -> list[Head | None]:
        return [self._heads.get(key) for key in keys]

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        with self._lock:
            head = self._heads.get(key)
            return (head, self._commits.get(key, [])[after:]) if head else None

    def find(self, namespace: str, lifetime: str) -> Key | None:
        return self._lifetimes.get((namespace, lifetime))

    def runs(self, query: RunQuery) -> list[Head]:
        with self._lock:
            heads = reversed(self._heads.values())
            last = Key(query.namespace, query.after or "")
            if query.after and not any(head.key == last for head in heads):
                raise NotFound(f"There is no run {query.after!r} to list after.")
            return list(islice((head for head in heads if _matches(head, query)), query.limit))

    def requests(self, query: RequestQuery) -> list[RequestRow]:
        with self._lock:
            rows = [
                row
                for key, row in self._requests.values()
                if key.namespace == query.namespace
                and query.run in (None, key.id)
                and query.kind in (None, row.kind)
                and query.tool in (None, row.tool)
                and row.id > query.after
            ]
        return sorted(rows)[: query.limit]

    def entries(self, query: EntryQuery) -> list[IndexEntry]:
        with self._lock:
            keys = [query.record] if query.record else self._entries
            found = [
                IndexEntry(*each) for key in keys for each in self._entries.get(key, {}).items()
            ]
        in_range = (each for each in found if query.after < each.key < query.before)
        return sorted(in_range)[: query.limit]

    def put_entries(self, changes: Sequence[tuple[Head, Sequence[IndexEntry]]]) -> list[bool]:
        done = []
        with self._lock:
            for seen, entries in changes:
                done.append(cas.is_unchanged(self._heads.get(seen.key), seen))
                self._put(seen.key, entries if done[-1] else ())
        return done

    def _put(self, record: Key, entries: Sequence[IndexEntry]) -> None:
        for key, value in entries:
            if value is None:
                self._entries.get(record, {}).pop(key, None)
            else:
                self._entries.setdefault(record, {})[key] = value

    def take(self, query: WorkQuery) -> list[Head]:
        with self._lock:
            now = self._clock()
            due = [
                head
                for key, head in self._heads.items()
                if key.namespace == query.namespace
                and key.id not in query.skip
                and self._is_due(head, query, now)
            ]
            due = sorted(due, key=cas.due_since)[: query.limit]
            for head in due:
                self._heads[head.key] = head._replace(taken_until=now + query.hold_ms)
            return due

    def _is_due(self, head: Head, query: WorkQuery, now: int) -> bool:
        if head.listing.name not in query.names:
            return False
        linked = self._heads.get(Key(head.key.namespace, head.listing.link or ""))
        is_dead = self.is_dead(process_of(head.listing.owner))
        return cas.is_due(
            head, linked, now, owner_is_dead=is_dead, ignores_holds=query.ignores_holds
        )

    def due_namespaces(self, query: WorkQuery) -> list[str]:
        with self._lock:
            now, heads = self._clock(), self._heads.values()
            return sorted({head.key.namespace for head in heads if self._is_due(head, query, now)})

    def backlog(self) -> list[tuple[str, int, int]]:
        with self._lock:
            heads = self._heads.values()
            ready = Counter(head.key.namespace for head in heads if head.listing.status == "ready")
            asked = Counter(key.namespace for key, _ in self._requests.values())
        return [(each, ready[each], asked[each]) for each in sorted(ready | asked)]

    def runs_by_age(self, query: AgeQuery) -> list[Head]:
        heads = self.runs(RunQuery(query.namespace, query.statuses, query.name))
        found = (head for head in heads if query.first <= head.listing.lifetime < query.before)
        return sorted(found, key=lambda head: head.listing.lifetime, reverse=True)[: query.limit]

    def starting_with(
        self, namespace: str, field: str, prefix: str, limit: int | None
    ) -> list[Head]:
        def value(head: Head) -> str:
            return head.key.id if field == "id" else head.listing.lifetime

        with self._lock:
            heads = [head for key, head in self._heads.items() if key.namespace == namespace]
        return sorted((head for head in heads if value(head).startswith(prefix)), key=value)[:limit]

    def summaries(self, namespace: str, lifetimes: Sequence[str]) -> list[bytes | None]:
        return [self._summaries.get((namespace, each)) for each in lifetimes]

    def summaries_after(self, last: tuple[str, str], limit: int) -> list[tuple[str, str, bytes]]:
        with self._lock:
            return sorted((*key, it) for key, it in self._summaries.items() if key > last)[:limit]

    def retally(self, changes: Sequence[tuple[bytes | None, Tally]]) -> list[bool]:
        done = []
        with self._lock:
            for expected, tally in changes:
                done.append(self._summaries.get((tally.namespace, tally.lifetime)) == expected)
                if done[-1]:
                    self._tally(tally)
        return done

    def _tally(self, tally: Tally) -> None:
        self._summaries[tally.namespace, tally.lifetime] = tally.summary
        for key, counts in tally.changes:
            old = self._totals.pop(key, None)
            new = tuple(map(add, old, counts)) if old else counts
            if any(new[:-2]) or new[-2] * 10**6 + new[-1]:
                self._totals[key] = new

    def usage(self, query: UsageQuery) -> list[tuple[Any, ...]]:
        sums: dict[tuple[Any, ...], tuple[int, ...]] = {}
        with self._lock:
            for key, counts in self._totals.items():
                if _is_counted(key, query):
                    group = tuple(getattr(key, field) for field in query.by)
                    sums[group] = tuple(map(add, sums[group], counts)) if group in sums else counts
        return [(*group, *counts) for group, counts in sums.items()]

    def restore(self, records: Sequence[ExportedRecord]) -> list[bool]:
        with self._lock:
            return [*map(self._restore, records)]

    def _restore(self, record: ExportedRecord) -> bool:
        head, commits, requests, entries = record
        if (key := head.key) in self._heads:
            return False
        self._heads[key], self._commits[key] = head, list(commits)
        self._lifetimes[key.namespace, head.listing.lifetime] = key
        self._requests.update((row.id, (key, row)) for row in requests)
        self._put(key, entries)
        return True

    def namespaces(self) -> list[str]:
        with self._lock:
            return sorted({key.namespace for key in self._heads})

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        with self._lock:
            return [self._remove(head, forget) for head in heads]

    def _remove(self, seen: Head, forget: bool) -> bool:
        head = self._heads.get(seen.key)
        if head is None or head.tip != seen.tip:
            return False
        self._commits.pop(head.key, None)
        self._entries.pop(head.key, None)
        if forget:
            del self._heads[head.key], self._lifetimes[head.key.namespace, head.listing.lifetime]
        else:
            self._heads[head.key] = cas.tombstone(head)
        return True

    def now(self) -> int:
        return self._clock()

    def enter(self) -> str:
        with self._lock:
            name = f"{len(self._alive):x}"
            self._alive[name] = True
            return name

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        self._alive[process] = False
        if cleanly and (row := self._processes.get(process)) and row.dead_at is None:
            del self._processes[process]

    def is_dead(self, process: str) -> bool:
        row = self._processes.get(process)
        return not self._alive.get(process, True) or (row is not None and row.dead_at is not None)

    def announce(self, process: ProcessRow) -> bool:
        with self._lock:
            if row := cas.announce(self._processes.get(process.name), process, self._clock()):
                self._processes[row.name] = row
            return row is not None

    def processes(self) -> list[ProcessRow]:
        return list(self._processes.values())

    def declare_dead(self, process: str, by: str) -> ProcessRow | None:
        with self._lock:
            if row := self._processes.get(process):
                row = self._processes[process] = cas.declare_dead(row, by, self._clock())
            return row

    def close(self) -> None:
        """There is nothing to release."""


def _is_counted(key: UsageKey, query: UsageQuery) -> bool:
    return (
        key.label == query.label
        and query.value in (None, key.value)
        and query.first_day <= key.day <= query.last_day
        and (query.namespaces is None or key.namespace in query.namespaces)
    )


def _matches(head: Head, query: RunQuery) -> bool:
    status = head.listing.status
    return (
        head.key.namespace == query.namespace
        and query.kind in (None, head.listing.kind)
        and query.name in (None, head.listing.name)
        and head.listing.name not in query.other_than
        and cas.movable_since(head) <= query.movable_by
        and (status in query.statuses if query.statuses else status != PRUNED)
    )
