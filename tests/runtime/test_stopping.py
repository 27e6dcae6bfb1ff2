"""Verification, the terminal order, and the reasons for which a run waits."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from exagent import (
    NOT_DONE,
    Agent,
    Budget,
    DefinitionError,
    Done,
    Impossible,
    ModelResponse,
    ModelRetry,
    ModelUnavailable,
    NeedsHuman,
    Runtime,
    SafetyViolation,
    ToolCall,
    Usage,
    tool,
)
from exagent.testing import FunctionModel
from tests.support import scripted, statuses


def test_a_verifier_sends_the_model_back_and_its_evidence_is_stored(rt):
    def verify(output):
        if output != "right":
            raise ModelRetry("The ledger disagrees.")
        return {"rows": 1}

    run = rt.run(scripted(["wrong", "right"], verify=verify), "go")
    assert (run.output, run.nodes[0].evidence) == ("right", {"rows": 1})
    assert run.messages[2].content == "The ledger disagrees."
    assert rt.run(scripted(["wrong"] * 4, verify=verify), "go").usage.steps == 3


@pytest.mark.parametrize(
    ("verify", "reason"),
    [(lambda: False, "invalid_output"), (lambda: 1 / 0, "verify_error")],
)
def test_a_verifier_that_does_not_accept_is_never_a_success(rt, verify, reason):
    assert rt.run(scripted(["done"] * 3, verify=verify), "go").reason == reason


def test_a_verifier_that_asked_runs_again_with_the_answer(rt):
    async def verify(ctx):
        if not ctx.answers:
            raise NeedsHuman("Is it right?")
        if ctx.answers[-1] != "yes":
            raise Impossible("It is not.")
        return True

    for answer, status in [("yes", "succeeded"), ("no", "failed")]:
        run = rt.run(scripted(["done"], verify=verify), "go")
        rt.answer(run.pending[0].id, answer, by="ops")
        assert rt.resume(run.id).status == status


def test_an_empty_reply_is_sent_back(rt):
    assert rt.run(scripted(["", " \n", "done"]), "go").output == "done"
    assert rt.run(scripted([""] * 3), "go").reason == "invalid_output"


@pytest.mark.parametrize("finish", ["length", "filter", "dropped"])
def test_a_response_that_was_cut_off_runs_no_tool(rt, finish):
    called = []
    cut = ModelResponse("almost", (ToolCall("act"),), finish)
    run = rt.run(scripted([cut], tool(lambda: called.append(1), name="act")), "go")
    assert (run.status, run.reason, called) == ("failed", "cut_off", [])


def test_a_script_that_runs_out_fails(rt):
    assert "ran out" in rt.run(scripted([]), "go").detail


def test_the_same_calls_with_the_same_results_stop_the_run_until_it_is_resumed(rt):
    agent = scripted(
        [ToolCall("poll")] * 7 + ["done"], tool(lambda: "pending", name="poll", effect="read")
    )
    run = rt.run(agent, "go")
    assert (run.status, run.reason, run.usage.tool_calls) == ("needs_human", "no_progress", 5)
    assert rt.resume(run.id).output == "done"
    counter = tool(lambda: next(numbers), name="poll", effect="read")
    numbers = iter(range(7))
    assert rt.run(scripted([ToolCall("poll")] * 7 + ["done"], counter), "go").output == "done"


@pytest.mark.parametrize("outage", [{"transient": False}, {"retry_after": 10 * 86400}])
def test_an_unavailable_model_stops_the_run_uncharged(rt, outage):
    replies = [ModelUnavailable("down", **outage), "done"]

    def model(request):
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    run = rt.run(Agent("a", FunctionModel(model)), "go")
    assert (run.status, run.reason, run.usage.tokens) == ("needs_human", "model_unavailable", 0)
    assert rt.resume(run.id).output == "done"


@pytest.mark.parametrize(("outcome", "output"), [(NOT_DONE, "second"), (Done("found"), "found")])
def test_a_model_that_writes_is_not_asked_again_unless_a_person_says_so(rt, outcome, output):
    replies = iter([lambda: 1 / 0, lambda: "second"])
    run = rt.run(Agent("a", FunctionModel(lambda _: next(replies)(), effect="write")), "go")
    assert (run.status, run.pending[0].tool) == ("uncertain", None)
    rt.resolve(run.pending[0].id, outcome, by="ops")
    assert rt.resume(run.id).output == output


def test_success_wins_over_a_budget_that_ran_out_with_it(rt):
    reply = ModelResponse("done", usage=Usage(input_tokens=5000, output_tokens=1))
    run = rt.run(scripted([reply]), "go", budget=Budget(tokens=1000))
    assert (run.output, run.usage.tokens) == ("done", 5001)


def test_a_cancel_wins_over_success_and_over_a_safety_violation(rt):
    def cancel_then(ending):
        def model(request):
            rt.cancel(request.messages[0].content, by="ops", reason="Wrong ticket.")
            return ending()

        return Agent("a", FunctionModel(model))

    def unsafe():
        raise SafetyViolation

    for id, ending in [("one", lambda: "done"), ("two", unsafe)]:
        run = rt.run(cancel_then(ending), id, id=id)
        assert (run.status, run.detail) == ("cancelled", "Cancelled by ops. Wrong ticket.")
        assert rt.resume(id) == rt.cancel(id, by="other") == run


def test_a_failure_wins_over_an_unknown_write_which_stays_pending(rt):
    calls = [ToolCall("crash"), ToolCall("give_up")]

    @tool(concurrent=True)
    def give_up():
        raise Impossible

    run = rt.run(scripted([calls], tool(lambda: 1 / 0, name="crash", concurrent=True), give_up), "")
    assert (run.reason, statuses(run)) == ("impossible", ["unknown", "failed"])
    assert rt.resolve(run.pending[0].id, Done(), by="ops").status == "failed"
    assert rt.pending() == []


def test_a_deadline_lets_the_call_in_flight_finish_and_starts_no_other(rt):
    deadline = datetime.now(UTC) + timedelta(seconds=1)

    async def act():
        while datetime.now(UTC) < deadline + timedelta(milliseconds=2):
            await asyncio.sleep(0.01)

    run = rt.run(scripted([[ToolCall("act")] * 2], act), "go", deadline=deadline)
    assert (run.reason, statuses(run)) == ("deadline", ["succeeded", "not_executed"])
    run = rt.run(scripted(["done"]), "go", deadline=timedelta(seconds=-1))
    assert (run.status, run.usage.steps) == ("cancelled", 0)


@pytest.mark.parametrize("found", [None, False, 0, "", [], {}, iter(())])
def test_a_verifier_that_finds_nothing_rejects(found):
    with Runtime() as rt:
        assert rt.run(scripted(["done"] * 3, verify=lambda: found), "go").reason == "invalid_output"


def test_a_verifier_that_never_returns_a_value_is_refused():
    def verify(output):
        if not output:
            raise Impossible

    with pytest.raises(DefinitionError, match="return True"):
        scripted([], verify=verify)
