import asyncio
import time
from decimal import Decimal

import pytest

from exagent import (
    Agent,
    Budget,
    Context,
    Hooks,
    InvalidInput,
    Map,
    ModelResponse,
    NeedsHuman,
    Price,
    ToolCall,
    ToolFailed,
    UnknownPrice,
    Usage,
    tool,
)
from exagent.core import Answer
from exagent.primitives import measure
from exagent.testing import FunctionModel
from tests.support import results, scripted


def looping(done, turns=10, effect="write", **options):
    """Each request takes 100 input and 20 output tokens, which cost $0.30."""

    def model(request):
        usage = Usage(input_tokens=100, output_tokens=20)
        if request.step == turns:
            return ModelResponse("done", usage=usage)
        return ModelResponse("", (ToolCall("act", {"n": request.step}),), usage=usage)

    def act(n: int):
        done.append(n)

    priced = FunctionModel(model, price=Price(input=1000, output=10_000))
    tools = [tool(act, effect=effect)]
    return Agent("a", priced, tools=tools, settings={"max_tokens": 20}, **options)


@pytest.mark.parametrize(
    ("field", "limit", "more", "reason"),
    [
        ("steps", 3, 11, "step_budget"),
        ("tool_calls", 3, 10, "effect_budget"),
        ("effects", 3, 10, "effect_budget"),
        ("tokens", 700, 2000, "token_budget"),
        ("usd", Decimal("1.50"), 9, "cost_budget"),
    ],
)
def test_a_run_stops_within_each_budget_and_goes_on_when_it_is_extended(
    rt, field, limit, more, reason
):
    done = []
    run = rt.run(looping(done), "go", budget=Budget(**{field: limit}))
    assert (run.status, run.reason) == ("exhausted", reason)
    assert 0 < getattr(run.usage, field) <= limit
    journal = rt.events(run.id)
    assert (rt.resume(run.id), rt.events(run.id)) == (run, journal)
    assert rt.extend(run.id, Budget(**{field: more}), by="ops").status == "ready"
    run = rt.resume(run.id)
    assert (done, run.usage.tokens, run.usage.usd) == (list(range(10)), 1320, Decimal("3.30"))


def test_reads_do_not_count_as_effects(rt):
    assert rt.run(looping([], effect="read"), "go", budget=Budget(effects=0)).output == "done"


def test_the_narrower_of_the_agents_and_the_runs_budget_applies(rt):
    agent = looping([], budget=Budget(steps=4))
    assert [rt.run(agent, "", budget=Budget(steps=n)).usage.steps for n in (2, 8)] == [2, 4]


def test_extending_steps_also_lifts_max_steps_but_a_deploy_does_not(rt):
    run = rt.run(looping([], max_steps=2), "go", id="r")
    assert (run.reason, rt.run(looping([]), "go", id="r").usage.steps) == ("step_budget", 2)
    rt.extend("r", Budget(steps=20), by="ops")
    assert rt.resume("r").output == "done"


def test_an_increment_is_refused_and_a_repeated_extension_is_harmless(rt):
    run = rt.run(looping([]), "go", budget=Budget(tokens=700))
    with pytest.raises(InvalidInput, match="new total, not an increment"):
        rt.extend(run.id, Budget(tokens=500), by="ops")
    assert rt.extend(run.id, Budget(tokens=900), by="a") == rt.extend(
        run.id, Budget(tokens=900), by="b"
    )


def test_settings_count_as_input(rt):
    agent = scripted(["done"], settings={"response_format": "x" * 5000})
    assert rt.run(agent, "go", budget=Budget(tokens=4000)).usage.steps == 0


def test_active_time_is_counted_and_waiting_for_a_person_is_not(rt):
    act = tool(lambda: time.sleep(0.3), name="act", approval=True)
    run = rt.run(scripted([ToolCall("act"), "done"], act), "go", budget=Budget(seconds=3600))
    time.sleep(0.05)
    assert rt.approve(run.pending[0].id, by="ops").usage.seconds == run.usage.seconds
    rt.extend(run.id, Budget(seconds=3600), by="ops")
    assert rt.resume(run.id).usage.seconds >= run.usage.seconds + 0.29
    act = tool(lambda: time.sleep(0.3), name="act")
    run = rt.run(scripted([ToolCall("act"), "done"], act), "go", budget=Budget(seconds=0.29))
    assert run.reason == "time_budget"


def test_the_cap_is_lowered_to_what_is_left_and_a_reply_cut_by_that_is_not_a_failure(rt):
    caps = []

    def model(request):
        caps.append(request.max_tokens)
        output = min(request.max_tokens, 2000)
        usage = Usage(input_tokens=10, output_tokens=output)
        return ModelResponse("text", finish="stop" if output == 2000 else "length", usage=usage)

    run = rt.run(Agent("a", FunctionModel(model)), "go", budget=Budget(tokens=1000))
    assert (run.reason, len(caps), run.usage.tokens <= 1000) == ("token_budget", 1, True)
    rt.extend(run.id, Budget(tokens=1500), by="ops")
    assert (rt.resume(run.id).reason, len(caps)) == ("token_budget", 1)
    rt.extend(run.id, Budget(tokens=20_000), by="ops")
    assert (rt.resume(run.id).output, caps[1]) == ("text", 8192)


def test_unknown_usage_is_charged_at_its_reservation_and_an_unknown_cost_is_not_zero(rt):
    usage = rt.run(scripted([ModelResponse("hi")], settings={"max_tokens": 99}), "go").usage
    assert (usage.accuracy, usage.output_tokens, usage.usd) == ("unknown", 99, None)
    assert rt.run(scripted(["hi"]), "go").usage.accuracy == "estimated"


def test_a_dollar_budget_needs_a_price_before_anything_is_stored_or_sent(rt):
    with pytest.raises(UnknownPrice, match="price="):
        rt.run(scripted(["done"]), "go", budget=Budget(usd=1))
    assert rt.runs() == []


def test_a_paid_tool_reserves_its_maximum_and_settles_at_its_charge(rt):
    @tool(max_usd="0.40")
    def search(ctx: Context, charge: str):
        if charge == "refuse":
            raise ToolFailed
        if charge:
            ctx.charge(charge)

    def cost(charge, limit=1):
        run = rt.call(search, {"charge": charge}, budget=Budget(usd=limit))
        return run.reason, str(run.usage.usd)

    assert cost("$0.10") == (None, "0.10")
    assert cost("") == (None, "0.40")
    assert cost("2") == (None, "2.00")
    assert cost("refuse") == ("tool_error", "0.00")
    assert cost("0.10", limit="0.39") == ("cost_budget", "0.00")


@pytest.mark.parametrize("budget", [Budget(concurrency=2), Budget(bytes=2_400_000)])
def test_work_that_does_not_fit_waits_for_open_reservations(rt, budget):
    running, most = set(), []

    @tool(effect="read")
    async def act(n: int):
        running.add(n)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(n)

    calls = [ToolCall("act", {"n": n}) for n in range(6)]
    assert rt.run(scripted([calls, "done"], act), "go", budget=budget).output == "done"
    assert max(most) == 2


@pytest.mark.parametrize("budget", [Budget(concurrency=2), Budget(bytes=2_400_000)])
def test_a_waiting_branch_starts_as_soon_as_there_is_room_and_not_when_all_is_quiet(rt, budget):
    ended, last_has_run = [], asyncio.Event()

    @tool(effect="read", timeout=10, retries=0)
    async def act(n: int):
        if n == 0:
            await last_has_run.wait()
        if n == 3:
            last_has_run.set()
        ended.append(n)

    rt.run(Map("m", act, concurrency=4), [0, 1, 2, 3], budget=budget)
    assert ended == [1, 2, 3, 0]


def test_fifty_concurrent_writes_fit_the_default_bytes(rt):
    everyone = asyncio.Barrier(50)
    act = tool(everyone.wait, name="act", concurrent=True, repeatable=True)
    assert rt.run(scripted([[ToolCall("act")] * 50, "done"], act), "go").output == "done"


@pytest.mark.parametrize(("size", "whole"), [(4096 - 3, True), (20_000, True), (70_000, False)])
def test_a_result_is_stored_whole_if_it_fits_its_slot_or_the_free_bytes(rt, size, whole):
    text = "x" * size  # CBOR puts three bytes before it.
    agent = scripted([ToolCall("act"), "done"], tool(lambda: text, name="act"))
    ((_, content),) = results(rt.run(agent, "go", budget=Budget(slot=4096, bytes=70_000)))
    assert (content == text) is whole


@pytest.mark.parametrize(
    ("beside", "is_kept"),
    [
        ({"receipt": "R7"}, True),
        ({"receipt": "R7", "omitted": "two lines"}, False),
        ({"receipt": "R" * 600}, False),
        ({f"line {n}": "R" * 400 for n in range(10)}, False),
    ],
)
def test_a_result_that_is_too_large_keeps_its_small_fields_if_they_fit_and_none_is_overwritten(
    rt, beside, is_kept
):
    act = tool(lambda: {"log": "x" * 70_000, **beside}, name="act")
    run = rt.run(
        scripted([ToolCall("act"), "done"], act), "go", budget=Budget(slot=4096, bytes=70_000)
    )
    ((_, content),) = results(run)
    if is_kept:
        assert (content.keys(), content["receipt"]) == ({"log", "receipt", "omitted"}, "R7")
    marker = content["log"] if is_kept else content
    assert (marker.keys(), marker["size"] > 70_000) == (
        {"omitted", "size", "digest", "head", "tail"},
        True,
    )


@pytest.mark.parametrize("source", ["a default", "a hook"])
@pytest.mark.parametrize(("size", "fits"), [(20_000, True), (70_000, False)])
def test_arguments_that_grow_too_large_to_store_are_refused_and_not_asked_about(
    rt, source, size, fits
):
    def act(text: str = "x" * size if source == "a default" else ""):
        pass

    hooks = Hooks(before_tool=lambda: {"text": "x" * size}) if source == "a hook" else None
    agent = scripted([ToolCall("act"), "done"], tool(act, approval=True), hooks=hooks)
    run = rt.run(agent, "go", budget=Budget(slot=4096, bytes=70_000))
    if fits:
        assert [len(each.args["text"]) for each in run.pending] == [size]
    else:
        ((status, content),) = results(run)
        assert (run.output, status) == ("done", "validation_error")
        assert "The arguments take 70" in content


@pytest.mark.parametrize(
    ("size", "has_free_bytes", "is_taken"),
    [(16_384, False, True), (16_385, False, False), (40_000, True, True), (40_001, True, False)],
)
def test_an_answer_must_fit_the_slot_and_needs_free_bytes_beyond_its_reserve(
    rt, size, has_free_bytes, is_taken
):
    def ask():
        raise NeedsHuman("What now?")

    run = rt.call(tool(ask, effect="read"), budget=Budget(slot=40_000))
    (request,) = run.pending
    if not has_free_bytes:
        rt.limit(run.id, Budget(bytes=1), by="ops")
    text = "x" * (size - measure(Answer("x" * 1000)) + 1000)
    if is_taken:
        rt.answer(request.id, text, by="ops")
    else:
        with pytest.raises(InvalidInput, match=f"takes {size} bytes"):
            rt.answer(request.id, text, by="ops")
    assert rt.pending() == ([] if is_taken else [request])


def test_a_run_out_of_bytes_can_still_be_cancelled_or_extended(rt):
    def start():
        run = rt.run(looping([], turns=40), "go", budget=Budget(bytes=50_000, slot=4096))
        assert (run.reason, run.usage.steps > 0) == ("byte_budget", True)
        return run.id

    assert rt.cancel(start(), by="x" * 256, reason="y" * 9999).status == "cancelled"
    id = start()
    rt.extend(id, Budget(bytes=10**6), by="ops")
    assert rt.resume(id).output == "done"
    with pytest.raises(InvalidInput, match="closing this run takes"):
        rt.run(scripted([]), "go", budget=Budget(bytes=100))
