"""Reads and writes a record's rows, inside a transaction that the caller holds."""

from collections.abc import Sequence
from typing import Any

import apsw

from exagent.journal import cas
from exagent.journal.sqlite import usage
from exagent.journal.store import (
    Append,
    ExportedRecord,
    Head,
    IndexEntry,
    Key,
    Listing,
    ProcessRow,
    Reply,
    head_of,
)

INSERT_HEAD = f"INSERT INTO heads VALUES (NULL{', ?' * 19})"
INSERT_COMMIT = "INSERT INTO commits VALUES (?, ?, ?, ?)"
INSERT_REQUEST = "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?)"
# Two statements, because SQLite rewrites the index entries of every column that is named.
MOVE_HEAD = f"UPDATE heads SET {' = ?, '.join(Head._fields[3:])} = ? WHERE number = ?"
LIST_HEAD = f"UPDATE heads SET {' = ?, '.join(Listing._fields[3:])} = ? WHERE number = ?"
MAX_REMEMBERED = 12_000
NO_HEAD = head_of([0, "", "", "", "run", "", "", None, 0, None, None, None, 0, b"", 0, 0, 0, 0, 0])


def fetch(db: apsw.Cursor, key: Key) -> tuple[int, Head | None]:
    """The number of a record's row and its head, or 0 and None."""
    row = db.execute("SELECT * FROM heads WHERE namespace = ? AND id = ?", key).get
    if row:
        return row[0], head_of(row)
    if db.execute("SELECT count(*) FROM commits WHERE origin = ?", [_key_text(key)]).get:
        # There are commits but no head. This one passes no check, so the run counts as damaged.
        return 0, NO_HEAD._replace(key=key)
    return 0, None


def commits(db: apsw.Cursor, number: int, after: int = 0) -> list[bytes]:
    query = "SELECT bytes FROM commits WHERE head = ? AND revision > ? ORDER BY revision"
    found: list[Any] = db.execute(query, (number, after)).fetchall()
    return [commit for (commit,) in found]


def put_entries(db: apsw.Cursor, number: int, entries: Sequence[IndexEntry]) -> None:
    for key, value in entries:
        if value is None:
            db.execute("DELETE FROM entries WHERE key = ?", (key,))
        else:
            db.execute("REPLACE INTO entries VALUES (?, ?, ?)", (key, number, value))


def update(db: apsw.Cursor, number: int, before: Head, head: Head) -> None:
    db.execute(MOVE_HEAD, (*head[3:], number))
    if head.listing is not before.listing:
        db.execute(LIST_HEAD, (*head.listing[3:], number))


def insert(db: apsw.Cursor, record: ExportedRecord) -> None:
    head = record.head
    db.execute(INSERT_HEAD, (*head.key, *head.listing, *head[2:]))
    number, origin = db.connection.last_insert_rowid(), _key_text(head.key)
    chain = enumerate(record.commits, 1)
    db.executemany(INSERT_COMMIT, [(number, n, origin if n == 1 else None, c) for n, c in chain])
    db.executemany(INSERT_REQUEST, [(*head.key, *request) for request in record.requests])
    put_entries(db, number, record.entries)


def fetch_process(db: apsw.Cursor, name: str) -> ProcessRow | None:
    row = db.execute("SELECT * FROM processes WHERE name = ?", (name,)).get
    return ProcessRow(*row) if row else None


def put_process(db: apsw.Cursor, row: ProcessRow) -> None:
    db.execute(f"REPLACE INTO processes VALUES ({', '.join('?' * len(row))})", row)


def _key_text(key: Key) -> str:
    return "\n".join(key)


class Appender:
    """Appends for one connection. It remembers heads from one transaction to the next.

    SQLite tells it when another connection has written. After any other write on its own, and
    after a transaction that may have failed, it must be told to `forget`.
    """

    def __init__(self) -> None:
        self._heads: dict[Key, tuple[int, Head | None]] = {}
        self._data_version = 0
        self._moves: list[tuple[Any, ...]] = []
        self._commits: list[tuple[Any, ...]] = []

    def forget(self) -> None:
        self._heads, self._moves, self._commits = {}, [], []

    def append(self, db: apsw.Cursor, appends: Sequence[Append], now: int) -> list[Reply]:
        version = db.execute("PRAGMA data_version").get
        if version != self._data_version or len(self._heads) > MAX_REMEMBERED:
            self._data_version, self._heads = version, {}
        replies = [self._append(db, append, now) for append in appends]
        self._flush(db)
        stored = zip(appends, replies, strict=True)
        if tallies := [each.tally for each, reply in stored if each.tally and reply == "committed"]:
            usage.put(db, tallies)
        return replies

    def _append(self, db: apsw.Cursor, append: Append, now: int) -> Reply:
        key, revision, stored = append.key, append.revision, None
        number, before = self._heads.get(key) or fetch(db, key)
        if before and revision <= before.revision:
            self._flush(db)
            query = "SELECT bytes FROM commits WHERE head = ? AND revision = ?"
            stored = db.execute(query, (number, revision)).get
        reply, head = cas.append(before, append, stored, now)
        if head is None:
            return reply
        if before is None:
            db.execute(INSERT_HEAD, (*key, *head.listing, *head[2:]))
            number = db.connection.last_insert_rowid()
        else:
            self._moves.append((*head[3:], number))
            if head.listing is not before.listing:
                db.execute(LIST_HEAD, (*head.listing[3:], number))
        self._heads[key] = number, head
        if reply == "committed":
            self._commits.append(
                (number, revision, None if before else _key_text(key), append.commit)
            )
            for id in append.ended:
                db.execute("DELETE FROM requests WHERE namespace = ? AND id = ?", (key[0], id))
            for request in append.raised:
                db.execute(INSERT_REQUEST, (*key, *request))
            if append.entries:
                put_entries(db, number, append.entries)
        return reply

    def _flush(self, db: apsw.Cursor) -> None:
        db.executemany(MOVE_HEAD, self._moves)
        db.executemany(INSERT_COMMIT, self._commits)
        self._moves, self._commits = [], []
