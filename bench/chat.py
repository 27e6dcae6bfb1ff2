"""Times one runtime on a conversation on SQLite, and prints a line of JSON.

Each message is 200 bytes, and a model with no latency answers with as many, having counted the
history. `early` and `late` are the median times of the 41 messages around the 50th, and at the end.
"""

import argparse
import asyncio
import json
import operator
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, TypedDict

Say = Callable[[str, str], str]
"""Takes a conversation's id and a message, and gives the reply."""


def reply(length: int) -> str:
    return f"{length:<200}"


@contextmanager
def exagent(database: Path) -> Iterator[Say]:
    from exagent import Agent, AsyncRuntime
    from exagent.testing import FunctionModel

    async def model(request) -> str:
        return reply(len(request.messages))

    async def say(id: str, text: str) -> str:
        return (await rt.conversation(agent, id).chat(text)).output

    agent, rt = Agent("a", FunctionModel(model)), AsyncRuntime(database)
    with asyncio.Runner() as runner:
        yield lambda id, text: runner.get_loop().run_until_complete(say(id, text))
        runner.run(rt.close())


@contextmanager
def langgraph(database: Path, *, delta: bool) -> Iterator[Say]:
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph import START, StateGraph

    from bench.drivers.langgraph_loop import extend_all, sqlite_saver

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(extend_all) if delta else operator.add]

    def model(state) -> dict:
        return {"messages": [{"kind": "ai", "content": reply(len(state["messages"]))}]}

    def say(id: str, text: str) -> str:
        config, message = {"configurable": {"thread_id": id}}, {"kind": "user", "content": text}
        return graph.invoke({"messages": [message]}, config, durability="sync")["messages"][-1][
            "content"
        ]

    with sqlite_saver(database) as saver:
        graph = StateGraph(State).add_node(model).add_edge(START, "model").compile(saver)
        yield say


RUNTIMES = {
    "exagent": exagent,
    "langgraph": partial(langgraph, delta=False),
    "langgraph-delta": partial(langgraph, delta=True),
}


def timed(say: Say, id: str, messages: int) -> list[float]:
    times = []
    for number in range(messages):
        started = time.perf_counter()
        answer = say(id, f"{number:>200}")
        times.append((time.perf_counter() - started) * 1e6)
        if answer != reply(2 * number + 1):
            raise AssertionError(f"message {number} got {answer.strip()}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("messages", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, RUNTIMES[args.runtime](Path(folder, "db")) as say:
        timed(say, "warm-up", 50)
        times = timed(say, "timed", args.messages)
    figures = {"early": statistics.median(times[29:70]), "late": statistics.median(times[-41:])}
    print(json.dumps({"us_per_message": statistics.mean(times), **figures}))


if __name__ == "__main__":
    main()
