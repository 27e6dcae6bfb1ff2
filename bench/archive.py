"""Times the operator's queries beside many finished runs, and prints a line of JSON.

Usage: python -m bench.archive [POSTGRESQL_URL]

One store gets 1,000 finished runs and another 1,000,000, as copies of a real run's rows under other
ids. Each also has 100 older runs that wait for approval. The two are timed in turns.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import apsw
import psycopg

from exagent import Agent, Runtime, ToolCall, tool
from exagent.journal.postgres.sql import HEAD
from exagent.journal.store import WorkQuery
from exagent.runtime.storage.open import open_store
from exagent.testing import ScriptedModel

COPY_HEADS = """
WITH RECURSIVE copies (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < {runs})
INSERT INTO {heads} ({columns}) SELECT {copied} FROM copies, {heads} WHERE id = 'finished'
"""
COPY_COMMITS = """
INSERT INTO {commits} {commit_columns} SELECT h.number, c.revision, c.bytes, NULL
FROM {heads} AS h, {commits} AS c
WHERE h.id LIKE 'copy %' AND c.head = (SELECT number FROM {heads} WHERE id = 'finished')
"""


def fill(location: str, runs: int, schema: str | None) -> None:
    gate = tool(lambda: None, name="gate", approval=True)
    with Runtime(location) as rt:
        for _ in range(100):
            rt.run(Agent("a", ScriptedModel([ToolCall("gate")]), tools=[gate]), "Go")
        rt.run(Agent("a", ScriptedModel(["ok"])), "Go", id="finished")
    copied = HEAD.replace(" id, lifetime,", " 'copy ' || n, lifetime || n,")
    prefix = f"{schema}.exagent_" if schema else ""
    names = {"heads": f"{prefix}heads", "commits": f"{prefix}commits", "columns": HEAD}
    names["commit_columns"] = f"(head, revision, bytes, {'knows_format_2' if schema else 'origin'})"
    db = psycopg.connect(sys.argv[1], autocommit=True) if schema else apsw.Connection(location)
    for statement in (COPY_HEADS, COPY_COMMITS):
        db.execute(statement.format(runs=runs, copied=copied, **names))
    if schema:  # As autovacuum would have, over the time that so many runs take.
        db.execute("VACUUM ANALYZE")
        db.execute("CHECKPOINT")
    db.close()


def queries(location: str) -> dict[str, Callable[[], object]]:
    rt = Runtime(store := open_store(location))
    assert (len(rt.pending()), len(rt.runs(status="needs_human"))) == (100, 100)
    return {
        "pending": rt.pending,
        "attention": rt.attention,
        "a page of runs": rt.runs,
        "a page of waiting runs": lambda: rt.runs(status="needs_human"),
        "a worker's poll": lambda: store.take(WorkQuery("default", ("a",), 10, 5000)),
    }


def main(folder: str) -> None:
    stores = []
    for runs in (1000, 1_000_000):
        schema = f"runs_{runs}" if sys.argv[1:] else None
        location = f"{sys.argv[1]}?schema={schema}" if schema else str(Path(folder, f"{runs}.db"))
        fill(location, runs, schema)
        stores.append(queries(location))
    time_in_turns(stores)


def time_in_turns(stores: list[dict[str, Callable[[], object]]]) -> None:
    """Each query is timed 200 times, or for three seconds."""
    figures = {}
    for name in stores[0]:
        times = [[], []]
        while len(times[0]) < 200 and sum(times[1]) < 3e6:
            for store, found in zip(stores, times, strict=True):
                started = time.perf_counter()
                store[name]()
                found.append((time.perf_counter() - started) * 1e6)
        figures[name] = [round(statistics.median(each)) for each in times]
    print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
