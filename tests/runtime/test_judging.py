"""Predicates and `before_tool` are judged when their call is due, and can only tighten."""

import asyncio
import itertools

import pytest
from pydantic import BaseModel

from exagent import (
    NOT_DONE,
    Agent,
    Budget,
    Context,
    Hooks,
    Map,
    ModelRetry,
    Runtime,
    ToolCall,
    tool,
)
from exagent.journal import MemoryStore
from exagent.testing import ScriptedModel, TestClock
from tests.support import scripted, statuses

CALLS = [ToolCall("refund", {"order": order, "cents": 90}) for order in range(5)]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(approval=lambda cents: sum(paid) + cents > 100)
    async def refund(order: int, cents: int = 90):
        await asyncio.sleep(0)
        paid.append(cents)

    return refund


@pytest.mark.parametrize("how", ["one response", "map", "delegates", "gather"])
def test_five_refunds_do_not_pass_a_cap_of_one(rt, paid, refund, how):
    @tool(effect="read")
    async def each(ctx: Context, orders: list[int]):
        await asyncio.gather(*(ctx.run(refund, order) for order in orders))

    clerk = Agent("clerk", ScriptedModel([CALLS[0], "ok"]), tools=[refund])
    tasks = [ToolCall("clerk", {"prompt": str(order)}) for order in range(5)]
    root, input = {
        "one response": (scripted([CALLS, "ok"], refund), "Go"),
        "map": (Map("m", refund), [*range(5)]),
        "delegates": (scripted([tasks, "ok"], clerk), "Go"),
        "gather": (Map("m", each), [[*range(5)]]),
    }[how]
    assert (rt.run(root, input).reason, paid) == ("approval", [90])


def test_a_hook_may_refuse_a_call_that_it_had_passed(rt, paid, refund):
    def cap(call):
        if sum(paid) + call.args["cents"] > 100:
            raise ModelRetry("Over the cap.")

    agent = scripted([CALLS, "ok"], tool(refund, approval=False), hooks=Hooks(before_tool=cap))
    assert (statuses(rt.run(agent, "Go")), paid) == (["succeeded"] + ["validation_error"] * 4, [90])


def test_a_call_is_judged_again_after_a_stop_and_no_request_is_withdrawn(rt, paid, refund):
    first = tool(lambda: None, name="first", effect="read", approval=True)
    run = rt.run(scripted([[ToolCall("first"), CALLS[0]], "ok"], first, refund), "Go")
    paid.append(50)
    rt.approve(run.pending[0].id, by="ops")
    (request,) = rt.resume(run.id).pending
    paid.clear()
    assert (rt.resume(run.id).pending, paid) == ((request,), [])


def test_arguments_that_were_shown_stay_and_others_follow_the_hook(rt, paid, refund):
    amounts = itertools.count(1)
    hooks = Hooks(before_tool=lambda call: call.args | {"cents": next(amounts)})
    gated, free = tool(refund, name="gated", approval=True), tool(refund, approval=False)
    run = rt.run(
        scripted([[ToolCall("gated", {"order": 0}), CALLS[1]], "ok"], gated, free, hooks=hooks),
        "Go",
    )
    assert run.pending[0].args["cents"] == 1
    rt.approve(run.pending[0].id, by="ops")
    assert (rt.resume(run.id).output, paid) == ("ok", [1, 4])


@pytest.mark.parametrize("options", [{"approval": lambda n: n > 9}, {"concurrent": True}])
def test_writes_go_together_if_their_predicate_is_plain_or_they_say_so(options):
    everyone, limit = asyncio.Barrier(3), [9]

    async def meet(n: int):
        await everyone.wait()

    step = tool(meet, **{"approval": lambda n: n > limit[0], **options}, timeout=30)
    with Runtime() as rt:
        assert rt.run(Map("m", step), [1, 2, 3]).status == "succeeded"


class Transfer(BaseModel):
    amounts: list[float]


@pytest.mark.parametrize("number", ["NaN", " nan ", "-Infinity", "1e999", float("nan")])
def test_what_is_no_number_never_reaches_a_comparison(number):
    paid = []

    @tool(approval=lambda amount, transfer: amount > 100)
    def pay(amount: float = 0, transfer: Transfer | None = None, most: float = float("inf")):
        paid.append(amount)

    with Runtime() as rt:
        for args in ({"amount": number}, {"transfer": {"amounts": [number]}}):
            assert rt.call(pay, args).reason == "validation_error"
        assert rt.call(tool(lambda note: note, name="n"), {"note": "nan"}).output == "nan"
        assert (rt.call(pay, {"amount": 1e2}).status, paid) == ("succeeded", [100])


def test_a_predicate_that_asks_its_argument_is_judged_again(rt):
    paid = []

    class Order(BaseModel):
        id: int

        @property
        def is_over_cap(self):
            return len(paid) > 0

    @tool(approval=lambda order: order.is_over_cap)
    def refund(order: Order):
        paid.append(order.id)

    calls = [ToolCall("refund", {"order": {"id": n}}) for n in range(3)]
    assert (rt.run(scripted([calls, "ok"], refund), "Go").reason, paid) == ("approval", [0])
    assert not tool(refund, approval=lambda order: order.id > 1).policy.judges


@pytest.mark.parametrize(("amount", "status"), [("NaN", "needs_human"), ("5", "succeeded")])
def test_a_text_that_reads_as_nan_does_not_pass_a_predicate(rt, amount, status):
    pay = tool(lambda amount: None, name="pay", approval=lambda amount: float(amount) > 100)
    assert rt.call(pay, {"amount": amount}).status == status


def test_a_write_that_is_found_not_to_have_landed_is_judged_before_its_next_attempt(paid):
    @tool(approval=lambda cents: sum(paid) + cents > 100)
    def refund(cents: int):
        if not paid:
            raise ConnectionError
        paid.append(cents)

    refund.reconcile(settle=60)(lambda: NOT_DONE)
    with TestClock() as clock, Runtime(MemoryStore(clock=clock)) as rt:
        run = rt.call(refund, {"cents": 60})
        paid.append(90)
        clock.advance(61)
        assert ([each.kind for each in rt.resume(run.id).pending], paid) == (["approval"], [90])


def test_a_call_that_is_refused_while_it_is_unknown_fails_once_it_is_found_not_to_have_landed(rt):
    tries = []

    def is_large():
        if tries:
            raise ConnectionError
        return False

    @tool(effect="idempotent", approval=is_large)
    def put():
        tries.append(1)
        raise ConnectionError

    put.reconcile(settle=0)(lambda: NOT_DONE)
    run = rt.call(put, budget=Budget(effects=1))
    rt.extend(run.id, Budget(effects=2), by="ops")
    assert (rt.resume(run.id).status, tries) == ("failed", [1])
