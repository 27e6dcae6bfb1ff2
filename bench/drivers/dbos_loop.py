"""DBOS: a workflow whose model calls and tool calls are steps."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dbos import DBOS, SetWorkflowID

from bench.workload import Batch, Workload, on_threads, require_durable


@contextmanager
def durable(work: Workload) -> Iterator[Batch]:
    @DBOS.step()
    def model(history: list[dict]) -> dict:
        turn = len(history) // 2
        answer = work.model(turn, history[-1]["content"])
        args = {"run": history[0]["content"], "turn": turn}
        calls = [] if answer else [{"id": f"c{turn}", "name": "fetch", "args": args}]
        return {"kind": "ai", "content": answer or "", "tool_calls": calls}

    @DBOS.step()
    def tool(call: dict) -> dict:
        return {"kind": "tool", "content": work.tool(**call["args"]), "tool_call_id": call["id"]}

    @DBOS.workflow()
    def loop(run: str) -> str:
        history = [{"kind": "user", "content": run}]
        while (reply := model(history))["tool_calls"]:
            history += [reply, tool(reply["tool_calls"][0])]
        return reply["content"]

    def one(run: str) -> str:
        with SetWorkflowID(run):
            return loop(run)

    with launched(work.database, work.postgres), on_threads(work, one) as batch:
        yield batch


@contextmanager
def launched(database: Path, postgres: str | None = None) -> Iterator[None]:
    # DBOS leaves the journal mode alone, and is faster in WAL, which sticks to the file.
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    instance = DBOS(
        config={
            "name": "peers",
            "system_database_url": postgres or f"sqlite:///{database}",
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    try:
        with closing(instance._sys_db.engine.raw_connection()) as raw:
            if postgres is None:
                require_durable(raw.driver_connection)
        yield
    finally:
        DBOS.destroy()
