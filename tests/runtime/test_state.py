"""`ctx.state` changes with a call's outcome or not at all, and `ctx.context` never does."""

import asyncio
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exagent import (
    NOT_DONE,
    Agent,
    Budget,
    Done,
    Hooks,
    InvalidInput,
    ModelRetry,
    Parallel,
    RunConflict,
    Runtime,
    ToolCall,
    tool,
    workflow,
)
from exagent._native import canonical
from exagent.testing import fault_trials
from exagent.values.patches import difference, patched
from tests.support import results, scripted, spy, statuses


@tool(effect="read")
async def count(ctx, n: int = 0):
    seen = ctx.state.get("count", 0)
    await asyncio.sleep(0.002)
    ctx.state["count"] = seen + 1


def test_tools_change_it_and_instructions_read_it_after_a_restart(store):
    @tool(approval=True)
    def finish(ctx):
        ctx.state["todo"].remove("a")

    model, seen = spy([ToolCall("count"), ToolCall("finish"), "Ok."])
    agent = Agent("agent", model, tools=[count, finish], instructions=lambda ctx: str(ctx.state))
    with Runtime(store) as rt:
        rt.approve(rt.run(agent, "Go", id="r", state={"todo": ["a", "b"]}).pending[0].id, by="ann")
        with pytest.raises(RunConflict, match="another first state"):
            rt.run(agent, "Go", id="r")
    with Runtime(store, agents=[agent]) as rt:
        assert rt.resume("r").state == {"todo": ["b"], "count": 1}
    assert seen[1].instructions == "{'todo': ['a', 'b'], 'count': 1}"


def test_a_call_that_fails_changes_nothing(memory_rt):
    @tool(effect="read")
    def wrong(ctx):
        ctx.state["x"] = 1
        raise ModelRetry("No.")

    assert memory_rt.run(scripted([ToolCall("wrong"), "Ok."], wrong), "Go").state == {}


def test_each_change_counts_once_whatever_commit_fails(bank):
    @tool
    def pay(ctx):
        bank.append(ctx.idempotency_key)
        ctx.state.setdefault("paid", []).append("A1")

    @pay.reconcile(settle=0)
    def find(ctx):
        ctx.state.setdefault("paid", []).append("A1")
        return Done() if ctx.idempotency_key in bank else NOT_DONE

    agent = scripted([ToolCall("count"), ToolCall("pay"), "Ok."], count, pay)
    for trial in fault_trials():
        bank.clear()
        assert (trial.run(agent, "Go").state, len(bank)) == ({"count": 1, "paid": ["A1"]}, 1), trial


def test_reads_that_run_together_lose_no_change(rt):
    calls = [ToolCall("count", {"n": n}) for n in range(8)]
    run = rt.run(scripted([calls, "Ok."], count), "Go")
    assert (run.state, run.usage.tool_calls) == ({"count": 8}, 8)
    branches = dict.fromkeys("abcd", count)
    assert rt.run(Parallel("fan", branches), 1).state == {"count": 4}


def test_concurrent_writes_are_merged_and_never_run_again(memory_rt, bank):
    @tool(concurrent=True)
    async def pay(ctx, order: str):
        ctx.state.setdefault("log", []).append(order)
        ctx.state.setdefault("orders", {})[order] = "paid"
        await asyncio.sleep(0.002)
        bank.append(order)

    calls = [ToolCall("pay", {"order": each}) for each in "ab"]
    state = memory_rt.run(scripted([calls, "Ok."], pay), "Go").state
    assert (sorted(state["log"]), state["orders"]) == (["a", "b"], {"a": "paid", "b": "paid"})
    assert sorted(bank) == ["a", "b"]


def test_a_predicate_is_asked_again_when_the_state_has_changed(memory_rt):
    pay = tool(lambda: "paid", name="pay", approval=lambda ctx: ctx.state.get("count", 0) > 0)
    run = memory_rt.run(scripted([[ToolCall("count"), ToolCall("pay")]], count, pay), "Go")
    assert run.status == "needs_human"


def test_a_conversation_carries_it_over_until_a_reset(rt):
    chat = rt.conversation(scripted([ToolCall("count"), "Ok."], count), state={"count": 10})
    assert [chat.chat(text).state["count"] for text in "ab"] == [11, 12]
    assert chat.get().state == {"count": 12}
    chat.update_state({"count": 20, "more": 1}, by="ann")
    assert chat.chat("c").state == {"count": 21, "more": 1}
    chat.reset()
    assert chat.chat("c").state == {"count": 11}


@pytest.mark.parametrize(
    "change",
    [
        lambda ctx: ctx.context.update(a=1),
        lambda ctx: ctx.context["list"].append(1),
        lambda ctx: ctx.context["set"].add(1),
        lambda ctx: setattr(ctx, "context", {}),
    ],
)
def test_changing_the_context_raises(memory_rt, change):
    step = tool(lambda ctx: change(ctx), name="step", effect="read", retries=0)
    run = memory_rt.call(step, context={"list": [], "set": {2}})
    assert "Keep what changes in ctx.state" in run.detail


def test_the_context_can_still_be_copied_passed_on_and_returned(memory_rt):
    @workflow
    async def flow(ctx):
        own = copy.deepcopy(ctx.context)
        own["list"].append(json.dumps(ctx.context["list"]))
        return own, await ctx.run(tool(lambda value: value, name="echo"), {"value": ctx.context})

    context = {"list": [1], "set": {2}}
    assert memory_rt.run(flow, None, context=context).output == (
        context | {"list": [1, "[1]"]},
        context,
    )


def test_code_whose_change_could_not_be_stored_cannot_make_one(memory_rt):
    @workflow
    async def flow(ctx):
        return ctx.state

    hooks = Hooks(before_model=lambda ctx: ctx.state["list"].clear())
    run = memory_rt.run(scripted(["Ok."], hooks=hooks), "Go", state={"list": [1]})
    assert "Only a tool or a reconciler" in run.detail
    assert "cannot use ctx.state" in memory_rt.run(flow, None).detail


@pytest.mark.parametrize("value", [object(), "x" * 600_000], ids=["object", "large"])
def test_a_change_that_cannot_be_stored_fails_its_call(memory_rt, value):
    step = tool(lambda ctx: ctx.state.update(x=value), name="step", effect="read", retries=0)
    run = memory_rt.call(step)
    assert (run.status, run.state, "ctx.state" in run.detail) == ("failed", {}, True)
    with pytest.raises(InvalidInput, match="state"):
        memory_rt.call(step, state={"x": value})


def test_a_change_is_kept_when_the_result_beside_it_is_too_large(memory_rt):
    step = tool(lambda ctx: ctx.state.update(x="y" * 1900) or "z" * 200_000, name="step")
    budget = Budget(slot=4096, bytes=100_000)
    run = memory_rt.run(scripted([ToolCall("step"), "Ok."], step), "Go", budget=budget)
    assert (statuses(run), len(run.state["x"])) == (["succeeded"], 1900)
    assert "omitted" in results(run)[0][1]


values = st.recursive(
    st.sampled_from([None, True, 1, 0, "a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)
objects = st.dictionaries(st.sampled_from("abc"), values)


@given(objects, objects, objects)
def test_a_patch_makes_one_object_of_the_other_and_fits_any_third(before, after, third):
    kept, patch = copy.deepcopy([before, third]), difference(before, after)
    assert canonical(patched(before, patch)) == canonical(after)
    assert patched(third, patch).keys() >= after.keys() - before.keys()
    assert [before, third] == kept
