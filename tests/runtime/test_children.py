"""Delegation, and `ctx.run`."""

import asyncio

import pytest

from exagent import Agent, Budget, Context, Hooks, Map, RunConflict, RunError, ToolCall, tool
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import results, scripted, statuses, until

SHOUT = Agent("shout", FunctionModel(lambda request: request.messages[0].content.upper()))
BROKEN = Agent("broken", ScriptedModel([]))


def ask(name, prompt="hi"):
    return ToolCall(name, {"prompt": prompt})


def gated(paid):
    pay = tool(lambda: paid.append(1), name="pay", approval=True)
    return Agent("payer", ScriptedModel([ToolCall("pay"), "paid"]), tools=[pay])


def test_fifty_delegations_in_one_response_are_counted_once_each(rt):
    run = rt.run(
        scripted([[ask("shout", f"n{n}") for n in range(50)], "done"], SHOUT.as_tool()), "go"
    )
    assert results(run) == [("succeeded", f"N{n}") for n in range(50)]
    assert (run.usage.steps, run.usage.tool_calls, run.nodes[50].usage.steps) == (52, 0, 1)


def test_a_flow_is_made_a_tool_as_an_agent_is(rt):
    each = Map("each", SHOUT).as_tool(input=list[str], approval=True)
    run = rt.run(scripted([ToolCall("each", {"input": ["a", "b"]}), "done"], each), "go")
    assert len(run.nodes) == 1
    rt.approve(run.pending[0].id, by="ops")
    assert results(rt.resume(run.id)) == [("succeeded", ["A", "B"])]


def test_a_child_that_fails_is_a_call_that_failed(rt):
    paid = []
    script, tools = (
        [[ask("payer"), ask("broken")], "done"],
        [gated(paid).as_tool(), BROKEN.as_tool()],
    )
    run = rt.run(scripted(script, *tools), "go")
    assert (run.detail[:7], run.pending, run.nodes[1].status) == ("broken:", (), "cancelled")
    run = rt.run(scripted(script, *tools, on_tool_error="report"), "go")
    rt.approve(run.pending[0].id, by="ops")
    assert (statuses(rt.resume(run.id)), paid) == (["succeeded", "failed"], [1])


def test_a_waiting_tool_holds_no_slot_is_entered_once_and_its_timeout_pauses(rt):
    entered = []

    async def slow(text: str):
        await asyncio.sleep(0.4)
        return text

    @tool(effect="read", timeout=0.3)
    async def outer(ctx: Context):
        entered.append(1)
        both = await asyncio.gather(ctx.run(SHOUT, "a"), ctx.run(SHOUT, "b"))
        return await ctx.run(slow, "".join(both), key="last")

    run = rt.call(outer, budget=Budget(concurrency=1))
    assert (run.output, entered, run.nodes[3].path) == ("AB", [1], "outer/slow[last]")


@pytest.mark.parametrize("effect", ["read", "idempotent"])
def test_a_tool_whose_child_stops_is_entered_again_and_finds_its_children(rt, effect):
    paid, entered = [], []

    @tool(effect=effect)
    async def outer(ctx: Context):
        entered.append(1)
        async with asyncio.TaskGroup() as group:
            first = await group.create_task(ctx.run(SHOUT, "a", key="first"))
            second = group.create_task(ctx.run(gated(paid), "go", key="second"))
        return [first, second.result()]

    run = rt.call(outer)
    assert (run.status, run.pending[0].path) == ("needs_human", "outer/payer[second]")
    assert (rt.resume(run.id).status, entered) == ("needs_human", [1])
    assert rt.approve(run.pending[0].id, by="ops").status == "ready"
    run = rt.resume(run.id)
    assert (run.output, paid, entered) == (["A", "paid"], [1], [1, 1])
    assert (run.usage.steps, run.usage.tool_calls) == (3, 2)


def test_what_goes_wrong_with_a_child_is_raised_in_the_tool(rt):
    @tool(effect="read")
    async def outer(ctx: Context):
        await ctx.run(SHOUT, "a", key="k")
        errors = []
        for child, input, key in [
            (BROKEN, "", None),
            (SHOUT, "b", "k"),
            (SHOUT, "x" * 2**21, "big"),
        ]:
            with pytest.raises(Exception) as caught:  # noqa: PT011
                await ctx.run(child, input, key=key)
            errors.append(caught.type.__name__)
        return errors

    assert rt.call(outer, budget=Budget(bytes=2**21)).output == [
        RunError.__name__,
        "RunConflict",
        "InvalidInput",
    ]


def test_recursion_ends_at_the_depth_limit(rt):
    @tool(effect="read", retries=0)
    async def deeper(ctx: Context, n: int):
        return await ctx.run(deeper, n + 1)

    run = rt.call(deeper, {"n": 1})
    assert (len(run.nodes), "16 nodes deep" in run.nodes[-1].error) == (16, True)


@pytest.mark.parametrize("hooks", [None, Hooks(after_tool=lambda: None)])
def test_a_delegation_past_the_depth_limit_is_a_failed_call_that_the_model_hears_of(rt, hooks):
    def model(request):
        if not request.step:
            return ask(request.tools[0].name)
        heard.append(request.messages[-1])
        return "done"

    @tool(effect="read")
    async def outer(ctx: Context):
        return await ctx.run(agent, "go")

    agent, heard = SHOUT, []
    for n in range(15):
        agent = Agent(f"a{n}", FunctionModel(model), tools=[agent], hooks=hooks)
    run = rt.call(outer)
    assert (run.output, len(run.nodes), "16 nodes deep" in heard[0].text) == ("done", 16, True)
    assert [each.status for each in heard] == ["failed"] + ["succeeded"] * 14


def test_a_write_cannot_start_a_child(rt):
    async def outer(ctx: Context):
        return await ctx.run(SHOUT, "a")

    run = rt.call(outer)
    assert (len(run.nodes), "cannot use ctx.run" in run.pending[0].detail) == (1, True)


def test_a_child_that_its_tool_no_longer_asks_for_is_cancelled(rt):
    paid, wanted = [], [True]

    @tool(effect="read")
    async def outer(ctx: Context):
        return wanted and await ctx.run(gated(paid), "go")

    run = rt.call(outer)
    rt.approve(run.pending[0].id, by="ops")
    wanted.clear()
    run = rt.resume(run.id)
    assert (run.output, run.nodes[1].status, paid) == ([], "cancelled", [])


def test_waiting_tools_leave_the_bytes_to_their_children(rt):
    @tool(effect="read")
    async def outer(ctx: Context, text: str):
        return await ctx.run(SHOUT, text)

    budget = Budget(bytes=5 << 20)  # Four slots.
    assert rt.run(Map("m", outer, concurrency=8), ["a"] * 8, budget=budget).output == ["A"] * 8


@pytest.mark.parametrize(("size", "reason", "entries"), [(10, None, 1), (90_000, "byte_budget", 2)])
def test_a_tool_that_returns_while_it_waits_is_entered_again_only_if_its_result_has_no_room(
    rt, size, reason, entries
):
    entered, started = [], asyncio.Event()

    @tool(effect="read")
    async def slow():
        started.set()
        await asyncio.to_thread(until, lambda: "outcome" in [e.type for e in rt.events("r")])

    @tool(effect="read")
    async def outer(ctx: Context):
        entered.append(1)
        if not started.is_set():
            child = asyncio.ensure_future(ctx.run(slow, None))
            await started.wait()
            child.cancel()
        return "x" * size

    assert rt.call(outer, id="r", budget=Budget(slot=100_000, bytes=190_000)).reason == reason
    if reason:
        rt.extend("r", Budget(bytes=10**6), by="ops")
    assert (len(rt.resume("r").output), len(entered)) == (size, entries)


def test_children_that_are_gathered_all_open_before_the_run_stops(rt):
    @tool(effect="read")
    async def outer(ctx: Context):
        await asyncio.gather(ctx.run(gated([]), "a"), ctx.run(gated([]), "b"), ctx.run(SHOUT, "c"))

    run = rt.call(outer)
    assert (len(run.pending), run.nodes[3].output) == (2, "C")
    one = tool(lambda: 1, name="one", approval=True)

    @tool(effect="read")
    async def at_once(ctx: Context):
        await asyncio.gather(*(ctx.run(one, None) for _ in range(3)))

    assert len(rt.call(at_once).pending) == 3


def test_polling_runs_the_child_again_and_a_fixed_key_cannot_outlast_the_timeout(rt):
    @tool(effect="read", timeout=1, retries=0)
    async def poll(ctx: Context, key: str | None):
        numbers = iter(range(3))
        status = tool(lambda: next(numbers), name="status")
        while await ctx.run(status, None, key=key) < 2:
            pass

    assert rt.call(poll, {"key": None}).usage.tool_calls == 4
    assert "TimeoutError" in rt.call(poll, {"key": "same"}).detail


def test_one_key_cannot_name_two_tools_with_the_same_input(rt):
    first, second = (tool(lambda: 1, name=name, effect="read") for name in "ab")

    @tool(effect="read")
    async def outer(ctx: Context):
        await ctx.run(first, {}, key="k")
        with pytest.raises(RunConflict):
            await ctx.run(second, {}, key="k")
        return "refused"

    assert rt.call(outer).output == "refused"
