"""The published pieces, under a small framework that is made of nothing else."""

import asyncio
import json
from contextvars import ContextVar

import pytest

from exagent import (
    NOT_DONE,
    Budget,
    DefinitionError,
    Done,
    ModelResponse,
    Price,
    TextDelta,
    Usage,
    current_context,
    workflow,
)
from exagent.adapters import ModelInfo, ModelSteps, ToolStep, ToolTable, agent_workflow

SCHEMA = {"properties": {"order": {"type": "string"}, "cents": {"type": "integer", "default": 5}}}
FRAMEWORK = ContextVar("framework")


class Shop:
    """Each of the model's replies is a text, or a list of calls."""

    def __init__(self, replies, model=None, **options):
        self.replies, self.requests, self.told, self.paid = replies, [], [], []
        self.model, self.faults = model or ModelInfo("small", Price(1, 2), overhead_tokens=0), []
        self.table = ToolTable(options)
        self.table.check_names([self.step(name).spec.name for name in ("pay", "look")])
        self.agent = agent_workflow(self.loop, "the shop", self.table)

    def step(self, name):
        return self.table.step(name, getattr(self, name), SCHEMA)

    async def pay(self, args):
        self.paid.append(args)
        await asyncio.sleep(0.01)
        if self.faults:
            raise self.faults.pop()
        self.paid[-1] = args | {"done": True}
        return f"paid {args['order']}"

    async def look(self, args):
        return [FRAMEWORK.get(), len(self.paid), bool(current_context().idempotency_key)]

    async def loop(self, ctx, prompt):
        FRAMEWORK.set("set by the loop")
        steps, messages, self.told = ModelSteps(ctx), [prompt], []

        async def send(request):
            self.requests.append(request)
            reply = self.replies[min(len(messages) // 2, len(self.replies) - 1)]
            reply = reply(request) if callable(reply) else reply
            if isinstance(reply, ModelResponse):
                return reply
            usage = Usage(input_tokens=len(json.dumps(messages)) // 4 + 1, output_tokens=10)
            return ModelResponse(reply if type(reply) is str else "", native=reply, usage=usage)

        while (
            type(reply := (await steps.request("shop", self.model, messages, send)).native) is list
        ):
            calls = (self.step(name).call(ctx, getattr(self, name), args) for name, args in reply)
            self.told += (results := await asyncio.gather(*calls))
            messages += [reply, [each.value for each in results]]
        return reply


def pay(order):
    return ["pay", {"order": order}]


def test_a_committed_response_is_not_asked_for_again_and_an_edit_is_told(rt):
    shop = Shop([[pay("A")], "Done."], pay={"approval": lambda cents: cents > 1})
    (request,) = rt.run(shop.agent, "go", id="r").pending
    assert (request.tool, request.args) == ("pay", {"order": "A", "cents": 5})
    rt.approve(request.id, by="ann", args={"cents": 3})
    run = rt.resume("r")
    assert (run.output, len(shop.requests), run.usage.steps) == ("Done.", 2, 2)
    assert shop.paid == [{"order": "A", "cents": 3, "done": True}]
    assert (shop.told[0].value, "ann changed" in shop.told[0].note) == ("paid A", True)


def test_a_request_draws_on_the_account_of_its_model(rt):
    shop = Shop([[pay("A")], "Done."], ModelInfo("small", account="provider"))
    rt.set_account("provider", Budget(steps=1), by="ops")
    assert (rt.run(shop.agent, "go").reason, len(shop.requests)) == ("account_budget", 1)


def test_a_batch_is_asked_about_at_once_and_runs_in_order(rt):
    options = {"pay": {"approval": True}, "look": {"effect": "read"}}
    shop = Shop([[["look", {}], pay("A"), pay("B"), ["look", {"order": "B"}]], "Done."], **options)
    first, second = rt.run(shop.agent, "go", id="r").pending
    assert (rt.approve(second.id, by="ann").status, rt.resume("r").status) == ("needs_human",) * 2
    rt.deny(first.id, by="ann", reason="No.")
    assert (rt.resume("r").output, [each["order"] for each in shop.paid]) == ("Done.", ["B"])
    assert [(each.status, each.value) for each in shop.told] == [
        ("succeeded", ["set by the loop", 0, True]),
        ("denied", "ann denied this call: No."),
        ("succeeded", "paid B"),
        ("succeeded", ["set by the loop", 1, True]),
    ]


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_repeated_write_is_refused_and_then_needs_approval(rt, concurrent):
    shop = Shop([[pay("A")] * 3, [pay("A")], "Done."], pay={"concurrent": concurrent})
    run = rt.run(shop.agent, "go")
    assert [each.status for each in shop.told] == ["succeeded", "not_executed", "not_executed"]
    assert (shop.told[1].value.endswith("paid A"), len(shop.paid)) == (True, 1)
    assert "the model insists" in run.pending[0].detail
    rt.approve(run.pending[0].id, by="ann")
    assert (rt.resume(run.id).output, len(shop.paid)) == ("Done.", 2)


def test_a_write_may_be_made_again_after_another_or_if_it_is_repeatable(rt):
    shop = Shop([[pay("A")], [pay("B"), pay("A")], "Done."])
    dice = Shop([[pay("A")] * 2, "Done."], pay={"repeatable": True})
    assert [rt.run(each.agent, "go").output for each in (shop, dice)] == ["Done."] * 2
    assert (len(shop.paid), len(dice.paid)) == (3, 2)


@pytest.mark.parametrize(("finding", "payments"), [(Done("found"), 1), (NOT_DONE, 2)])
def test_a_write_that_raises_is_reconciled(rt, finding, payments):
    shop = Shop([[pay("A")], "Done."], pay={"reconcile": lambda order, cents: finding, "settle": 0})
    shop.faults.append(OSError())
    assert (rt.run(shop.agent, "go").output, len(shop.paid)) == ("Done.", payments)


def test_an_unknown_write_holds_up_the_calls_after_it(rt):
    shop = Shop([[pay("A"), pay("B")], "Done."])
    shop.faults.append(OSError())
    run = rt.run(shop.agent, "go")
    assert (run.status, rt.resume(run.id).status, len(shop.paid)) == ("uncertain", "uncertain", 1)
    rt.resolve(run.pending[0].id, Done("by hand"), by="ann")
    assert rt.resume(run.id).output == "Done."
    assert [each.value for each in shop.told] == ["by hand", "paid B"]


def test_an_endless_loop_stops_inside_its_budget_and_builds_on_the_last_count(rt):
    shop = Shop([[["look", {}]]], look={"effect": "read"})
    run = rt.run(shop.agent, "x" * 4000, budget=Budget(tokens=9000))
    assert (run.reason, run.usage.tokens <= 9000) == ("token_budget", True)
    first, *later = shop.requests
    assert (first.input_bound > 4000, first.input_bound + first.max_tokens) == (True, 9000)
    assert max(each.input_bound for each in later) < 1400
    assert len(later) == 7


def test_a_reply_that_our_cap_has_cut_off_is_asked_for_again_but_not_one_that_its_own_has(rt):
    def wordy(request):
        used = Usage(input_tokens=1, output_tokens=min(request.max_tokens, 500))
        finish = "length" if request.max_tokens < 500 else "stop"
        return ModelResponse(finish=finish, native=finish, usage=used)

    assert (
        rt.run(Shop([wordy]).agent, "go", id="r", budget=Budget(tokens=400)).status == "exhausted"
    )
    rt.extend("r", Budget(tokens=5000), by="ann")
    assert rt.resume("r").output == "stop"
    assert rt.run(Shop([wordy], ModelInfo("small", max_tokens=100)).agent, "go").output == "length"


class StatusError(Exception):
    def __init__(self, status_code, message):
        self.status_code, self.body = status_code, {"error": {"message": message}}


@pytest.mark.parametrize(
    ("error", "reason", "is_charged"),
    [
        (StatusError(401, "Incorrect API key"), "model_unavailable", False),
        (StatusError(400, "Bad request"), "model_error", False),
        (TimeoutError(), "model_unavailable", True),
    ],
)
def test_a_providers_error_means_what_it_means_to_an_agent(rt, error, reason, is_charged):
    def failing(_):
        raise RuntimeError("The framework's own error") from error

    run = rt.run(Shop([failing]).agent, "go")
    assert (run.reason, run.usage.tokens > 0) == (reason, is_charged)


def test_a_usd_budget_needs_a_price(rt):
    shop = Shop(["Done."], ModelInfo("small"))
    run = rt.run(shop.agent, "go", budget=Budget(usd=1))
    assert (run.status, "price of 'small'" in run.detail, shop.requests) == ("failed", True, [])


def test_text_is_streamed(rt):
    def talkative(request):
        request.emit.text("Do")
        request.emit.text("ne.")
        return "Done."

    events = rt.stream(Shop([talkative]).agent, "go")
    assert [each.text for each in events if isinstance(each, TextDelta)] == ["Do", "ne."]


def test_any_function_is_a_step_for_ctx_run(rt):
    step, paid = ToolStep("pay", source="version 1", approval=True), []

    @workflow
    async def twice(ctx):
        async def call(args):
            paid.append(args)

        for _ in range(2):
            await ctx.run(step.with_function(call), {"order": "A"})

    run = rt.run(twice, None)
    while run.pending:
        rt.approve(run.pending[0].id, by="ann")
        run = rt.resume(run.id)
    assert (run.status, paid) == ("succeeded", [{"order": "A"}] * 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pya": {}}, "The nearest is 'pay'"),
        ({"pay": {"aproval": True}}, "no option 'aproval'"),
        ({"pay": True}, "are a dict"),
        ({"pay": {"approval": None}}, "True, False, a function or an Approval"),
        ({"pay": {"settle": 3}}, "for `reconcile`"),
        ({"pay": {"reconcile": lambda ordre: 1}}, "takes 'ordre'"),
        ({"look": {"effect": "read", "reconcile": print}}, "nothing to reconcile"),
    ],
)
def test_mistakes_in_the_options_are_named(options, words):
    with pytest.raises(DefinitionError, match=words):
        Shop([], **options)
