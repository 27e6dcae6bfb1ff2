"""Times the other public calls and commands on a small and a large input, on SQLite.

Usage: python -m bench.wide [WORDS OF A CASE]

Each case sets itself up, and gives what is to be timed. It prints a line of JSON.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

from bench import features
from exagent import Agent, ModelError, ModelRequest, Runtime, ToolCall, tool
from exagent.testing import FunctionModel, ScriptedModel

Timed = Callable[[], object]


class Bench(Runtime):
    def __init__(self, folder: str) -> None:
        self.path = Path(folder, "runs.db")
        super().__init__(self.path)


def echo(number: int = 0) -> int:
    return number


def looping(turns: int, result: object = "x" * 1000, more: list | tuple = ()) -> Agent:
    def fetch(number: int) -> object:
        return result

    script = [*(ToolCall("fetch", {"number": n}) for n in range(turns)), "Done."]
    return Agent("a", ScriptedModel(script), tools=[fetch, *more], max_steps=None)


def calling(calls: int, **options: object) -> Agent:
    script = [[ToolCall("echo", {"number": n}) for n in range(calls)], "Done."]
    return Agent("a", ScriptedModel(script), tools=[tool(echo, **options)])


def running(rt: Bench, agent: Agent) -> Timed:
    return lambda: rt.run(agent, "Go").output


def results(make: Callable[[int], object], rt: Bench, kilobytes: int) -> Timed:
    return running(rt, looping(10, make(kilobytes * 1000)))


def rows(size: int) -> list:
    return [{"id": n, "name": f"row {n}", "tags": ["a", 0.5]} for n in range(size // 45)]


def many_tools(rt: Bench, count: int) -> Timed:
    return lambda: running(rt, looping(10, more=[tool(echo, name=f"t{n}") for n in range(count)]))()


def approving(rt: Bench, count: int) -> Timed:
    requests = rt.run(calling(count, approval=True), "Go").pending
    return lambda: [rt.approve(request.id, by="ops").status for request in requests]


def delegating(rt: Bench, depth: int) -> Timed:
    agent = looping(20)
    for level in range(depth - 1):
        script = [ToolCall(agent.name, {"prompt": "Go"}), "Done."]
        agent = Agent(f"a{level}", ScriptedModel(script), tools=[agent.as_tool()])
    return running(rt, agent)


def working(rt: Bench, runs: int) -> Timed:
    def work() -> None:
        with Runtime(rt.path, agents=[agent]) as worker:
            assert worker.work(until_idle=True) == runs

    agent = looping(1)
    for _ in range(runs):
        rt.submit(agent, "Go")
    return work


def retrying(rt: Bench, turns: int) -> Timed:
    def model(request: ModelRequest) -> ToolCall:
        if request.step == turns:
            raise ModelError("No.")
        return ToolCall("echo", {"n": request.step})

    def echo(n: int) -> int:
        return n

    tools = [tool(echo, effect="read")]
    rt.run(Agent("a", FunctionModel(model), tools=tools, max_steps=turns + 2), "Go", id="r")
    return lambda: rt.retry("r", by="ops")


def history(rt: Bench, messages: int) -> Timed:
    def read() -> None:
        with Runtime(rt.path) as other:
            assert len(other.conversation(agent, "c").history()) == 2 * messages

    agent = Agent("a", FunctionModel(lambda _: "Hello."))
    for _ in range(messages):
        rt.conversation(agent, "c").chat("Hello.")
    return read


def taking_turns(rt: Bench, turns: int) -> Timed:
    session = rt.session(participants=["a", "b"], state=0)
    return lambda: [session.take_turn("ab"[n % 2], lambda count: count + 1) for n in range(turns)]


def on_a_long_run(call: Callable[[Bench], object], rt: Bench, turns: int) -> Timed:
    rt.run(looping(turns), "Go", id="r")
    return partial(call, rt)


def on_many_runs(call: Callable[[Bench], object], rt: Bench, runs: int) -> Timed:
    """Half of them wait for an approval."""
    for agent in [looping(1), calling(1, approval=True)] * (runs // 2):
        rt.run(agent, "Go")
    return partial(call, rt)


def command(*lines: str) -> Callable[[Bench], None]:
    def call(rt: Bench) -> None:
        for line in lines:
            words = [sys.executable, "-m", "exagent", "--db", rt.path.name, *line.split()]
            subprocess.run(words, cwd=rt.path.parent, check=True, capture_output=True)

    return call


CASES: dict[str, tuple[int, Callable[[Bench, int], Timed]]] = {
    "10 results of {} KB of text": (100, partial(results, lambda size: "x" * size)),
    "10 results of {} KB of Chinese": (100, partial(results, lambda size: "字" * (size // 3))),
    "10 results of {} KB of rows": (100, partial(results, rows)),
    "Defining {} tools, and 10 turns": (10, many_tools),
    "{} reads in one response": (50, lambda rt, n: running(rt, calling(n, effect="read"))),
    "{} writes in one response": (50, lambda rt, n: running(rt, calling(n))),
    "{} approvals of one run": (50, approving),
    "20 turns at depth {}": (1, delegating),
    "A stream of {} turns": (100, lambda rt, n: lambda: [*rt.stream(looping(n), "Go")]),
    "`call`, {} times": (100, lambda rt, n: lambda: [rt.call(echo) for _ in range(n)]),
    "`work` on {} runs": (100, working),
    "`history` of {} messages, cold": (100, history),
    "{} turns of a session": (100, taking_turns),
    **features.CASES,
    "`get` of {} turns": (100, partial(on_a_long_run, lambda rt: rt.get("r"))),
    "`events` of {} turns": (100, partial(on_a_long_run, lambda rt: rt.events("r"))),
    "`runs` and `pending`, {} runs": (
        100,
        partial(on_many_runs, lambda rt: (rt.runs(limit=None), rt.pending())),
    ),
    "`attention`, {} runs": (100, partial(on_many_runs, lambda rt: rt.attention(limit=None))),
    "`retry` after {} turns": (100, retrying),
    "`prune`, {} runs": (100, partial(on_many_runs, lambda rt: rt.prune(older_than=timedelta(0)))),
    **{
        f"`exagent {line}`, {{}} turns": (100, partial(on_a_long_run, command(line)))
        for line in ("show r", "show r --all", "show r --events", "watch r")
    },
    **{
        f"`exagent {line}`, {{}} runs": (100, partial(on_many_runs, command(line)))
        for line in ("runs --limit 1000", "pending --limit 1000", "verify")
    },
    "`exagent export` and `import`, {} runs": (
        100,
        partial(on_many_runs, command("export all", "import all --db copy.db")),
    ),
}


def timed(case: Callable[[Bench, int], Timed], size: int) -> float:
    with tempfile.TemporaryDirectory() as folder, Bench(folder) as rt:
        call = case(rt, size)
        started = time.perf_counter()
        call()
        return round((time.perf_counter() - started) * 1000, 1)


if __name__ == "__main__":
    figures = {
        name.format(f"{size:,} or {10 * size:,}"): [
            statistics.median(timed(case, each) for _ in range(3)) for each in (size, 10 * size)
        ]
        for name, (size, case) in CASES.items()
        if " ".join(sys.argv[1:]) in name
    }
    print(json.dumps(figures))
