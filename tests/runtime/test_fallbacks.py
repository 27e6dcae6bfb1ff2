import asyncio

import pytest

from exagent import Agent, Budget, ModelError, ModelUnavailable, Price, ToolCall, UnknownPrice
from exagent.testing import FunctionModel

CHEAP = Price(1, 1)


def model(name, asked, *errors, price=CHEAP):
    errors = list(errors)

    def reply(request):
        asked.append(name)
        if errors:
            raise errors.pop(0)
        return name if request.step else ToolCall("missing")

    made = FunctionModel(reply, name=name, price=price)
    made.retries = 1
    return made


def test_each_model_gets_its_retries_and_each_step_starts_with_the_first(rt):
    asked, down = [], ModelUnavailable("down")
    models = [model("a", asked, down, OSError()), model("b", asked, down), model("c", asked)]
    run = rt.run(Agent("x", models[0], fallbacks=models[1:]), "Go", id="r")
    assert (run.output, asked) == ("a", ["a", "a", "b", "b", "a"])
    assert [e.data["model"] for e in rt.events("r") if e.type == "prompt"] == asked


def test_a_refused_request_goes_to_no_other_model(rt):
    asked = []
    run = rt.run(
        Agent("x", model("a", asked, ModelError("bad")), fallbacks=[model("b", asked)]), "Go"
    )
    assert (run.reason, asked) == ("model_error", ["a"])


def test_when_all_are_down_a_resume_starts_over(rt):
    asked, no_key = [], ModelUnavailable("no key", transient=False)
    agent = Agent("x", model("a", asked, no_key), fallbacks=[model("b", asked, no_key)])
    assert (rt.run(agent, "Go", id="r").reason, asked) == ("model_unavailable", ["a", "b"])
    assert rt.resume("r").output == "a"


def test_a_fallback_is_admitted_at_its_own_price(rt):
    def agent(price):
        first = model("a", asked, ModelUnavailable("no key", transient=False))
        return Agent("x", first, fallbacks=[model("b", asked, price=price)])

    asked = []
    run = rt.run(agent(Price(10**6, 10**6)), "Go", budget=Budget(usd=1))
    assert (run.reason, asked) == ("cost_budget", ["a"])
    with pytest.raises(UnknownPrice, match="'b'"):
        rt.run(agent(None), "Go", budget=Budget(usd=1))


def test_a_fallback_that_refuses_leaves_the_run_resumable(rt):
    asked, down, refusal = (
        [],
        ModelUnavailable("down", retry_after=100),
        ModelError("unknown model"),
    )
    fallbacks = [model("b", asked, refusal), model("c", asked, refusal)]
    run = rt.run(Agent("x", model("a", asked, down), fallbacks=fallbacks), "Go", id="r")
    assert (run.reason, asked, "alarm" in rt.events("r")[-1].data) == (
        "model_unavailable",
        ["a", "b", "c"],
        True,
    )


def test_a_model_that_never_finishes_is_an_outage(rt):
    async def trickle(request):
        await asyncio.Event().wait()

    slow = FunctionModel(trickle)
    slow.timeout, slow.retries = 0.01, 0
    run = rt.run(Agent("x", slow), "Go")
    assert (run.reason, run.usage.accuracy) == ("model_unavailable", "unknown")


def test_a_forced_tool_choice_holds_for_the_first_step_only(rt):
    def obey(request):
        return ToolCall("missing") if request.settings.get("tool_choice") else "done"

    run = rt.run(Agent("x", FunctionModel(obey), settings={"tool_choice": "required"}), "Go")
    assert (run.output, run.usage.steps) == ("done", 2)
