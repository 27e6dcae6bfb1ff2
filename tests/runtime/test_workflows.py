"""A workflow is a kind of node, whose function is entered again from the top."""

import asyncio
import re
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import pytest

from exagent import (
    Agent,
    Budget,
    Context,
    DefinitionError,
    Map,
    NodeFinished,
    NodeStarted,
    Pipeline,
    RunError,
    Runtime,
    ToolCall,
    ToolFailed,
    ToolStarted,
    current_context,
    tool,
    workflow,
)
from exagent.runtime.execute import children
from exagent.testing import ScriptedModel
from tests.support import results, scripted

SHIP = tool(lambda: "shipped", name="ship", approval=True)


@dataclass
class Order:
    id: str
    price: Decimal


@pytest.fixture
def charge(bank):
    @tool
    def charge(order: str):
        bank.append(order)
        return f"receipt {order}"

    return charge


def approve_and_resume(rt, run):
    rt.approve(run.pending[0].id, by="ops")
    return rt.resume(run.id)


def test_input_and_output_keep_their_types_across_a_stop(rt, bank, charge):
    @workflow
    async def fulfil(ctx: Context, order: Order) -> Order:
        receipt = await ctx.run(charge, order.id)
        await ctx.run(SHIP)
        return Order(receipt, order.price * 2)

    run = approve_and_resume(rt, rt.run(fulfil, Order("A", Decimal("1.10"))))
    assert (run.output, bank) == (Order("receipt A", Decimal("2.20")), ["A"])
    assert [node.kind for node in run.nodes] == ["workflow", "tool", "tool"]
    assert (run.usage.tool_calls, run.usage.effects) == (2, 2)


def test_it_is_a_step_a_tool_and_a_child(rt, bank, charge):
    @workflow
    async def pay(ctx: Context, order: str) -> str:
        """Pay for an order."""
        return await ctx.run(charge, order)

    agent = scripted([ToolCall("pay", {"prompt": "B"}), "done"], pay)

    @workflow
    async def outer(ctx: Context) -> list:
        return [await ctx.run(pay, "A"), await ctx.run(agent, "go")]

    assert rt.run(outer, None).output == ["receipt A", "done"]
    flow = Pipeline("all", [Map("each", pay)])
    assert rt.run(flow, ["C", "D"]).output == ["receipt C", "receipt D"]
    assert (sorted(bank), agent.tools[0].spec.description) == ([*"ABCD"], "Pay for an order.")


def test_a_model_gives_a_workflow_its_typed_input(rt):
    @workflow
    async def price(ctx: Context, order: Order) -> str:
        return str(order.price + 1)

    call = ToolCall("price", {"input": {"id": "A", "price": "1.10"}})
    assert results(rt.run(scripted([call, "done"], price), "go")) == [("succeeded", "2.10")]


def test_a_worker_takes_it_and_a_stream_shows_its_steps(store, charge):
    @workflow
    async def pay(ctx: Context, order: str):
        return await ctx.run(charge, order, key="first")

    with Runtime(store, agents=[pay]) as rt:
        assert rt.submit(pay, "A", id="r").status == "ready"
        assert (rt.work(until_idle=True), rt.get("r").output) == (1, "receipt A")
        kinds = (NodeStarted, ToolStarted, NodeFinished)
        seen = [(type(each), each.path) for each in rt.stream(pay, "B") if isinstance(each, kinds)]
    assert seen == [(kind, "pay/charge[first]") for kind in kinds]


def test_a_failure_or_a_denial_is_raised_with_its_cause(rt):
    @tool
    def refuse():
        raise ToolFailed("No stock.")

    @workflow
    async def careful(ctx: Context):
        found = []
        for step in (refuse, SHIP):
            try:
                await ctx.run(step)
            except RunError as error:
                found.append([error.status, error.reason, error.detail])
        return found

    run = rt.run(careful, None)
    rt.deny(run.pending[0].id, by="ann", reason="Too late.")
    assert rt.resume(run.id).output == [
        ["failed", "tool_error", "refuse: No stock."],
        ["failed", "denied", "ann denied this call: Too late."],
    ]


def test_it_fails_for_its_childs_reason_or_for_its_own_and_can_be_retried(rt, bank, charge):
    faults = [KeyError("oops")]

    @workflow
    async def fulfil(ctx: Context):
        await ctx.run(charge, "A")
        if faults:
            raise faults.pop()
        return await ctx.run(SHIP)

    assert rt.run(fulfil, None, id="r").reason == "flow_error"
    rt.retry("r", by="ops")
    rt.deny(rt.resume("r").pending[0].id, by="ops")
    with pytest.raises(RunError) as caught:
        _ = rt.resume("r").output
    assert (caught.value.status, caught.value.reason) == ("failed", "denied")
    rt.retry("r", by="ops")
    assert (approve_and_resume(rt, rt.resume("r")).output, bank) == ("shipped", ["A"])


def test_times_and_ids_repeat_themselves(rt, charge):
    seen = []

    @workflow
    async def stamp(ctx: Context):
        first = ctx.now(), ctx.uuid()
        await ctx.run(charge, str(first))
        await ctx.sleep(0.01)
        seen.append((*first, ctx.now(), ctx.uuid()))
        await ctx.run(SHIP)

    assert approve_and_resume(rt, rt.run(stamp, None)).status == "succeeded"
    rt.run(stamp, None)
    (before, one, after, other), again, of_another_run = seen
    assert (again, before < after, before.tzinfo is not None) == (seen[0], True, True)
    assert (len({one, other, *of_another_run[1::2]}), one.version) == (4, 4)


@pytest.mark.parametrize("kind", [workflow, tool(effect="read")])
def test_chains_go_on_independently(rt, kind):
    passed = asyncio.Event()

    @tool(effect="read", timeout=20, retries=0)
    async def slow():
        await passed.wait()

    @tool(effect="read")
    async def quick(last: bool):
        if last:
            passed.set()

    @kind
    async def both(ctx: Context):
        async def chain():
            await ctx.run(quick, False)
            await ctx.run(quick, True)

        await asyncio.gather(ctx.run(slow), chain())

    assert rt.run(Pipeline("p", [both]), None).status == "succeeded"


def test_a_chain_goes_as_far_as_it_can_while_another_waits_for_a_person(rt, bank, charge):
    @workflow
    async def both(ctx: Context):
        async def chain(first):
            await ctx.run(SHIP, key=first)
            await ctx.run(charge, f"{first}1")
            await ctx.run(charge, f"{first}2")

        await asyncio.gather(chain("A"), chain("B"))

    run = rt.run(both, None)
    rt.approve(run.pending[1].id, by="ops")
    run = rt.resume(run.id)
    assert (run.status, bank) == ("needs_human", ["B1", "B2"])
    events = len(rt.events(run.id))
    assert (rt.resume(run.id).status, len(rt.events(run.id))) == ("needs_human", events)
    assert (approve_and_resume(rt, run).status, bank[2:]) == ("succeeded", ["A1", "A2"])


async def _directly(awaitable):
    return await awaitable


async def _deeply(awaitable):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(_directly(asyncio.gather(_directly(asyncio.gather(awaitable)))))
    return task.result()[0][0]


async def _late(awaitable):
    await asyncio.sleep(0.05)
    return await awaitable


@pytest.mark.parametrize("through", [_directly, _deeply, _late])
def test_a_race_has_the_same_winner_when_both_have_long_ended(rt, bank, charge, through):
    is_decided = asyncio.Event()

    @tool(effect="read")
    async def quote(shop: str):
        if shop == "slow":
            await is_decided.wait()
        return shop

    @workflow
    async def buy(ctx: Context):
        asks = [ctx.run(quote, "slow"), through(ctx.run(quote, "fast"))]
        done, others = await asyncio.wait(
            map(asyncio.create_task, asks), return_when="FIRST_COMPLETED"
        )
        is_decided.set()
        (winner,) = done
        await asyncio.wait(others)
        await ctx.run(charge, winner.result())
        await ctx.run(SHIP)

    assert (approve_and_resume(rt, rt.run(buy, None)).status, bank) == ("succeeded", ["fast"])


def test_code_that_diverges_repeats_no_write(rt, bank, charge, monkeypatch):
    monkeypatch.setattr(children, "IDLE_SECONDS", 0.05)
    orders = iter(["A", "B", "A"])

    @workflow
    async def fulfil(ctx: Context):
        await ctx.run(charge, next(orders))
        await ctx.wait_for("delivered")

    rt.run(fulfil, None, id="r")
    rt.signal("r", "delivered")
    assert (rt.resume("r").reason, bank) == ("diverged", ["A"])
    assert (rt.resume("r").status, bank) == ("succeeded", ["A"])


def test_a_stop_is_not_taken_for_an_outcome(rt, bank, charge):
    @workflow
    async def careless(ctx: Context):
        try:
            await asyncio.gather(ctx.run(SHIP), return_exceptions=True)
        except BaseException:
            await ctx.run(charge, "compensation")
        return "done"

    run = rt.run(careless, None)
    assert (run.status, bank) == ("needs_human", [])
    assert (approve_and_resume(rt, run).output, bank) == ("done", [])


def test_its_budget_and_permissions_bind_its_steps_and_not_its_function(rt, bank, charge):
    @workflow(budget=Budget(tool_calls=1), permissions={"*": "deny", "charge": "ask"})
    async def twice(ctx: Context):
        await ctx.run(charge, "A")
        await ctx.run(charge, "B")

    run = approve_and_resume(rt, approve_and_resume(rt, rt.run(twice, None)))
    assert (run.status, bank) == ("exhausted", ["A"])
    with pytest.raises(DefinitionError, match="nearest tool is 'charge'"):
        Pipeline("p", [twice], permissions={"chrage": "ask"})
    gated = rt.run(Pipeline("p", [twice], permissions={"twice": "ask"}), None)
    assert [request.tool for request in gated.pending] == ["twice"]


def test_an_approval_of_a_workflow_covers_the_steps_that_it_names(store):
    def deployed(step):
        @workflow
        async def pay(ctx: Context, order: str):
            return await ctx.run(step, order)

        script = [ToolCall("pay", {"prompt": "A"}), "done"]
        return Agent("agent", ScriptedModel(script), tools=[pay.as_tool(approval=True)])

    with Runtime(store) as rt:
        run = rt.run(deployed(tool(lambda order: 1, name="charge")), "go", id="r")
        rt.approve(run.pending[0].id, by="ops")
        run = rt.run(deployed(tool(lambda order: 2, name="charge")), "go", id="r")
    assert "has changed" in run.pending[0].detail


def test_a_workflow_cannot_call_a_write_directly(rt, bank, charge):
    @workflow
    async def careless(ctx: Context):
        charge("A")

    run = rt.run(careless, None)
    assert (run.status, "Use `await ctx.run(charge" in run.detail, bank) == ("failed", True, [])


def test_the_current_context_is_that_of_the_innermost_call(rt):
    @tool
    def key(ctx: Context):
        return current_context().idempotency_key == ctx.idempotency_key

    @workflow
    async def outer(ctx: Context):
        return [await ctx.run(key), current_context() is ctx]

    assert rt.run(outer, None).output == [True, True]
    with pytest.raises(DefinitionError, match="no current context"):
        current_context()


async def _no_context(order: str): ...
async def _two_inputs(ctx: Context, one: str, other: str): ...
async def _good(ctx: Context): ...
def _sync(ctx: Context): ...


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (_no_context, {}, "must take `ctx`"),
        (_two_inputs, {}, "at most one input"),
        (_sync, {}, "async function"),
        (_good, {"retries": 3}, "no option 'retries'"),
        (_good, {"budget": 3}, "needs a Budget"),
    ],
)
def test_mistakes_in_a_definition_are_named(function, options, words):
    with pytest.raises(DefinitionError, match=words):
        workflow(function, **options)


TYPED = """
from typing import assert_type

from exagent import Agent, Context, Run, Runtime, tool, workflow
from exagent.testing import ScriptedModel

@tool
def price(sku: str) -> float:
    return 1.0

@tool
async def stock(sku: str) -> int:
    return 1

@workflow(name="inner")
async def count(ctx: Context, skus: list[str]) -> int:
    return len(skus)

@workflow
async def outer(ctx: Context, sku: str) -> bool:
    assert_type(await ctx.run(price, {"sku": sku}), float)
    assert_type(await ctx.run(stock, sku), int)
    assert_type(await ctx.run(count, [sku]), int)
    assert_type(await ctx.run(Agent("a", ScriptedModel([]), output=bytes), "Go"), bytes)
    await ctx.run(count, 7)  # Wrong
    return True

assert_type(Runtime().run(outer, "tea"), Run[bool])
Runtime().run(outer, 7)  # Wrong
"""


def test_inputs_and_outputs_check_under_mypy(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "typed.py"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# Wrong")}
    assert {int(n) for n in re.findall(r"typed.py:(\d+): error", found)} == wrong, found


class Account:
    def __init__(self, name, debited):
        self.name, self.debited = name, debited

    @tool
    def debit(self, cents: int):
        self.debited.append(self.name)


@pytest.mark.parametrize("kind", ["instance", "partial", "closure"])
def test_steps_that_differ_only_in_what_they_hold_need_keys(rt, kind):
    debited = []

    def pay(name: str, cents: int):
        debited.append(name)

    def step_for(name):
        def closure(cents: int):
            pay(name, cents)

        made = {"partial": partial(pay, name), "closure": closure}
        return accounts[name].debit if kind == "instance" else made[kind]

    accounts = {name: Account(name, debited) for name in "ab"}

    @workflow
    async def payroll(ctx: Context, has_keys: bool):
        for name in "aab":
            key = f"{name}{len(debited)}" if has_keys else None
            await ctx.run(step_for(name), {"cents": 5}, key=key)

    assert "give each step its own key=" in rt.run(payroll, False).detail
    assert debited == ["a", "a"]
    assert (rt.run(payroll, True).status, debited[2:]) == ("succeeded", ["a", "a", "b"])


@pytest.mark.parametrize("together", [False, True])
def test_a_retry_leaves_a_failure_that_has_been_made_up_for(rt, together):
    done, is_down = [], True

    def ship():
        if is_down:
            raise ToolFailed("The carrier is down.")
        done.append("ship")

    def refund():
        done.append("refund")

    @workflow
    async def saga(ctx: Context):
        def run(step):
            return asyncio.gather(ctx.run(step)) if together else ctx.run(step)

        try:
            await run(ship)
        except RunError:
            await run(refund)
            raise

    run, is_down = rt.run(saga, None), False
    rt.retry(run.id, by="ops")
    assert (rt.resume(run.id).status, done) == ("failed", ["refund"])


def test_a_retry_repeats_a_failure_beside_which_other_steps_began(rt):
    done, down = [], {0}

    def ship(parcel: int):
        if parcel in down:
            raise ToolFailed("The carrier is down.")
        done.append(parcel)

    @workflow
    async def ship_all(ctx: Context):
        async def in_turn(parcel, turn):
            async with turn:
                await ctx.run(ship, parcel)

        turn = asyncio.Semaphore()
        ends = await asyncio.gather(*(in_turn(n, turn) for n in range(3)), return_exceptions=True)
        for error in filter(None, ends):
            raise error

    run = rt.run(ship_all, None)
    down.clear()
    rt.retry(run.id, by="ops")
    assert (rt.resume(run.id).status, done) == ("succeeded", [1, 2, 0])


def test_a_workflow_that_waits_for_nothing_of_ours_times_out(rt):
    @workflow(timeout=0.05)
    async def stuck(ctx: Context):
        await ctx.sleep(0.1)
        entered.append(True)
        await asyncio.Event().wait()

    entered = []
    run = rt.run(stuck, None)
    assert (run.status, entered) == ("failed", [True])
    assert "no result after 0.05 s" in run.detail


def test_a_default_input_is_used_and_a_task_group_names_its_error(rt):
    @workflow
    async def divide(ctx: Context, by: int = 0):
        async def work():
            return 1 / by

        async with asyncio.TaskGroup() as group:
            group.create_task(work())

    assert rt.run(divide, 1).status == "succeeded"
    assert "ZeroDivisionError" in rt.run(divide, None).detail
