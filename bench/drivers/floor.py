"""No runtime at all: two synced rows a turn, with those of concurrent runs in one transaction."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from bench.workload import Batch, Workload, require_durable


@contextmanager
def raw_journal(database: Path) -> Iterator[Callable[[Sequence[str], int, list], None]]:
    def commit(runs: Sequence[str], revision: int, bodies: list) -> None:
        with db:
            rows = [(run, revision, body) for run, body in zip(runs, bodies, strict=True)]
            db.executemany("INSERT INTO journal VALUES (?, ?, ?)", rows)

    with closing(sqlite3.connect(database)) as db:
        db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            "CREATE TABLE journal (run TEXT, revision INTEGER, body, PRIMARY KEY (run, revision))"
        )
        require_durable(db)
        yield commit


@contextmanager
def two_commits(work: Workload) -> Iterator[Batch]:
    def lockstep(runs: Sequence[str]) -> list[str]:
        for turn in range(work.turns):
            commit(runs, 2 * turn, ["e" * 200] * len(runs))
            results = [work.tool(run, turn) for run in runs]
            commit(runs, 2 * turn + 1, results)
        return [work.model(work.turns, result) for result in results]

    with raw_journal(work.database) as commit:
        yield lockstep
