"""The tables of the SQLite store, as the steps that lead from each format to the next."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import apsw

from exagent._native import FORMAT
from exagent.journal.migration import derived, refuse_if_held
from exagent.journal.sqlite import rows, usage
from exagent.journal.store import PRUNED, Head, head_of

APPLICATION_ID = int.from_bytes(b"exag")

FORMAT_1 = f"""
CREATE TABLE heads (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL,
    id TEXT NOT NULL,
    lifetime TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    pending INTEGER NOT NULL,
    alarm INTEGER,
    owner TEXT,
    link TEXT,
    created_at INTEGER NOT NULL,
    tip BLOB NOT NULL,
    revision INTEGER NOT NULL,
    fence INTEGER NOT NULL,
    lease_until INTEGER NOT NULL,
    guest_until INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    taken_until INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX heads_by_id ON heads (namespace, id);
CREATE INDEX heads_by_lifetime ON heads (lifetime);
CREATE INDEX heads_by_age ON heads (namespace);
CREATE INDEX heads_by_status ON heads (namespace, status);
CREATE INDEX heads_by_alarm ON heads (namespace, alarm) WHERE alarm IS NOT NULL;

-- A first commit repeats its run's key, so that a lost head is not taken for a run never started.
CREATE TABLE commits (
    head INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    origin TEXT,
    bytes BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX commits_by_revision ON commits (head, revision);
CREATE INDEX commits_by_origin ON commits (origin) WHERE origin IS NOT NULL;

CREATE TABLE requests (
    namespace TEXT NOT NULL,
    run TEXT NOT NULL,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    tool TEXT,
    body BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX requests_by_id ON requests (namespace, id);
CREATE INDEX requests_by_run ON requests (namespace, run, id);

PRAGMA application_id = {APPLICATION_ID};
"""

FORMAT_2 = """
CREATE TABLE entries (key TEXT PRIMARY KEY, head INTEGER NOT NULL, value BLOB NOT NULL) STRICT;
CREATE INDEX entries_by_head ON entries (head);
CREATE INDEX heads_in_line ON heads (namespace, lease_until) WHERE status = 'ready';
CREATE INDEX runs_by_agent ON heads (namespace, name, status, lifetime) WHERE kind = 'run';
-- These two serve a worker for all namespaces.
CREATE INDEX heads_alarmed ON heads (alarm) WHERE alarm IS NOT NULL;
CREATE INDEX heads_at_work ON heads (status) WHERE status = 'running' OR status = 'busy';

CREATE TABLE processes (
    name TEXT PRIMARY KEY,
    host TEXT NOT NULL,
    pid INTEGER NOT NULL,
    lease_ms INTEGER NOT NULL,
    serves TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    seen_at INTEGER NOT NULL,
    dead_at INTEGER,
    declared_by TEXT
) STRICT;

-- A process of format 1 looks at the format only when it opens the file, so these triggers stop it
-- from committing, from taking work, and from leaving entries behind when it prunes. RAISE would
-- make it report damage and advise restoring a backup, so an invalid LIMIT is used instead. Later
-- processes check the format in every transaction, and turn triggers off.
CREATE TRIGGER refuse_old_commits BEFORE INSERT ON commits WHEN substr(NEW.bytes, 4, 1) = x'01'
BEGIN SELECT 1 LIMIT 'upgrade exagent'; END;
CREATE TRIGGER refuse_old_workers BEFORE UPDATE ON heads WHEN NEW.taken_until > OLD.taken_until
BEGIN SELECT 1 LIMIT 'upgrade exagent'; END;
CREATE TRIGGER drop_entries AFTER DELETE ON commits WHEN OLD.revision = 1
BEGIN DELETE FROM entries WHERE head = OLD.head; END;
"""

STEPS = (FORMAT_1, FORMAT_2 + usage.TABLES)


def upgrade_tables(db: apsw.Connection | apsw.Cursor, format: int) -> None:
    """Take the tables from this format to the present one. An empty database has format 0."""
    db.execute("".join(STEPS[format:]) + f"PRAGMA user_version = {FORMAT}")


def migrate(
    db: apsw.Cursor, format: int, path: Path, now: int, is_dead: Callable[[str], bool]
) -> None:
    """Migrate a database that has records, inside a write transaction that the caller holds."""
    refuse_if_held(path, [head for _, head in _heads(db, "=", "running")], now, is_dead)
    upgrade_tables(db, format)
    for number, head in _heads(db, "!=", PRUNED):
        entries, tally = derived(head, rows.commits(db, number))
        rows.put_entries(db, number, entries)
        usage.put(db, [tally] if tally else [])


def _heads(db: apsw.Cursor, test: str, status: str) -> Iterator[tuple[int, Head]]:
    query = f"SELECT * FROM heads WHERE status {test} ?"
    found: Iterable[Any] = db.connection.execute(query, [status])
    return ((row[0], head_of(row)) for row in found)
