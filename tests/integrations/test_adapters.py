"""What every adapter promises, with the framework's own client against a provider on loopback."""

import asyncio
import itertools
import json
from importlib import import_module
from typing import Annotated
from uuid import uuid4

import pydantic
import pytest

from exagent import (
    Budget,
    DefinitionError,
    Done,
    Pipeline,
    Price,
    Runtime,
    TextDelta,
    current_context,
)
from tests.integrations.peers import PEERS
from tests.support import ROOT
from tests.support.provider import error
from tests.support.wire import Say

PRICE = Price(1, 2)


class Receipt(pydantic.BaseModel):
    order: str
    cents: int


@pytest.fixture(params=PEERS)
def peer(request):
    return import_module(f"tests.integrations.peers.{request.param}")


@pytest.fixture
def rt():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture
def shop(peer, provider, bank):
    """Makes the durable agent, whose model is to give these replies."""

    def refund(order: str, cents: int = 5) -> str:
        """Refund an order."""
        bank.append((order, cents))
        if order == "broken":
            raise OSError("The line went dead.")
        return f"refunded {order}"

    async def lookup(order: str) -> dict:
        """Look an order up."""
        await asyncio.sleep(0)
        return {"order": order, "key": current_context().idempotency_key}

    def make(*replies, output=None, **tools):
        provider.replies += replies
        agent = peer.agent(provider.url, [refund, lookup], **{"output": output} if output else {})
        return peer.durable(agent, tools={"lookup": {"effect": "read"}} | tools, price=PRICE)

    return make


_ids = itertools.count()


def calls(*each):
    return Say(calls=tuple((f"call_{next(_ids)}", name, json.dumps(args)) for name, args in each))


def refund(order="A1"):
    return "refund", {"order": order}


def told(provider):
    """What the model has last read as the results of its calls."""
    return [m["content"] for m in provider.requests[-1]["messages"] if m["role"] == "tool"]


def cap_of(request):
    return request.get("max_completion_tokens") or request.get("max_tokens")


def test_an_approval_holds_across_a_stop_and_an_edit_is_what_runs(rt, shop, provider, bank):
    support = shop(calls(refund()), Say("Done."), refund={"approval": True})
    (request,) = rt.run(support, "Refund A1", id="r").pending
    assert (request.tool, request.args["order"], bank) == ("refund", "A1", [])
    rt.approve(request.id, by="ann", args={"cents": 3})
    run = rt.resume("r")
    assert (run.output, bank, len(provider.requests)) == ("Done.", [("A1", 3)], 2)
    assert all(words in told(provider)[0] for words in ("refunded A1", "ann changed"))
    assert (run.usage.steps, run.usage.tool_calls, run.usage.tokens) == (2, 1, 30)


def test_a_denial_reaches_the_model(rt, shop, provider, bank):
    run = rt.run(shop(calls(refund()), Say("Sorry."), refund={"approval": True}), "Refund A1")
    rt.deny(run.pending[0].id, by="ann", reason="Out of warranty.")
    assert (rt.resume(run.id).output, bank) == ("Sorry.", [])
    assert "Out of warranty." in told(provider)[0]


@pytest.fixture
def paying(peer, provider, bank):
    """Makes a durable agent whose model asks for 5 cents, as a model that has these fields."""

    def make(**fields):
        payment_type = pydantic.create_model("Payment", **fields)

        def pay(payment: payment_type, to: str) -> str:
            """Pay somebody."""
            bank.append(payment.model_dump())
            return "paid"

        agent = peer.agent(provider.url, [pay])
        return peer.durable(agent, tools={"pay": {"approval": True}}, price=PRICE)

    provider.replies += calls(("pay", {"payment": {"cents": 5}, "to": "bo"})), Say("Done.")
    return make


def test_a_default_that_was_shown_is_the_one_that_the_tool_gets(rt, paying, bank):
    fresh = Annotated[str, pydantic.Field(default_factory=lambda: uuid4().hex)]
    (request,) = rt.run(paying(cents=int, reference=fresh), "Pay", id="r").pending
    rt.approve(request.id, by="ann")
    assert (rt.resume("r").output, bank) == ("Done.", [request.args["payment"]])


def test_a_validator_that_changes_what_was_approved_asks_again(rt, paying, bank):
    rt.approve(rt.run(paying(cents=int), "Pay", id="r").pending[0].id, by="ann")
    support = paying(cents=Annotated[int, pydantic.AfterValidator(lambda cents: cents * 100)])
    (request,) = rt.run(support, "Pay", id="r").pending
    assert (request.args["payment"], bank) == ({"cents": 500}, [])
    rt.approve(request.id, by="ann")
    assert (rt.resume("r").output, bank) == ("Done.", [{"cents": 500}])


@pytest.mark.parametrize("spelling", [{"cents": "5"}, {"cents": 5.0}, {"why": "again"}])
def test_a_write_is_not_repeated_in_another_spelling(rt, shop, bank, spelling):
    again = "refund", {"order": "A1", **spelling}
    run = rt.run(shop(calls(refund()), calls(again), Say("Done.")), "Refund A1")
    assert (run.output, bank) == ("Done.", [("A1", 5)])


def test_a_wrong_call_goes_back_to_the_model_and_leaves_nothing_unknown(rt, shop, bank):
    wrong = "refund", {"order": "A1", "cents": "many"}
    run = rt.run(shop(calls(wrong), calls(refund()), Say("Done.")), "Refund A1")
    assert (run.output, bank) == ("Done.", [("A1", 5)])


def test_a_write_that_raises_stays_unknown(rt, shop, provider, bank):
    run = rt.run(shop(calls(refund("broken")), Say("Done.")), "Refund it")
    assert (run.status, len(provider.requests)) == ("uncertain", 1)
    rt.resolve(run.pending[0].id, Done("found in the books"), by="ann")
    assert (rt.resume(run.id).output, len(bank)) == ("Done.", 1)
    assert "found in the books" in told(provider)[0]


def test_a_model_that_repeats_a_write_is_told_and_then_needs_approval(rt, shop, provider, bank):
    run = rt.run(shop(calls(refund(), refund()), calls(refund())), "Refund A1")
    assert ("insists" in run.pending[0].detail, len(bank)) == (True, 1)
    assert sorted("Not run" in each for each in told(provider)) == [False, True]


def test_parallel_calls_are_asked_about_at_once(rt, shop, provider, bank):
    batch = calls(("lookup", {"order": "A1"}), refund("A1"), refund("B2"))
    run = rt.run(shop(batch, Say("Done."), refund={"approval": True}), "Refund both")
    assert sorted(request.args["order"] for request in run.pending) == ["A1", "B2"]
    for request in run.pending:
        rt.approve(request.id, by="ann")
    assert (rt.resume(run.id).output, sorted(bank)) == ("Done.", [("A1", 5), ("B2", 5)])
    lifetime = run.pending[0].id.partition("-")[0]
    assert lifetime in told(provider)[0]


def test_an_endless_loop_stops_inside_its_budget(rt, shop, provider):
    billed = []

    def endless(request):
        say = calls(("lookup", {"order": str(len(billed))}))
        say.usage = len(json.dumps(request)) // 4, min(cap_of(request), 1500)
        billed.append(say.usage[0] + 2 * say.usage[1])
        return say

    run = rt.run(shop(*[endless] * 9), "x" * 4000, budget=Budget(usd="0.02"))
    assert (run.status, run.reason) == ("exhausted", "cost_budget")
    # Counting the prompt's bytes again for each request would have stopped it much sooner.
    assert 17_500 < sum(billed) == run.usage.usd * 10**6 <= 20_000


def test_an_outage_stops_the_run_until_it_is_resumed(rt, shop):
    run = rt.run(shop(error(401, "Incorrect API key"), Say("Hello.")), "Hi")
    assert (run.reason, rt.resume(run.id).output) == ("model_unavailable", "Hello.")


def test_text_is_streamed(rt, shop):
    *events, last = rt.stream(shop(calls(refund()), Say("It is refunded.")), "Refund A1")
    texts = [each.text for each in events if isinstance(each, TextDelta)]
    assert ("".join(texts), len(texts) > 1) == (last.run.output, True)


def test_a_typed_output_keeps_its_type(rt, shop):
    def answer(request):
        args, own = {"order": "A1", "cents": 5}, {"refund", "lookup"}
        by_tool = [n for t in request["tools"] if (n := t["function"]["name"]) not in own]
        return calls((by_tool[0], args)) if by_tool else Say(json.dumps(args))

    run = rt.run(shop(answer, output=Receipt), "Refund A1")
    assert run.output == rt.get(run.id).output == Receipt(order="A1", cents=5)


def test_it_is_a_step_that_permissions_reach_into(rt, shop):
    flow = Pipeline("p", [shop(calls(refund()))], permissions={"refund": "ask"})
    assert [request.tool for request in rt.run(flow, "Refund A1").pending] == ["refund"]


def test_a_name_that_matches_no_tool_is_an_error(shop):
    with pytest.raises(DefinitionError, match="nearest is 'refund'"):
        shop(refnud={"approval": True})


APP = """
    import sys
    sys.path.insert(0, {root!r})
    from {module} import agent as make, durable

    def refund(order: str, note: str) -> str:
        "Refund an order."
        log(f"{{current_context().idempotency_key}} {{order}} {fee}")
        die_once()
        return "refunded"

    def find(ctx):
        return Done("found") if any(ctx.idempotency_key in each for each in ledger()) else NOT_DONE

    options = {{"approval": True, "reconcile": find}}
    agent = durable(make({url!r}, [refund]), tools={{"refund": options}})
"""


def test_a_kill_in_mid_payment_gives_one_payment_and_new_code_asks_again(app, peer, provider):
    def model(request):
        if any(message["role"] == "tool" for message in request["messages"]):
            return Say("Done.")
        return calls(("refund", {"order": "A1", "note": f"wording {len(provider.requests)}"}))

    def deploy(fee):
        app.deploy(APP.format(root=str(ROOT), module=peer.__name__, url=provider.url, fee=fee))

    provider.replies += [model] * 5
    deploy(fee=0)
    assert app.run() == "needs_human"
    app.operator.approve(app.request().id, by="ann")
    deploy(fee=1)
    assert (app.resume(), "has changed" in app.request().detail) == ("needs_human", True)
    app.operator.approve(app.request().id, by="ann")
    assert [app.resume(), app.resume()] == ["killed", "succeeded"]
    assert (app.get().output, len(app.ledger), len(provider.requests)) == ("Done.", 1, 2)
    assert "found" in told(provider)[0]
