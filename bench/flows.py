"""Times one runtime on a pipeline or a fan-out of trivial durable steps, and prints a line of JSON.

Each step adds one to a number. A fan-out may run all of its items at once.
"""

import argparse
import asyncio
import json
import operator
import resource
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Annotated, TypedDict

Once = Iterator[Callable[[str], object]]
"""Runs the flow under this id, and gives its result."""


@contextmanager
def exagent(database: Path, shape: str, size: int, width: int) -> Once:
    from exagent import AsyncRuntime, Map, Pipeline, tool

    async def add(n: int) -> int:
        return n + 1

    if shape == "pipeline":
        flow, input = Pipeline("p", [tool(add, name=f"add{n}") for n in range(size)]), 0
    else:
        flow, input = Map("m", add, concurrency=width), list(range(size))
    runtime = AsyncRuntime(database)

    async def once(id: str) -> object:
        return (await runtime.run(flow, input, id=id)).output

    with asyncio.Runner() as runner:
        yield lambda id: runner.run(once(id))
        runner.run(runtime.close())


@contextmanager
def langgraph(database: Path, shape: str, size: int, width: int) -> Once:
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Send

    from bench.drivers.langgraph_loop import sqlite_saver

    class State(TypedDict):
        n: int
        results: Annotated[list, operator.add]

    builder = StateGraph(State)
    if shape == "pipeline":
        names = [f"add{n}" for n in range(size)]
        for name in names:
            builder.add_node(name, lambda state: {"n": state["n"] + 1})
        for edge in pairwise([START, *names, END]):
            builder.add_edge(*edge)
    else:
        builder.add_node("add", lambda state: {"results": [state["n"] + 1]})
        builder.add_conditional_edges(START, lambda _: [Send("add", {"n": n}) for n in range(size)])

    def once(id: str) -> object:
        config = {"configurable": {"thread_id": id}, "recursion_limit": 10**6}
        state = graph.invoke({"n": 0}, config, durability="sync")
        return state["n" if shape == "pipeline" else "results"]

    with sqlite_saver(database) as saver:
        graph = builder.compile(saver)
        yield once


@contextmanager
def dbos(database: Path, shape: str, size: int, width: int) -> Once:
    from dbos import DBOS, SetWorkflowID

    from bench.drivers.dbos_loop import launched

    @DBOS.step()
    def add(n: int) -> int:
        return n + 1

    @DBOS.workflow()
    def child(n: int) -> int:
        return n + 1  # A workflow's result is durable without a step.

    @DBOS.workflow()
    def flow() -> object:
        if shape == "fan-out":
            handles = [DBOS.start_workflow(child, n) for n in range(size)]
            return [handle.get_result() for handle in handles]
        n = 0
        for _ in range(size):
            n = add(n)
        return n

    def once(id: str) -> object:
        with SetWorkflowID(id):
            return flow()

    with launched(database):
        yield once


RUNTIMES = {"exagent": exagent, "langgraph": langgraph, "dbos": dbos}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("shape", choices=["pipeline", "fan-out"])
    parser.add_argument("size", type=int)
    parser.add_argument("--width", type=int, help="exagent's concurrency; the size by default")
    parser.add_argument("--repeats", type=int, default=3, help="after one that is not counted")
    args = parser.parse_args()

    expected = args.size if args.shape == "pipeline" else list(range(1, args.size + 1))
    samples, width = [], args.width or args.size
    with (
        tempfile.TemporaryDirectory() as folder,
        RUNTIMES[args.runtime](Path(folder, "store.db"), args.shape, args.size, width) as once,
    ):
        for _ in range(args.repeats + 1):
            started = time.perf_counter()
            result = once(uuid.uuid4().hex)
            samples.append((time.perf_counter() - started) * 1e6 / args.size)
            if result != expected:
                raise AssertionError(f"{args.runtime} gave {result}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"us_per_step": round(statistics.median(samples[1:]), 1), "peak_mb": peak}))


if __name__ == "__main__":
    main()
