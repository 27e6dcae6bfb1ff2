"""A store in PostgreSQL, for any number of machines.

It applies `cas` to the heads that it remembers, and sends the results in one statement, each on
condition that its head is still so. That is one round trip for a whole group, and another two for
those that miss.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from exagent._native import FORMAT
from exagent.journal import cas
from exagent.journal.migration import refuse_if_unindexed
from exagent.journal.postgres import sql, swap, usage
from exagent.journal.postgres.loop_connection import LoopConnection
from exagent.journal.postgres.pool import BULK_SECONDS, Pool
from exagent.journal.postgres.processes import Processes
from exagent.journal.postgres.pubsub import PostgresPubSub
from exagent.journal.postgres.tables import Tables
from exagent.journal.pubsub import PubSub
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
    UsageQuery,
    WorkQuery,
    head_of,
)
from exagent.values.errors import NotFound, StoreUnavailable

MAX_REMEMBERED = 12_000


class PostgresStore:
    """Keeps journals in a schema of a PostgreSQL database.

    The URL may name the schema, as in `?schema=agents`, and it is `exagent` by default. With
    `create=False`, a schema that has no tables of exagent's is an error.
    """

    blocking = True

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        connections: int = 4,
        create: bool = True,
        clock: Callable[[], int] | None = None,
    ) -> None:
        self._pool, self._clock = Pool(url, schema, connections), clock
        self._tables = Tables(self._pool, self.now, create=create)
        try:
            self._pool.open()
            self._notifier = PostgresPubSub(self._pool)
        except RuntimeError as error:  # There is no thread to spare.
            with suppress(RuntimeError):
                self._pool.close()
            raise StoreUnavailable(f"{self._pool.label}: {error}") from None
        self.pubsub: PubSub = self._notifier
        self._loop_connection = LoopConnection(self._pool.connect, self._pool.in_schema(sql.SWAP))
        self._processes = Processes(self._pool, clock)
        self._rows: dict[Key, swap.Row] = {}
        self._offset = 0
        self.now()

    @property
    def format(self) -> int:
        return self._tables.present_format()

    def migrate(self) -> int:
        return self._tables.migrate()

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        self.migrate()
        replies: list[Reply | None] = [None] * len(appends)
        unanswered, is_fresh = dict(enumerate(appends)), False
        while unanswered:
            steps = self._plan_afresh(unanswered) if is_fresh else self._plan(unanswered)
            changes = swap.changes(steps)
            sent = _steady()
            value = self._pool.swap(swap.arguments(changes)) if changes else None
            # A refusal stays valid even if a later change of the same head has failed.
            for place, reply in [*self._landed(changes, value, sent), *_refusals(steps)]:
                replies[place] = reply
                del unanswered[place]
            is_fresh = not steps or any(step.place in unanswered for step in steps)
        self._loop_connection.reconnect()
        return cast(list[Reply], replies)

    def append_soon(
        self, appends: Sequence[Append], then: Callable[[list[Reply | None]], None]
    ) -> bool:
        def answered(value: bytes | None) -> None:
            landed = dict(self._landed(changes, value, sent))
            then([landed.get(place) for place in range(len(appends))])

        if self._tables.format < FORMAT:
            return False
        changes, sent = swap.changes(self._plan(dict(enumerate(appends)))), _steady()
        return bool(changes) and self._loop_connection.send(swap.arguments(changes), answered)

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        names, revisions = ("n", "ns", "key", "life", "who", "ms"), dict[int, int]()
        rows = sorted(
            ((n, *each.key, *each[1:]) for n, each in enumerate(leases)), key=lambda r: r[1:3]
        )
        values = {"leases": swap.encode([dict(zip(names, row, strict=True)) for row in rows])}
        for row in self._pool.rows(sql.RENEW, values | {"now": self._clock and self._clock()}):
            revisions[row[0]] = self._remember(row[1], head_of(row[1:])).revision
        return [revisions.get(n) for n in range(len(leases))]

    def heads(self, keys: Sequence[Key]) -> list[Head | None]:
        return [head for (_, head), _ in self._fetch([(key, 0) for key in keys])]

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        (_, _, found), *rows = self._pool.rows(sql.READ, key._asdict() | {"after": after})
        if not found:
            return None
        fields = found[0] | {"tip": bytes.fromhex(found[0]["tip"])}
        head = self._remember(fields["number"], head_of([*fields.values()]))
        return head, [commit for _, commit, _ in rows]

    def find(self, namespace: str, lifetime: str) -> Key | None:
        rows = self._pool.rows(sql.FIND, (lifetime, namespace))
        return Key(namespace, rows[0][0]) if rows else None

    def runs(self, query: RunQuery) -> list[Head]:
        below = (
            self._pool.rows(sql.NUMBER, (query.namespace, query.after))
            if query.after
            else [[2**62]]
        )
        if not below:
            raise NotFound(f"There is no run {query.after!r} to list after.")
        rows: list[Any] = []
        # One query for each status, since each is in order only within its own index range.
        for test, status in [("=", each) for each in set(query.statuses)] or [("<>", PRUNED)]:
            values = query._asdict() | {"status": status, "below": below[0][0]}
            values["other_than"] = list(query.other_than)
            rows += self._pool.rows(sql.RUNS.format(test=test), values)
        return [head_of(row) for row in sorted(rows, reverse=True)[: query.limit]]

    def requests(self, query: RequestQuery) -> list[RequestRow]:
        return [RequestRow(*row) for row in self._pool.rows(sql.REQUESTS, query._asdict())]

    def entries(self, query: EntryQuery) -> list[IndexEntry]:
        refuse_if_unindexed(self._pool.label, self.format)
        record = query.record._asdict() if query.record else dict.fromkeys(Key._fields)
        return [IndexEntry(*row) for row in self._pool.rows(sql.ENTRIES, query._asdict() | record)]

    def put_entries(self, changes: Sequence[tuple[Head, Sequence[IndexEntry]]]) -> list[bool]:
        self.migrate()
        values = [(swap.encode(swap.entry_arrays(new)), *h.key, h.tip) for h, new in changes]
        return [bool(count) for (count,) in self._pool.many(sql.PUT_ENTRIES, values)]

    def take(self, query: WorkQuery) -> list[Head]:
        self.migrate()
        self._processes.record_deaths()
        lists = {"names": list(query.names), "skip": list(query.skip)}
        rows = self._pool.rows(
            sql.TAKE, query._asdict() | lists | {"now": self._clock and self._clock()}
        )
        return sorted(map(head_of, sorted(rows)), key=cas.due_since)

    def due_namespaces(self, query: WorkQuery) -> list[str]:
        refuse_if_unindexed(self._pool.label, self.format)
        self._processes.record_deaths()
        values = query._asdict() | {"names": [*query.names], "now": self._clock and self._clock()}
        return [name for (name,) in self._pool.rows(sql.DUE_NAMESPACES, values)]

    def backlog(self) -> list[tuple[str, int, int]]:
        refuse_if_unindexed(self._pool.label, self.format)
        return self._pool.rows(sql.BACKLOG)

    def runs_by_age(self, query: AgeQuery) -> list[Head]:
        values = query._asdict() | {"statuses": list(query.statuses)}
        return [*map(head_of, self._pool.rows(sql.RUNS_BY_AGE, values))]

    def starting_with(
        self, namespace: str, field: str, prefix: str, limit: int | None
    ) -> list[Head]:
        column, test = ("id", "namespace") if field == "id" else ("lifetime", "namespace || ''")
        values = namespace, prefix, prefix + EntryQuery().before, limit
        rows = self._pool.rows(sql.STARTING_WITH.format(column=column, test=test), values)
        return [*map(head_of, rows)]

    def summaries(self, namespace: str, lifetimes: Sequence[str]) -> list[bytes | None]:
        are_kept = lifetimes and self.format == FORMAT
        found = dict(
            self._pool.rows(usage.SUMMARIES, ([*lifetimes], namespace)) if are_kept else ()
        )
        return [*map(found.get, lifetimes)]

    def summaries_after(self, last: tuple[str, str], limit: int) -> list[tuple[str, str, bytes]]:
        is_kept = self.format == FORMAT
        return self._pool.rows(usage.SUMMARIES_AFTER, (*last, limit)) if is_kept else []

    def retally(self, changes: Sequence[tuple[bytes | None, Tally]]) -> list[bool]:
        self.migrate()
        values = [(expected, swap.encode(usage.as_array(tally))) for expected, tally in changes]
        return [done for (done,) in self._pool.many(usage.RETALLY, values)]

    def usage(self, query: UsageQuery) -> list[tuple[Any, ...]]:
        refuse_if_unindexed(self._pool.label, self.format)
        only = None if query.namespaces is None else [*query.namespaces]
        values = query._asdict() | {"only": only}
        return self._pool.rows(usage.sums(query), values, patience=BULK_SECONDS)

    def restore(self, records: Sequence[ExportedRecord]) -> list[bool]:
        self.migrate()
        values = [
            (
                *head.key,
                *head.listing,
                *head[2:],
                head.lease_until if head.listing.status == "ready" else None,
                list(commits),
                swap.encode(swap.request_arrays(requests)),
                swap.encode(swap.entry_arrays(entries)),
            )
            for head, commits, requests, entries in records
        ]
        return [bool(count) for (count,) in self._pool.many(sql.RESTORE, values)]

    def namespaces(self) -> list[str]:
        return [name for (name,) in self._pool.rows(sql.NAMESPACES)]

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        self.migrate()
        ordered = sorted({(*head.key, head.tip) for head in heads})
        values = {
            name: [each[n] for each in ordered] for n, name in enumerate(("ns", "ids", "tips"))
        }
        statement = sql.FORGET if forget else sql.TOMBSTONE
        gone = {
            ordered[n - 1] for (n,) in self._pool.rows(statement, values, patience=BULK_SECONDS)
        }
        self._processes.sweep()
        return [(*head.key, head.tip) in gone for head in heads]

    def now(self) -> int:
        if self._clock is None:
            self._set_clock(_steady(), self._pool.rows(f"SELECT {sql.NOW}")[0][0])
        return self._now()

    def enter(self) -> str:
        return self._processes.enter()

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        self._processes.leave(process, cleanly=cleanly)

    def is_dead(self, process: str) -> bool:
        return self.format == FORMAT and self._processes.is_dead(process)

    def announce(self, process: ProcessRow) -> bool:
        self.migrate()
        return self._processes.announce(process)

    def processes(self) -> list[ProcessRow]:
        return self._processes.all() if self.format == FORMAT else []

    def declare_dead(self, process: str, by: str) -> ProcessRow | None:
        self.migrate()
        return self._processes.declare_dead(process, by)

    def close(self) -> None:
        self._notifier.close()
        self._loop_connection.close()
        self._pool.close()

    def _plan(self, unanswered: dict[int, Append]) -> list[swap.PlannedAppend]:
        return swap.plan(unanswered, self._rows, None, self._now())

    def _plan_afresh(self, unanswered: dict[int, Append]) -> list[swap.PlannedAppend]:
        places = [(append.key, append.revision) for append in unanswered.values()]
        found = dict(zip(places, self._fetch(places), strict=True))
        rows = {key: row for (key, _), (row, _) in found.items()}
        stored = {place: commit for place, (_, commit) in found.items()}
        return swap.plan(unanswered, rows, stored, self._now())

    def _landed(
        self, changes: list[swap.PlannedAppend], value: bytes | None, sent: int
    ) -> list[tuple[int, Reply]]:
        """The place and reply of each change that the server has made.

        `value` is the server's answer.
        """
        if value is None:
            return []
        *numbers, now = map(int, value[1:-1].split(b","))
        self._set_clock(sent, now)
        landed = []
        for number, step in zip(numbers, changes, strict=True):
            if number and step.after:
                self._remember(number, step.after)
                landed.append((step.place, step.reply))
            else:
                self._rows.pop(step.append.key, None)
        return landed

    def _fetch(self, places: list[tuple[Key, int]]) -> list[tuple[swap.Row, bytes | None]]:
        """Each record's head, and its commit with that revision if it has one."""
        columns = (
            [key[0] for key, _ in places],
            [key[1] for key, _ in places],
            [n for _, n in places],
        )
        found = {r[0]: ((r[2], head_of(r[2:])), r[1]) for r in self._pool.rows(sql.HEADS, columns)}
        return [found.get(n, (swap.NO_ROW, None)) for n in range(1, len(places) + 1)]

    def _remember(self, number: int, head: Head) -> Head:
        if len(self._rows) > MAX_REMEMBERED:
            self._rows = {}
        self._rows[head.key] = number, head
        return head

    def _set_clock(self, sent: int, servers: int) -> None:
        """Adjust to the server's clock, which it read at some time since `sent`."""
        self._offset = min(max(self._offset, servers - _steady()), servers - sent)

    def _now(self) -> int:
        """The server's time as of its last answer, and what has passed here since."""
        return self._clock() if self._clock else self._offset + _steady()


def _steady() -> int:
    return time.monotonic_ns() // 1_000_000


def _refusals(steps: list[swap.PlannedAppend]) -> list[tuple[int, Reply]]:
    return [(step.place, step.reply) for step in steps if step.after is None]
