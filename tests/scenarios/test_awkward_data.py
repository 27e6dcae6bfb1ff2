"""What models and tools really send, across a restart."""

import os

import pytest

from exagent import ToolResult
from exagent.core.audit.pairs import check_pairs
from tests.support import results, statuses


def test_broken_calls_are_answered_and_the_history_stays_sendable(app):
    app.deploy("""
        @tool(effect="read")
        def ping(n: int = 0):
            return n
        def model(request):
            if request.step == 1:
                die_once()
            return [
                [ToolCall("ping", ""), ToolCall("ping", None), ToolCall("ping", "null", "x")],
                [ToolCall("ping", '{"n": 1}', "x"), ToolCall("ping", '{"n": ', "x")],
                [ToolCall("ping", [1]), ToolCall("no", {}, "x00000001"), ToolCall("", "[" * 9999)],
                "done",
            ][request.step]
        agent = Agent("a", FunctionModel(model), tools=[ping])
    """)
    assert [app.run(), app.resume()] == ["killed", "succeeded"]
    run = app.get()
    assert statuses(run) == ["succeeded"] * 4 + ["validation_error"] * 4
    assert "The tools are: ping" in results(run)[6][1]
    check_pairs(run.messages)
    assert len({m.call_id for m in run.messages if isinstance(m, ToolResult)}) == 8


def test_awkward_values_read_the_same_live_and_after_a_restart(app):
    app.deploy(r"""
        from datetime import datetime
        from decimal import Decimal
        ODD = {
            "nul\0": "a\0b", "lone": "\ud800", "nan": float("nan"), "big": 2**70, "raw": b"\xff\0",
            "exact": Decimal("0.10"), "when": datetime(2020, 1, 2), 1: (1, {2}), "zero": -0.0,
        }
        def echo(ctx: Context, value: dict):
            return [value, ODD, ctx.context]
        def fail():
            raise ToolFailed("bad \0 \ud800")
        def model(request):
            if request.step == 0:
                return [ToolCall("echo", {"value": ODD}), ToolCall("fail")]
            log(ascii(list(request.messages)))
            die_once()
            return "done"
        agent = Agent("a", FunctionModel(model), tools=[echo, fail], on_tool_error="report")
    """)
    start = r"rt.run(agent, 'go \0 \udfff', id='r', context=ODD)"
    assert [app.run(start), app.run(start)] == ["killed", "succeeded"]
    live, reloaded = app.ledger
    assert live == reloaded == ascii(list(app.get().messages[:-1]))
    stored = {
        "nul\0": "a\0b",
        "lone": "\ufffd",
        "nan": "NaN",
        "big": 2**70,
        "raw": "/wA=",
        "exact": "0.10",
        "when": "2020-01-02T00:00:00",
        "1": [1, [2]],
        "zero": -0.0,
    }
    assert results(app.get()) == [("succeeded", [stored] * 3), ("failed", "bad \0 \ufffd")]


def test_twenty_megabytes_that_do_not_fit_become_a_marker_once_and_the_run_goes_on(app):
    app.deploy("""
        def dump():
            log("ran")
            return "a" + "x" * 20_000_000 + "z"
        def model(request):
            return (die_once(), "done")[1] if request.step else ToolCall("dump")
        from exagent import Budget
        agent = Agent("a", FunctionModel(model), tools=[dump], budget=Budget(bytes=10_000_000))
    """)
    assert [app.run(), app.resume()] == ["killed", "succeeded"]
    ((status, marker),) = results(app.get())
    assert (status, app.ledger) == ("succeeded", ["ran"])
    assert (marker["head"][:2], marker["tail"][-2:], len(marker["digest"])) == ("ax", "xz", 64)
    assert marker["size"] > 20_000_000
    assert os.path.getsize(app.db) + os.path.getsize(f"{app.db}-wal") < 1_000_000


@pytest.mark.parametrize("measure", ["bytes", "calls"])
def test_twice_the_turns_take_twice_the_bytes_and_twice_the_work(app, measure):
    """Work is counted in function calls, which unlike time do not vary."""
    app.deploy("""
        import asyncio, cProfile, pstats
        async def fetch(turn: int):
            return "x" * 1000
        async def model(request):
            done = request.step == int(request.messages[0].content)
            return "done" if done else ToolCall("fetch", {"turn": request.step})
        agent = Agent("a", FunctionModel(model), tools=[fetch], max_steps=None)
        def calls(rt, turns):
            profile = cProfile.Profile()
            profile.runcall(asyncio.run, AsyncRuntime().run(agent, str(turns)))
            return pstats.Stats(profile).total_calls
        def bytes(rt, turns):
            rt.run(agent, str(turns), id=str(turns))
            import apsw
            return apsw.Connection("runs.db").execute(
                "SELECT sum(length(bytes)) FROM commits JOIN heads ON head = number WHERE id = ?",
                [str(turns)],
            ).get
    """)
    assert 1.9 < float(app.run(f"{measure}(rt, 400) / {measure}(rt, 200)")) < 2.1
