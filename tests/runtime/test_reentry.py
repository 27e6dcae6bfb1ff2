"""A tool that is entered again asks for its old children before it opens new ones."""

import asyncio
import itertools

import pytest

from exagent import Context, InvalidInput, tool
from exagent.runtime.execute import children

SHIP = tool(lambda: "shipped", name="ship", approval=True)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(children, "IDLE_SECONDS", 0.05)


@pytest.fixture
def charge(bank):
    @tool
    def charge(order: str, at: int):
        bank.append((order, at))
        return f"receipt {order}"

    return charge


def fulfilling(charge, stamps, *, orders=("A",), keyed=False, effect="read"):
    @tool(effect=effect)
    async def fulfil(ctx: Context):
        at = next(stamps)
        keys = {order: order if keyed else None for order in orders}
        runs = (ctx.run(charge, {"order": each, "at": at}, key=keys[each]) for each in orders)
        return [*await asyncio.gather(*runs), await ctx.run(SHIP, {})]

    return fulfil


def approved(rt, fulfil):
    rt.approve(rt.call(fulfil, id="r").pending[0].id, by="ops")
    return rt.resume("r")


@pytest.mark.parametrize("effect", ["read", "idempotent"])
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("ruling", "charges"), [("same", [1]), ("new", [1, 3])])
def test_another_input_stops_the_run_until_a_person_says_what_it_is(
    rt, bank, charge, ruling, charges, keyed, effect
):
    run = approved(rt, fulfilling(charge, itertools.count(1), keyed=keyed, effect=effect))
    assert (run.status, run.reason, bank) == ("needs_human", "diverged", [("A", 1)])
    (request,) = run.pending
    shown = [request.question.action[side]["input"]["at"] for side in ("old", "new")]
    assert (shown, '"at":1' in run.detail, '"at":2' in run.detail) == ([1, 2], True, True)
    with pytest.raises(InvalidInput, match="'same' or 'new'"):
        rt.answer(request.id, "yes", by="ops")
    rt.answer(request.id, ruling, by="ops")
    assert (rt.resume("r").output, [at for _, at in bank]) == (["receipt A", "shipped"], charges)


def test_code_that_asks_for_the_old_child_again_resumes_the_run(rt, bank, charge):
    assert approved(rt, fulfilling(charge, iter([1, 2, 1]))).reason == "diverged"
    assert rt.advance("r").reason == "diverged"
    run = rt.resume("r")
    assert (run.output, run.pending, bank) == (["receipt A", "shipped"], (), [("A", 1)])


@pytest.mark.parametrize("keyed", [False, True])
def test_the_old_child_is_not_repeated_if_it_is_asked_for_after_all(rt, bank, charge, keyed):
    run = approved(rt, fulfilling(charge, iter([1, 2, 1]), keyed=keyed))
    rt.answer(run.pending[0].id, "new", by="ops")
    assert (rt.resume("r").output, bank) == (["receipt A", "shipped"], [("A", 1)])


def test_new_children_stay_apart_if_their_long_keys_differ_only_at_the_end(rt, bank, charge):
    orders = ["x" * 255 + each for each in "AB"]
    stamps = itertools.chain([1], itertools.repeat(2))
    run = approved(rt, fulfilling(charge, stamps, orders=orders, keyed=True))
    for _ in orders:
        rt.answer(run.pending[0].id, "new", by="ops")
        run = rt.resume("r")
    assert run.output == [*(f"receipt {each}" for each in orders), "shipped"]
    assert sorted(bank) == [*itertools.product(orders, (1, 2))]


def test_a_new_child_is_only_held_if_the_old_one_is_asked_for_beside_it(rt, bank, charge):
    orders = ["A"]
    fulfil = fulfilling(charge, itertools.repeat(1), orders=orders)
    rt.approve(rt.call(fulfil, id="r").pending[0].id, by="ops")
    orders.insert(0, "B")
    assert (rt.resume("r").output[:2], bank) == (["receipt B", "receipt A"], [("A", 1), ("B", 1)])


def test_same_does_not_cover_a_child_that_differs_elsewhere(rt, bank, charge):
    orders = ["A"]
    run = approved(rt, fulfilling(charge, itertools.count(1), orders=orders))
    rt.answer(run.pending[0].id, "same", by="ops")
    orders.insert(0, "B")
    assert (rt.resume("r").output[:2], bank) == (["receipt B", "receipt A"], [("A", 1), ("B", 3)])


@pytest.mark.parametrize(
    ("third", "reason"),
    [("pay w x y z today", None), ("owe w x y z today", "diverged"), ("pay x y z now", "diverged")],
)
def test_same_covers_a_part_whose_length_varies_and_nothing_around_it(rt, bank, third, reason):
    notes = iter(["pay a today", "pay b c today", third])

    @tool(effect="read")
    async def fulfil(ctx: Context):
        await ctx.run(tool(lambda note: bank.append(note), name="write"), next(notes))
        await ctx.run(SHIP, {})

    rt.answer(approved(rt, fulfil).pending[0].id, "same", by="ops")
    assert (rt.resume("r").reason, bank) == (reason, ["pay a today"])


def test_same_does_not_cover_a_child_that_differs_in_more_than_was_shown(rt, bank):
    inputs = iter([{"cents": 5, "at": 1}, {"cents": 5, "at": 2}, {"cents": 900, "at": 3}])

    @tool(effect="read")
    async def fulfil(ctx: Context):
        pay = tool(lambda cents, at: bank.append(cents), name="pay")
        await ctx.run(pay, next(inputs), key="payment")
        await ctx.run(SHIP, {})

    rt.answer(approved(rt, fulfil).pending[0].id, "same", by="ops")
    assert (rt.resume("r").reason, bank) == ("diverged", [5])


def test_a_tool_that_returns_without_its_old_child_has_diverged(rt, bank, charge):
    @tool(effect="read")
    async def fulfil(ctx: Context):
        if not bank:
            await ctx.run(charge, {"order": "A", "at": 1})
            await ctx.run(SHIP, {})

    (request,) = approved(rt, fulfil).pending
    assert (request.kind, request.question.options) == ("diverged", ["new"])
    rt.answer(request.id, "new", by="ops")
    assert rt.resume("r").status == "succeeded"


def test_a_retry_after_an_exception_does_not_repeat_a_child_either(rt, bank, charge):
    stamps = itertools.count(1)

    @tool(effect="read")
    async def fulfil(ctx: Context):
        await ctx.run(charge, {"order": "A", "at": next(stamps)})
        raise OSError

    assert (rt.call(fulfil).reason, len(bank)) == ("diverged", 1)


def test_children_that_only_read_may_differ(rt, bank, charge):
    run = approved(rt, fulfilling(tool(charge, effect="read"), itertools.count(1)))
    assert (run.status, len(bank)) == ("succeeded", 2)


def test_a_gated_child_whose_input_keeps_changing_does_not_ask_for_ever(rt, bank, charge):
    run = approved(rt, fulfilling(tool(charge, approval=True), itertools.count(1)))
    rt.approve(run.pending[0].id, by="ops")
    rt.answer(rt.resume("r").pending[0].id, "same", by="ops")
    assert (rt.resume("r").pending[0].tool, bank) == ("ship", [("A", 2)])
