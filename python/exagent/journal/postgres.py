"""A store in PostgreSQL, for any number of machines.

It applies `cas` to the heads that it remembers, and sends the results in one statement, each on
condition that its head is still so. That is one round trip for a whole group, and another two for
those that miss.
"""

import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from exagent.journal import cas
from exagent.journal import postgres_sql as sql
from exagent.journal.pubsub import PubSub
from exagent.journal.store import (
    PRUNED,
    Append,
    Head,
    Key,
    Lease,
    Reply,
    RequestQuery,
    RequestRow,
    RunQuery,
    Whole,
    WorkQuery,
    head_of,
)
from exagent.values.errors import DefinitionError, NotFound
from exagent.values.normalise import Json

try:
    from exagent.journal.postgres_link import Link
    from exagent.journal.postgres_pubsub import PostgresPubSub
except ImportError:
    raise DefinitionError(
        "PostgreSQL needs psycopg: install exagent with its extra `postgres`."
    ) from None

MAX_REMEMBERED = 12_000
SWAP_BYTES = 64 << 20

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class _Step(NamedTuple):
    place: int
    reply: Reply
    before: Head | None
    after: Head | None


class PostgresStore:
    """The URL may name the schema, as in `?schema=agents`. It is `exagent` by default.

    With `create=False`, a schema that has no tables of exagent's is an error.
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
        self._link, self._clock = Link(url, schema, connections, create=create), clock
        self._notifier = PostgresPubSub(self._link)
        self.pubsub: PubSub = self._notifier
        self._heads: dict[Key, Head] = {}
        self._offset = 0
        self.now()

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        todo, is_fresh = list(range(len(appends))), False
        while todo:
            steps = self._plan(appends, todo, is_fresh)
            missed, in_doubt = self._swap(appends, steps), set[Key]()
            for index, reply, _, after in steps:
                if (key := appends[index].key) in in_doubt or index in missed:
                    in_doubt.add(key)  # What was planned on top of it is void too.
                    continue
                replies[index] = reply
                if after:
                    self._remember(after)
            todo, is_fresh = [index for index in todo if index not in replies], True
        return [replies[index] for index in range(len(appends))]

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        names, revisions = ("n", "ns", "key", "life", "who", "ms"), dict[int, int]()
        rows = sorted(
            ((n, *each.key, *each[1:]) for n, each in enumerate(leases)), key=lambda r: r[1:3]
        )
        values = {"leases": _encode([dict(zip(names, row, strict=True)) for row in rows])}
        for row in self._link.rows(sql.RENEW, values | {"now": self._clock and self._clock()}):
            self._remember(head := head_of(row))
            revisions[row[0]] = head.revision
        return [revisions.get(n) for n in range(len(leases))]

    def heads(self, keys: Sequence[Key]) -> list[Head | None]:
        return [head for head, _ in self._fetch([(key, 0) for key in keys])]

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        (_, _, found), *rows = self._link.rows(sql.READ, key._asdict() | {"after": after})
        if not found:
            return None
        fields = found[0] | {"tip": bytes.fromhex(found[0]["tip"])}
        self._remember(head := head_of([0, *fields.values()]))
        return head, [commit for _, commit, _ in rows]

    def find(self, namespace: str, lifetime: str) -> Key | None:
        rows = self._link.rows(sql.FIND, (lifetime, namespace))
        return Key(namespace, rows[0][0]) if rows else None

    def runs(self, query: RunQuery) -> list[Head]:
        below = (
            self._link.rows(sql.NUMBER, (query.namespace, query.after))
            if query.after
            else [[2**62]]
        )
        if not below:
            raise NotFound(f"There is no run {query.after!r} to list after.")
        rows: list[Any] = []
        # One query for each status, since each is in order only within its own index range.
        for test, status in [("=", each) for each in set(query.statuses)] or [("<>", PRUNED)]:
            values = query._asdict() | {"status": status, "below": below[0][0]}
            rows += self._link.rows(sql.RUNS.format(test=test), values)
        return [head_of(row) for row in sorted(rows, reverse=True)[: query.limit]]

    def requests(self, query: RequestQuery) -> list[RequestRow]:
        return [RequestRow(*row) for row in self._link.rows(sql.REQUESTS, query._asdict())]

    def take(self, query: WorkQuery) -> list[Head]:
        lists = {"names": list(query.names), "skip": list(query.skip)}
        rows = self._link.rows(sql.TAKE, query._asdict() | lists | {"now": self.now()})
        return [head_of(row) for row in sorted(rows)]

    def restore(self, records: Sequence[Whole]) -> list[bool]:
        values = [
            (*head.key, *head.listing, *head[2:], list(commits), _encode(_requests(requests)))
            for head, commits, requests in records
        ]
        return [bool(count) for (count,) in self._link.many(sql.RESTORE, values)]

    def namespaces(self) -> list[str]:
        return [name for (name,) in self._link.rows(sql.NAMESPACES)]

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        ordered = sorted({(*head.key, head.tip) for head in heads})
        values = {
            name: [each[n] for each in ordered] for n, name in enumerate(("ns", "ids", "tips"))
        }
        gone = {
            ordered[n - 1] for (n,) in self._link.rows(sql.FORGET if forget else sql.BURY, values)
        }
        return [(*head.key, head.tip) in gone for head in heads]

    def now(self) -> int:
        if self._clock is None:
            self._set_clock(self._link.rows(f"SELECT {sql.NOW}")[0][0])
        return self._now()

    def enter(self) -> str:
        return os.urandom(8).hex()

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        """Nothing shows that a process is alive, so there is nothing to take down."""

    def is_dead(self, process: str) -> bool:
        """A lost connection proves nothing: its process may be in the midst of a write."""
        return False

    def close(self) -> None:
        self._notifier.close()
        self._link.close()

    def _plan(self, appends: Sequence[Append], todo: list[int], is_fresh: bool) -> list[_Step]:
        """On remembered heads only a commit is believed, since the server will check that."""
        heads: dict[Key, Head | None] = {}
        stored: dict[tuple[Key, int], bytes | None] = {}
        if is_fresh:
            wanted = [(appends[index].key, appends[index].revision) for index in todo]
            for place, (head, commit) in zip(wanted, self._fetch(wanted), strict=True):
                heads[place[0]], stored[place] = head, commit
        steps, later, now, size = [], set[Key](), self._now(), 0
        for index in todo:
            key, revision, commit = (entry := appends[index])[:3]
            before = heads[key] if key in heads else self._heads.get(key)
            reply, after = cas.append(before, entry, stored.get((key, revision)), now)
            if key in later or size > SWAP_BYTES or not (is_fresh or reply == "committed"):
                later.add(key)
                continue
            steps.append(_Step(index, reply, before, after))
            heads[key], size = after or before, size + len(commit)
            if reply == "committed":
                stored[key, revision] = commit
        return steps

    def _swap(self, appends: Sequence[Append], steps: list[_Step]) -> list[int]:
        changes, commits, start = [], [], 1
        for index, reply, before, after in sorted(steps, key=lambda step: appends[step[0]].key):
            if after is None:
                continue
            entry = appends[index]
            change: Json = {
                "n": index,
                "ns": entry.key[0],
                "id": entry.key[1],
                "guest": after.guest_until,
            }
            changes.append(change)
            if reply == "committed":
                change |= _change(before, after, entry) | {"start": start}
                commits.append(entry.commit)
                start += len(entry.commit)
        if not changes:
            return []
        ((missed, now),) = self._link.rows(sql.SWAP, (_encode(changes), b"".join(commits)))
        self._set_clock(now)
        return list(missed)

    def _fetch(self, places: list[tuple[Key, int]]) -> list[tuple[Head | None, bytes | None]]:
        """Each head, and its commit of that revision."""
        columns = (
            [key[0] for key, _ in places],
            [key[1] for key, _ in places],
            [n for _, n in places],
        )
        found = {row[0]: (head_of(row[1:]), row[1]) for row in self._link.rows(sql.HEADS, columns)}
        return [found.get(n, (None, None)) for n in range(1, len(places) + 1)]

    def _remember(self, head: Head) -> None:
        if len(self._heads) > MAX_REMEMBERED:
            self._heads = {}
        self._heads[head.key] = head

    def _set_clock(self, servers: int) -> None:
        self._offset = servers - time.monotonic_ns() // 1_000_000

    def _now(self) -> int:
        """The server's time as of its last answer, and what has passed here since."""
        return self._clock() if self._clock else self._offset + time.monotonic_ns() // 1_000_000


def _change(before: Head | None, after: Head, entry: Append) -> dict[str, Json]:
    change: dict[str, Json] = {
        "tip": after.tip.hex(),
        "revision": after.revision,
        "fence": after.fence,
        "until": after.lease_until,
        "at": after.updated_at,
        "size": len(entry.commit),
    }
    if before:
        change |= {
            "was": before.tip.hex(),
            "lease": before.lease_until,
            "guest": before.guest_until,
        }
    if before is None or after.listing != before.listing:
        change["listing"] = after.listing._asdict()
    if entry.raised or entry.ended:
        change |= {"ended": entry.ended, "raised": _requests(entry.raised)}
    return change


def _requests(rows: Sequence[RequestRow]) -> Json:
    return [(*row[:3], row.body.hex()) for row in rows]
