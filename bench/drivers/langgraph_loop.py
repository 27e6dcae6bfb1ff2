"""LangGraph with the cheapest state that keeps a history: plain dicts in one channel."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from bench.workload import Batch, Workload, on_threads, require_durable


def extend_all(state: list, writes: list[list]) -> list:
    return state + [message for write in writes for message in write]


@contextmanager
def sqlite_saver(database: Path) -> Iterator[SqliteSaver]:
    with SqliteSaver.from_conn_string(str(database)) as saver:
        saver.setup()
        require_durable(saver.conn)
        yield saver


@contextmanager
def delta(work: Workload, **options: int) -> Iterator[Batch]:
    channel = DeltaChannel(extend_all, **options)
    with sqlite_saver(work.database) as saver, _graph(work, channel, saver) as batch:
        yield batch


def without_snapshots(work: Workload):
    return delta(work, snapshot_frequency=10**9)


def in_memory(work: Workload):
    return _graph(work, operator.add, None)


def _graph(work: Workload, channel, saver: SqliteSaver | None):
    # Messages say "kind" because DeltaChannel turns dicts with a "role" into message objects.
    def model(state) -> dict:
        history = state["messages"]
        turn = len(history) // 2
        answer = work.model(turn, history[-1]["content"])
        args = {"run": history[0]["content"], "turn": turn}
        calls = [] if answer else [{"id": f"c{turn}", "name": "fetch", "args": args}]
        return {"messages": [{"kind": "ai", "content": answer or "", "tool_calls": calls}]}

    def tool(state) -> dict:
        (call,) = state["messages"][-1]["tool_calls"]
        result = work.tool(**call["args"])
        return {"messages": [{"kind": "tool", "content": result, "tool_call_id": call["id"]}]}

    def route(state) -> str:
        return "tool" if state["messages"][-1]["tool_calls"] else END

    class State(TypedDict):
        messages: Annotated[list, channel]

    builder = StateGraph(State).add_node("model", model).add_node("tool", tool)
    builder.add_edge(START, "model").add_edge("tool", "model")
    graph = builder.add_conditional_edges("model", route, ["tool", END]).compile(saver)

    def one(run: str) -> str:
        config = {"configurable": {"thread_id": run}, "recursion_limit": 10**6}
        start = None if work.resumes else {"messages": [{"kind": "user", "content": run}]}
        state = graph.invoke(start, config, durability="sync" if saver else None)
        return state["messages"][-1]["content"]

    return on_threads(work, one)
