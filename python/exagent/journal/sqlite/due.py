"""Finds the records that are due, inside a transaction that the caller holds."""

import json
from collections.abc import Callable
from typing import Any

import apsw

from exagent.journal import cas
from exagent.journal.store import Head, WorkQuery, head_of

PROCESS = "substr(owner, 1, instr(owner, '/') - 1)"
OWNERS = f"SELECT DISTINCT {PROCESS} FROM heads WHERE status = 'running'"
WANTED = (
    """(taken_until <= :now OR :ignores_holds) AND name IN (SELECT value FROM json_each(:names))"""
)
# The cases of `cas.is_due`, each of which reads one range of an index.
READY, ALARMED = "status = 'ready'", "alarm <= :now"
ABANDONED = f"""status = 'running'
AND (lease_until <= :now OR {PROCESS} IN (SELECT value FROM json_each(:dead)))"""
UNATTENDED = f"""status = 'busy' AND coalesce((
    SELECT status IN ('succeeded', 'failed', 'cancelled') FROM heads
    WHERE namespace = h.namespace AND id = h.link
), updated_at + {cas.TURN_GRACE_MS} <= :now)"""
RECORDS = [
    f"SELECT * FROM heads AS h WHERE namespace = :namespace AND {WANTED} AND {test} "
    f"AND id NOT IN (SELECT value FROM json_each(:skip)) ORDER BY {order} LIMIT :limit"
    for test, order in (
        (READY, "lease_until, number"),
        (ALARMED, "alarm"),
        (ABANDONED, "updated_at"),
        (UNATTENDED, "updated_at"),
    )
]


def each_namespace(index: str, test: str = "true") -> str:
    """Defines `found` as the namespaces in an index, with one seek for each, and then NULL."""
    first = f"SELECT min(namespace) FROM heads INDEXED BY {index} WHERE {test}"
    return (
        f"WITH RECURSIVE found (one) AS (SELECT ({first}) UNION ALL "
        f"SELECT ({first} AND namespace > one) FROM found WHERE one IS NOT NULL) "
    )


def _those_with(index: str, indexed: str, test: str) -> str:
    return each_namespace(index, indexed) + (
        f"SELECT one FROM found WHERE EXISTS (SELECT 1 FROM heads INDEXED BY {index} "
        f"WHERE namespace = one AND {test} AND {WANTED})"
    )


ANY_ALARM = f"SELECT 1 FROM heads INDEXED BY heads_alarmed WHERE {ALARMED} AND {WANTED} LIMIT 1"
WITH_ALARMS = _those_with("heads_by_alarm", "alarm IS NOT NULL", ALARMED)
WITH_OTHERS = [
    _those_with("heads_in_line", READY, READY),
    *(
        f"SELECT DISTINCT namespace FROM heads AS h INDEXED BY heads_at_work "
        f"WHERE {test} AND {WANTED}"
        for test in (ABANDONED, UNATTENDED)
    ),
]


def values_of(
    db: apsw.Cursor, query: WorkQuery, now: int, is_dead: Callable[[str], bool], *, everywhere: bool
) -> dict[str, Any]:
    own = (OWNERS, ()) if everywhere else (f"{OWNERS} AND namespace = ?", (query.namespace,))
    dead = [name for (name,) in db.execute(*own).fetchall() if type(name) is str and is_dead(name)]
    lists = {"names": query.names, "skip": query.skip, "dead": dead}
    return query._asdict() | {key: json.dumps(each) for key, each in lists.items()} | {"now": now}


def records(db: apsw.Cursor, values: dict[str, Any]) -> list[tuple[int, Head]]:
    rows: dict[int, Head] = {}
    for statement in RECORDS:
        found: list[Any] = db.execute(statement, values).fetchall()
        rows |= {row[0]: head_of(row) for row in found}
    ordered = sorted(rows.items(), key=lambda row: (cas.due_since(row[1]), row[0]))
    return ordered[: values["limit"]]


def namespaces(db: apsw.Cursor, values: dict[str, Any]) -> list[str]:
    """While no alarm is due, this does not visit the namespaces that only have later ones."""
    statements = WITH_OTHERS + [WITH_ALARMS] * bool(db.execute(ANY_ALARM, values).get)
    return sorted({name for each in statements for (name,) in db.execute(each, values)})
