"""A cancel, a deadline and spent seconds interrupt reads and model requests, and never a write."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from exagent import Agent, Budget, Context, Parallel, ToolCall, tool
from exagent.testing import FunctionModel
from tests.support import scripted, statuses, until

STOPS = {
    "cancelled": {},
    "deadline": {"deadline": timedelta(seconds=1)},
    "time_budget": {"budget": Budget(seconds=1)},
}


@pytest.fixture
def gate():
    """What waits for this would wait for ever, as far as the run can tell."""
    gate = threading.Event()
    gate.reached = threading.Event()
    yield gate
    gate.set()


def stop(rt, root, reason, gate, then=lambda: None):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(rt.run, root, "Go", id="r", **STOPS[reason])
        gate.reached.wait()
        if reason == "cancelled":
            rt.cancel("r", by="ops")
        try:
            then()
            return run.result(60)
        finally:
            gate.set()


@pytest.mark.parametrize("reason", STOPS)
@pytest.mark.parametrize("what", ["model", "thread", "coroutine", "child"])
def test_a_read_is_interrupted(rt, gate, reason, what):
    async def wait(request=None):
        gate.reached.set()
        await asyncio.Event().wait()

    async def parent(ctx: Context):
        await ctx.run(Agent("child", FunctionModel(wait)), "Go")

    bodies = {"thread": lambda: gate.reached.set() or gate.wait(), "child": parent}
    read = tool(bodies.get(what, wait), name="read", effect="read")
    agent = (
        Agent("a", FunctionModel(wait)) if what == "model" else scripted([ToolCall("read")], read)
    )
    run = stop(rt, agent, reason, gate)
    assert (run.reason, run.pending, run.usage.steps) == (reason, (), 1 + (what == "child"))


@pytest.mark.parametrize("reason", STOPS)
@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_a_write_beside_it_is_waited_for(rt, gate, reason, effect):
    is_reading = threading.Event()

    async def write():
        await asyncio.to_thread(is_reading.wait)
        gate.reached.set()
        while not gate.is_set():
            await asyncio.sleep(0.01)

    def end_the_write():
        until(lambda: any(e.data.get("result", {}).get("type") == "lost" for e in rt.events("r")))
        gate.set()

    writer = scripted([ToolCall("write"), "ok"], tool(write, effect=effect))
    fan = Parallel(
        "fan", [tool(lambda: is_reading.set() or gate.wait(), name="read", effect="read"), writer]
    )
    run = stop(rt, fan, reason, gate, end_the_write)
    assert (run.reason, statuses(run.nodes[2])) == (reason, ["succeeded"])


def test_a_read_goes_on_under_seconds_that_were_extended_and_runs_again_after_spent_ones(rt, gate):
    calls = []

    @tool(effect="read")
    async def read():
        calls.append(1)
        if len(calls) == 1:
            await asyncio.Event().wait()
        await asyncio.to_thread(rt.extend, "r", Budget(seconds=100), by="ops")
        await asyncio.sleep(1.5)

    assert rt.call(read, id="r", budget=Budget(seconds=0.3)).reason == "time_budget"
    rt.extend("r", Budget(seconds=1.5), by="ops")
    assert (rt.resume("r").status, calls) == ("succeeded", [1, 1])
