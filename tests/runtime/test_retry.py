"""A failed run goes on under its own id. Writes are counted in a list, outside the journal."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from exagent import (
    NOT_DONE,
    Agent,
    Budget,
    Context,
    Done,
    Hooks,
    InvalidInput,
    Loop,
    Map,
    ModelError,
    ModelResponse,
    ModelRetry,
    NotAuthorized,
    Parallel,
    Pipeline,
    Router,
    RunError,
    Runtime,
    SafetyViolation,
    Step,
    ToolCall,
    ToolFailed,
    tool,
)
from exagent.journal import MemoryStore
from exagent.testing import FaultyStore, FunctionModel, ScriptedModel, TestClock
from tests.support import results, scripted, statuses


class Shop:
    """`pay` writes. The tools that `flaky` makes fail until the shop is mended."""

    def __init__(self):
        self.paid, self.calls, self.keys, self.is_mended = [], [], set(), False
        self.pay = tool(lambda: self.paid.append(1) or "paid", name="pay")

    def flaky(self, name="look", effect="read", **options):
        def call(ctx: Context):
            self.calls.append(name)
            self.keys.add((name, ctx.idempotency_key))
            self.check()
            return name

        return tool(call, name=name, effect=effect, **options)

    def check(self, error=ToolFailed):
        if not self.is_mended:
            raise error("down")

    def retry(self, rt, run):
        assert (run.status, run.may_retry) == ("failed", True)
        self.is_mended = True
        assert rt.retry(run.id, by="ops").status == "ready"
        return rt.resume(run.id)


@pytest.fixture
def shop():
    return Shop()


PAY, LOOK = ToolCall("pay"), ToolCall("look")


def test_the_failed_call_and_those_that_it_cancelled_run_and_nothing_else(rt, shop):
    ship = shop.flaky("ship", "write")
    agent = scripted([[PAY, LOOK, ToolCall("ship")], "done"], shop.pay, shop.flaky(), ship)
    failed = rt.run(agent, "Go")
    assert statuses(failed) == ["succeeded", "failed", "not_executed"]
    run = shop.retry(rt, failed)
    assert results(run) == [("succeeded", each) for each in ("paid", "look", "ship")]
    assert (run.output, shop.paid, shop.calls) == ("done", [1], ["look", "look", "ship"])
    assert (len(shop.keys), run.usage.steps, run.usage.tool_calls) == (2, 2, 4)
    assert [each.data for each in rt.events(run.id) if each.type == "retry"] == [{"by": "ops"}]


def test_it_is_for_todays_code_and_can_be_sent_twice(store, shop):
    script = [PAY, LOOK, "done"]
    with Runtime(store) as rt:
        broken = tool(lambda: {}["key"], name="look", effect="read", retries=0)
        assert "retry('r'" in rt.run(scripted(script, shop.pay, broken), "Go", id="r").next_step
        assert [rt.retry("r", by="ops").status for _ in "12"] == ["ready", "ready"]
    with Runtime(store, agents=[scripted(script, shop.pay, tool(lambda: 1, name="look"))]) as rt:
        rt.work(until_idle=True)
        assert (rt.get("r").output, shop.paid) == ("done", [1])


@pytest.mark.parametrize(
    "where",
    ["model", "before_model", "after_model", "before_tool", "after_tool", "verify", "answer"],
)
def test_an_agent_goes_on_from_wherever_it_failed(rt, shop, where):
    def fail_in(place, error=ToolFailed):
        return shop.check(error) if place == where else None

    def model(request):
        if request.step:
            fail_in("model", ModelError)
        return "done" if request.step else PAY

    def verify():
        return fail_in("verify") or fail_in("answer", ModelRetry) or True

    hooks = Hooks(
        before_model=lambda request: fail_in("before_model") if request.step else None,
        after_model=lambda response: fail_in("after_model"),
        before_tool=lambda call: fail_in("before_tool"),
        after_tool=lambda result: fail_in("after_tool"),
    )
    agent = Agent("a", FunctionModel(model), tools=[shop.pay], hooks=hooks, verify=verify)
    run = shop.retry(rt, rt.run(agent, "Go"))
    assert (run.output, results(run), shop.paid) == ("done", [("succeeded", "paid")], [1])


def test_what_a_model_was_told_stands(rt, shop):
    def model(request):
        return [LOOK, *[ToolCall("typo")] * 3, "done"][request.step]

    agent = Agent("a", FunctionModel(model), tools=[shop.flaky()], on_tool_error="report")
    run = shop.retry(rt, rt.run(agent, "Go"))
    assert (statuses(run), shop.calls) == (["failed", *["validation_error"] * 3], ["look"])


FLOWS = {
    "pipeline": lambda step: step,
    "parallel": lambda step: Parallel("inner", [step]),
    "merge": lambda step: Parallel(
        "inner", [tool(lambda: 1, name="one")], merge=step, on_error="collect"
    ),
    "map": lambda step: Step(Map("inner", step), input=lambda *_: [1]),
    "loop": lambda step: Loop("inner", step, max_rounds=1),
    "router": lambda step: Router("inner", select=lambda _: "a", branches={"a": step}),
    "delegate": lambda step: scripted(
        [ToolCall("inner", {"prompt": "Go"}), "done"], Pipeline("inner", [step]).as_tool()
    ),
}


@pytest.mark.parametrize("kind", FLOWS)
def test_a_failure_deep_in_a_tree_is_tried_again_under_its_key(rt, shop, kind):
    flow = Pipeline("p", [shop.pay, FLOWS[kind](shop.flaky("ship", "write"))])
    run = shop.retry(rt, rt.run(flow, "Go"))
    assert (run.status, shop.paid, shop.calls, len(shop.keys)) == (
        "succeeded",
        [1],
        ["ship"] * 2,
        1,
    )


def test_a_collected_failure_stands(rt, shop):
    fan = Parallel(
        "fan", [shop.flaky("collected"), shop.pay], on_error="collect", merge=shop.flaky()
    )
    run = shop.retry(rt, rt.run(fan, "Go"))
    assert (run.output, shop.calls, shop.paid) == ("look", ["collected", "look", "look"], [1])


async def uncaught(ctx, a, b):
    await ctx.run(a, {})


async def gathered(ctx, a, b):
    await asyncio.gather(ctx.run(a, {}), ctx.run(b, {}))


async def translated(ctx, a, b):
    try:
        await ctx.run(a, {})
    except RunError:
        raise ToolFailed("no") from None


async def with_a_fallback(ctx, a, b):
    try:
        await ctx.run(a, {})
    except RunError:
        await ctx.run(b, {})


async def caught(ctx, a, b):
    with suppress(RunError):
        await ctx.run(a, {})
    ctx.deps.check()


@pytest.mark.parametrize(
    ("body", "again"),
    [(uncaught, "a"), (gathered, "ab"), (translated, "a"), (with_a_fallback, "b"), (caught, "")],
)
def test_only_the_children_whose_errors_ended_a_tool_are_tried_again(store, shop, body, again):
    @tool(effect="read")
    async def parent(ctx: Context):
        await ctx.run(shop.pay, {})
        await body(ctx, shop.flaky("a"), shop.flaky("b"))

    with Runtime(store, deps=shop) as rt:
        failed, before = rt.call(parent), len(shop.calls)
        assert shop.retry(rt, failed).status == "succeeded"
    assert (sorted(shop.calls[before:]), shop.paid) == ([*again], [1])


@pytest.mark.parametrize(("found", "writes"), [(None, 1), (Done("receipt"), 1), (NOT_DONE, 2)])
def test_an_unknown_write_stays_unknown_unless_it_was_resolved_meanwhile(rt, shop, found, writes):
    @tool
    def send():
        shop.paid.append(1)
        shop.check(ConnectionError)

    failed = rt.run(Parallel("fan", [send, shop.flaky()]), "Go")
    (request,) = failed.pending
    if found:
        rt.resolve(request.id, found, by="ops")
    run = shop.retry(rt, failed)
    assert (run.pending, len(shop.paid)) == (() if found else (request,), writes)
    if found == Done("receipt"):
        assert run.output == {"send": "receipt", "look": "look"}


@pytest.mark.parametrize("options", [{}, {"repeatable": True}, {"effect": "idempotent"}])
def test_a_write_whose_result_was_lost_is_asked_about_and_not_run_again(rt, shop, options):
    pay = tool(lambda: shop.paid.append(1) or object(), name="pay", **options)
    run = shop.retry(rt, rt.call(pay))
    rt.answer(run.pending[0].id, "receipt", by="ops")
    assert (rt.resume(run.id).output, shop.paid) == ("receipt", [1])


def test_an_approval_is_kept_and_a_denial_is_asked_about_again(rt, shop):
    run = rt.call(shop.flaky("ship", "write", approval=True))
    rt.deny(run.pending[0].id, by="ops")
    rt.retry(rt.resume(run.id).id, by="ops")
    rt.approve(rt.resume(run.id).pending[0].id, by="ops")
    assert shop.retry(rt, rt.resume(run.id)).output == "ship"


def test_todays_mapper_hook_and_selector_give_a_step_its_input_again(rt, shop):
    look = tool(lambda key: {"right": 1}[key], name="look", effect="read", retries=0)

    def key(*_):
        return "right" if shop.is_mended else "wrong"

    hooks = Hooks(before_tool=lambda call: {"key": key()})
    hooked = scripted([ToolCall("look", {"key": "x"}), "1"], look, hooks=hooks)
    router = Router("r", select=Agent("s", FunctionModel(key)), branches={"right": shop.flaky()})
    for step in (Step(look, input=key), hooked, router):
        shop.is_mended = False
        assert shop.retry(rt, rt.run(Pipeline("p", [shop.pay, step]), "Go")).status == "succeeded"
    assert shop.paid == [1] * 3


def test_a_step_that_has_written_keeps_its_input(rt, shop):
    inner = Step(Pipeline("inner", [shop.pay, shop.flaky()]), input=lambda *_: shop.is_mended)
    assert (shop.retry(rt, rt.run(Pipeline("p", [inner]), "Go")).output, shop.paid) == ("look", [1])


def test_the_budget_carries_on_and_can_be_changed_first(rt, shop):
    agent = scripted([PAY, LOOK, "done"], shop.pay, shop.flaky())
    failed = rt.run(agent, "Go", budget=Budget(tool_calls=2))
    rt.limit(failed.id, Budget(steps=2), by="ops")
    assert shop.retry(rt, failed).reason == "effect_budget"
    rt.extend(failed.id, Budget(tool_calls=3), by="ops")
    assert rt.resume(failed.id).reason == "step_budget"


@pytest.mark.parametrize("end", ["success", "cancel", "cancel after failing", "safety"])
def test_a_run_that_is_over_stays_so_and_no_new_id_is_advised_without_its_writes(rt, shop, end):
    shop.is_mended = end == "success"
    unsafe = tool(lambda: shop.check(SafetyViolation), name="look")
    look = unsafe if end == "safety" else shop.flaky(approval=end == "cancel")
    run = rt.run(scripted([PAY, LOOK, "done"], shop.pay, look), "Go")
    run = rt.cancel(run.id, by="ops") if "cancel" in end else run
    with pytest.raises(InvalidInput, match="cannot be retried") as refusal:
        rt.retry(run.id, by="ops")
    assert ("would repeat these writes: pay {}" in str(refusal.value)) == (end != "success")
    assert (rt.get(run.id), run.may_retry) == (run, False)


def test_a_retry_needs_a_failure_a_name_the_right_and_time(shop):
    def authorize(actor, action, run):
        return (actor, action) == ("ops", "retry")

    with TestClock() as clock, Runtime(MemoryStore(clock=clock), authorize=authorize) as rt:
        rt.call(shop.flaky(), id="r", deadline=timedelta(hours=1))
        rt.submit(shop.pay, {}, id="ready")
        clock.advance(3601)
        for id, by, error, why in [
            ("ready", "ops", InvalidInput, "Resume it"),
            ("r", None, InvalidInput, "by"),
            ("r", "eve", NotAuthorized, "retry"),
            ("r", "ops", InvalidInput, "past its deadline"),
        ]:
            with pytest.raises(error, match=why):
                rt.retry(id, by=by)
        assert "cannot be retried" in rt.attention("r")[0].next_step


def test_a_turn_that_its_conversation_has_taken_cannot_be_retried(rt, shop):
    turn = rt.conversation(scripted([LOOK], shop.flaky()), "chat").chat("Go")
    with pytest.raises(InvalidInput, match="send it a message"):
        rt.retry(turn.id, by="ops")
    assert ("send that a message" in turn.next_step, turn.may_retry) == (True, False)


def test_a_retry_that_races_with_the_taking_of_a_turn_loses(store, shop, monkeypatch):
    append, refusals = store.append, []

    def retry_first(appends):
        if b"consume" in appends[0].commit and not refusals:
            with pytest.raises(InvalidInput, match="send that a message") as refusal:
                operator.retry(operator.runs()[0].id, by="ops")
            refusals.append(refusal)
        return append(appends)

    with Runtime(store) as operator, Runtime(FaultyStore(store, {})) as rt:
        monkeypatch.setattr(store, "append", retry_first)
        turn = rt.conversation(scripted([LOOK], shop.flaky())).chat("Go")
        assert (turn.status, rt.get(turn.id), len(refusals)) == ("failed", turn, 1)


def test_a_session_keeps_a_failed_turn_and_goes_on_with_it(rt, shop):
    agent = scripted([PAY, LOOK, "done"], shop.pay, shop.flaky())
    session = rt.session(participants=[agent, "ann"])
    (failed,), (again,) = session.run_agents(), session.run_agents()
    assert "run_agents" in rt.attention()[0].next_step
    shop.is_mended = True
    (run,) = session.run_agents()
    assert (failed.id, again.id, session.get().usage) == (run.id, run.id, run.usage)
    assert (run.output, shop.paid, session.get().current) == ("done", [1], "ann")


def test_a_turn_that_starts_afresh_repeats_no_write_even_if_a_worker_goes_on_with_it(store, shop):
    def model(request):
        if "earlier try" in request.messages[0].text:
            shop.check(ModelError)
        return LOOK if request.step else PAY

    agent = Agent("a", FunctionModel(model), tools=[shop.pay, shop.flaky()])
    with Runtime(store, agents=[agent]) as rt:
        session = rt.session(participants=[agent, "ann"])
        rt.cancel(session.run_agents()[0].id, by="ops")
        run = shop.retry(rt, session.run_agents()[0])
        assert (run.reason, shop.paid) == ("approval", [1])


def test_the_default_retries_of_a_read_outlast_a_blip_of_two_seconds():
    with TestClock() as clock, Runtime(MemoryStore(clock=clock)) as rt:
        back = []

        @tool(effect="read")
        def look():
            back.append(clock() + 2000)
            if clock() < back[0]:
                raise ConnectionError

        assert rt.run(Agent("a", ScriptedModel([LOOK, "ok"]), tools=[look]), "Go").output == "ok"


def test_a_step_that_was_cancelled_is_no_failure_to_collect(rt, shop):
    gated = tool(lambda: "ok", name="gated", approval=True)
    fan = Parallel("outer", [Parallel("inner", [gated], on_error="collect"), shop.flaky()])
    run = shop.retry(rt, rt.run(fan, "Go"))
    assert [each.tool for each in run.pending] == ["gated"]


def test_the_advice_to_retry_mentions_a_deadline(rt, shop):
    agent = scripted([ToolCall("look")], shop.flaky())
    run = rt.run(agent, "Go", deadline=datetime.now(UTC) + timedelta(hours=1))
    with pytest.raises(RunError, match="before its deadline"):
        _ = run.output


def test_a_model_that_writes_and_was_cut_off_is_not_asked_again_without_a_person(rt, bank):
    def model(request):
        bank.append("acted")
        return ModelResponse("Half a", finish="length")

    run = rt.run(Agent("a", FunctionModel(model, effect="write")), "Go")
    assert (run.status, rt.retry(run.id, by="ops").status) == ("failed", "ready")
    assert (rt.resume(run.id).status, bank) == ("uncertain", ["acted"])
