"""Runs' summaries and the totals of usage, inside a transaction that the caller holds."""

import json
from collections.abc import Sequence
from typing import Any

import apsw

from exagent.journal.store import COUNTS, Tally, UsageKey, UsageQuery

TABLES = f"""
CREATE TABLE summaries (
    namespace TEXT,
    lifetime TEXT,
    summary BLOB NOT NULL,
    PRIMARY KEY (namespace, lifetime)
) STRICT, WITHOUT ROWID;
CREATE TABLE usage (
    label TEXT, day INTEGER, namespace TEXT, agent TEXT, model TEXT, value TEXT,
    {", ".join(f"{count} INTEGER NOT NULL" for count in COUNTS)},
    PRIMARY KEY ({", ".join(UsageKey._fields)})
) STRICT, WITHOUT ROWID;
"""
ADD = f"""
INSERT INTO usage VALUES ({", ".join("?" * len(UsageKey._fields + COUNTS))})
ON CONFLICT DO UPDATE SET {", ".join(f"{count} = {count} + excluded.{count}" for count in COUNTS)}
"""
DROP_IF_EMPTY = f"""
DELETE FROM usage WHERE ({", ".join(UsageKey._fields)}) = (?, ?, ?, ?, ?, ?)
AND NOT ({" OR ".join(COUNTS[:-2])} OR microdollars * 1000000 + picodollars)
"""


def put(db: apsw.Cursor, tallies: Sequence[Tally]) -> None:
    db.executemany("REPLACE INTO summaries VALUES (?, ?, ?)", [each[:3] for each in tallies])
    db.executemany(ADD, [key + counts for each in tallies for key, counts in each.changes])


def summary(db: apsw.Cursor, namespace: str, lifetime: str) -> bytes | None:
    query = "SELECT summary FROM summaries WHERE namespace = ? AND lifetime = ?"
    found: bytes | None = db.execute(query, (namespace, lifetime)).get
    return found


def summaries_after(db: apsw.Cursor, last: tuple[str, str], limit: int) -> list[Any]:
    query = "SELECT * FROM summaries WHERE (namespace, lifetime) > (?, ?) ORDER BY 1, 2 LIMIT ?"
    return db.execute(query, (*last, limit)).fetchall()


def replace(db: apsw.Cursor, expected: bytes | None, tally: Tally) -> bool:
    if summary(db, tally.namespace, tally.lifetime) != expected:
        return False
    put(db, [tally])
    db.executemany(DROP_IF_EMPTY, [key for key, counts in tally.changes if min(counts) < 0])
    return True


def sums(db: apsw.Cursor, query: UsageQuery) -> list[Any]:
    by = [UsageKey._fields[UsageKey._fields.index(field)] for field in query.by]
    # In the order of the key, the groups need no sorting if they are by all of it.
    groups = ", ".join(field for field in UsageKey._fields if field in by) or "label"
    return db.execute(
        f"SELECT {', '.join([*by, *(f'sum({count})' for count in COUNTS)])} FROM usage "
        "WHERE label = :label AND day BETWEEN :first_day AND :last_day "
        "AND value = coalesce(:value, value) "
        "AND (:only = 'null' OR namespace IN (SELECT value FROM json_each(:only))) "
        f"GROUP BY {groups}",
        query._asdict() | {"only": json.dumps(query.namespaces)},
    ).fetchall()
