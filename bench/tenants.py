"""Times the queries of a service with many tenants, and prints a line of JSON.

Usage: python -m bench.tenants [POSTGRESQL_URL]

One store has a namespace with 1,000 real runs of ten users. Another also has 999 copies of that
namespace's rows, other than its commits, which none of these queries reads. In both, every
namespace has the same usage on each of 30 days. The two are timed in turns.
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import apsw
import psycopg

from bench.archive import time_in_turns
from exagent import Agent, Price, Runtime
from exagent.journal.postgres.sql import HEAD
from exagent.journal.store import COUNTS, WorkQuery
from exagent.runtime.storage.open import open_store
from exagent.testing import ScriptedModel

RUNS, DAYS = 1000, 30
USAGE = f"label, day, namespace, agent, model, value, {', '.join(COUNTS)}"
RENAMED = "'tenant ' || n"


def copy(table: str, columns: str, copied: str, count: int) -> str:
    return f"""
    WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count})
    INSERT INTO {table} ({columns}) SELECT {copied} FROM copies CROSS JOIN {table}
    """


def fill(location: str, tenants: int, schema: str | None) -> None:
    agent = Agent("a", ScriptedModel(["ok"], price=Price(1, 5)))
    with Runtime(location, namespace="first") as rt:
        for number in range(RUNS):
            rt.run(agent, "Go", labels={"user": number % 10})
    at = f"{schema}.exagent_" if schema else ""
    statements = [copy(f"{at}usage", USAGE, USAGE.replace("day", "day - n"), DAYS - 1)]
    for table, columns in {"heads": HEAD, "summaries": "namespace, lifetime, summary"}.items():
        copied = columns.replace("namespace", RENAMED)
        statements.append(copy(at + table, columns, copied, tenants - 1))
    entry = f"replace(key, 'first', {RENAMED}), head + n * {RUNS}, value"
    statements.append(copy(f"{at}entries", "key, head, value", entry, tenants - 1))
    statements.append(copy(f"{at}usage", USAGE, USAGE.replace("namespace", RENAMED), tenants - 1))
    db = psycopg.connect(sys.argv[1], autocommit=True) if schema else apsw.Connection(location)
    with closing(db):
        for statement in statements if tenants > 1 else statements[:1]:
            db.execute(statement)
        if schema:  # As autovacuum would have, over the time that so many runs take.
            db.execute("VACUUM ANALYZE")
            db.execute("CHECKPOINT")


def queries(location: str, tenants: int) -> dict[str, Callable[[], object]]:
    rt, month = Runtime(store := open_store(location)), timedelta(days=DAYS)
    last = rt.scoped(f"tenant {tenants - 1}" if tenants > 1 else "first")
    assert (len(rt.namespaces()), len(last.runs(labels={"user": 7}))) == (tenants, RUNS // 10)
    assert rt.usage(since=month)[0].runs == tenants * RUNS * DAYS
    return {
        "an idle poll of them all": lambda: store.due_namespaces(WorkQuery("", ("a",), 10, 5000)),
        "a page of one user's runs": lambda: last.runs(labels={"user": 7}),
        "a month's usage by namespace": lambda: rt.usage(by=["namespace"], since=month),
        "by namespace, agent and day": lambda: rt.usage(
            by=["namespace", "agent", "day"], since=month
        ),
        "by user": lambda: rt.usage(by=["label:user"], since=month),
    }


def main(folder: str) -> None:
    stores = []
    for tenants in (1, 1000):
        schema = f"tenants_{tenants}" if sys.argv[1:] else None
        location = f"{sys.argv[1]}?schema={schema}" if schema else str(Path(folder, str(tenants)))
        fill(location, tenants, schema)
        stores.append(queries(location, tenants))
    time_in_turns(stores)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
