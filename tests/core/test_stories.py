"""Short stories of one run, told in observations and events. Read them beside docs/core.md."""

import pytest

from exagent import MayStillLand, ModelRetry
from exagent.core import (
    Amount,
    Approve,
    CallModel,
    CallReconciler,
    CallTool,
    CallVerifier,
    Cancel,
    Child,
    Crashed,
    Extend,
    Finished,
    IllegalEvent,
    Landed,
    ModelResponse,
    NotFoundDone,
    NotLanded,
    NotStarted,
    Refused,
    Release,
    Report,
    Responded,
    Returned,
    Spawn,
    ToolCall,
    ToolPolicy,
    Validate,
    Validated,
    Validation,
    Wake,
    events,
    reduce,
)
from exagent.core.read.advice import next_step
from tests.core.driver import Driver

PAY = ToolPolicy(contract="v1")
GATED = ToolPolicy(contract="v1", gated=True)


def test_an_outcome_shares_its_commit_with_the_next_intent():
    driver = Driver(pay=PAY)
    assert [type(work) for work in driver.work] == [CallModel]

    assert driver.model_calls("pay", cents=5) == ["Outcome", "Checked", "Intent"]
    (work,) = driver.work
    assert (type(work), work.args, driver.phase) == (CallTool, {"cents": 5}, "in_flight")

    assert driver.finish(Returned("receipt")) == ["Outcome", "ModelIntent"]
    assert driver.model_says("Paid.") == ["Outcome", "Succeeded", "Stopped"]
    assert driver.run.output == "Paid."


def test_a_gated_call_stops_the_run_and_a_later_owner_makes_it():
    driver = Driver(pay=GATED)
    assert driver.model_calls("pay", cents=5) == ["Outcome", "Checked", "Raised", "Stopped"]
    assert (driver.run.status, driver.phase, driver.work) == ("needs_human", "asking", [])

    assert driver.decide(Approve()) == ["Decided", "Stopped"]
    assert (driver.run.status, driver.work) == ("ready", [])  # A guest starts no work.

    assert driver.claim() == ["Claimed", "Intent"]


def test_an_approval_does_not_cover_a_tool_that_has_changed():
    driver = Driver(pay=GATED)
    driver.model_calls("pay", cents=5)
    driver.decide(Approve())

    driver.deploy(pay=ToolPolicy(contract="v2", gated=True))
    assert driver.claim() == ["Claimed", "Checked", "Raised", "Stopped"]


def test_a_call_that_a_deploy_makes_invalid_waits_for_its_approver_until_it_is_valid_again():
    def refuse(args):
        raise ModelRetry("cents is now amount")

    driver = Driver(pay=GATED)
    driver.model_calls("pay", cents=5)
    driver.deploy(pay=ToolPolicy(contract="v2", gated=True, validate=refuse))
    driver.claim()
    assert "cents is now amount" in driver.run.pending[0].detail
    assert driver.claim() == []  # Looking again finds nothing new, and so stores nothing.

    driver.deploy(pay=GATED)
    driver.claim()
    driver.decide(Approve())
    assert driver.claim() == ["Claimed", "Intent"]


def test_a_call_that_is_edited_beside_a_write_in_flight_is_judged_only_after_that_write():
    def judge():
        (work,) = driver.work
        calls = tuple(Validation(c.job, c.call.args, c.call.args, gated=True) for c in work.calls)
        return driver.observe(Validated, node=work.node, token=work.token, calls=calls)

    driver = Driver(pay=PAY, refund=ToolPolicy(contract="v1", validate=None, judges=True))
    calls = (ToolCall("pay"), ToolCall("refund", {"cents": 5}))
    driver.finish(Responded(ModelResponse(calls=calls)), Amount(steps=1))
    assert judge() == ["Checked", "Raised", "Intent"]
    (paying,) = driver.work
    driver.decide(Approve({"cents": 1}))
    assert (driver.observe(Wake), driver.work) == ([], [])

    driver.observe(Finished, job=paying.job, attempt=paying.attempt, result=Returned("receipt"))
    assert [type(work) for work in driver.work] == [Validate]
    assert (judge(), driver.work[0].args) == (["Checked", "Intent"], {"cents": 1})


def test_a_write_whose_owner_died_is_unknown_and_is_not_repeated():
    driver = Driver(pay=PAY)
    driver.model_calls("pay")

    assert driver.claim(dead=frozenset({"first"})) == ["Recovered", "Outcome", "Raised", "Stopped"]
    assert (driver.run.status, driver.phase, driver.work) == ("uncertain", "unknown", [])

    driver.decide(Landed("receipt"))
    assert driver.claim() == ["Claimed", "ModelIntent"]


def test_finding_nothing_proves_nothing_while_the_old_owner_may_live():
    driver = Driver(pay=PAY)
    driver.model_calls("pay")
    (work,) = driver.work
    driver.claim()  # The lease has ended, but nothing proves that the process has.
    with pytest.raises(MayStillLand):
        driver.decide(NotLanded())

    late = Finished(at=(0, 0), job=work.job, attempt=work.attempt, result=Returned("receipt"))
    assert driver.observe(Report, owner="first", finished=late) == ["Late", "Stopped"]
    assert (driver.run.status, driver.run.pending) == ("ready", ())


@pytest.mark.parametrize(
    ("result", "then", "status"),
    [
        (NotStarted(), ["Intent"], None),
        (Refused("retry", "declined"), ["Closed", "ModelIntent"], "validation_error"),
        (Refused("failed", "declined"), ["Closed", "Failed", "Stopped"], "failed"),
    ],
)
def test_late_news_that_a_write_changed_nothing_counts_as_if_it_were_on_time(result, then, status):
    driver = Driver(pay=PAY)
    driver.model_calls("pay")
    (work,) = driver.work
    driver.claim()
    late = Finished(at=(0, 0), job=work.job, attempt=work.attempt, result=result)
    driver.observe(Report, owner="first", finished=late)
    assert driver.claim() == ["Claimed", *then]
    if status:
        told = driver.run.messages[-1]
        assert (told.status, told.content) == (status, "declined")


@pytest.mark.parametrize(
    ("verdict", "result"),
    [(NotLanded(force=True), Returned("receipt")), (Landed("receipt"), Refused("failed", "no"))],
)
def test_late_news_that_contradicts_a_person_is_raised_once_however_often_it_comes(verdict, result):
    driver = Driver(pay=PAY)
    driver.model_calls("pay")
    (work,) = driver.work
    driver.claim()
    driver.decide(verdict)

    late = Finished(at=(0, 0), job=work.job, attempt=work.attempt, result=result)
    assert driver.observe(Report, owner="first", finished=late)[:2] == ["Late", "Raised"]
    assert driver.observe(Report, owner="first", finished=late) == []
    assert [request.kind for request in driver.run.pending] == ["uncertain"]


def test_a_reconciler_is_believed_only_after_settle():
    driver = Driver(pay=ToolPolicy(contract="v1", settle_ms=1000))
    driver.model_calls("pay")
    driver.finish(Crashed("connection reset", ended=True))
    assert [type(work) for work in driver.work] == [CallReconciler]
    driver.finish(NotFoundDone())
    assert (driver.run.status, driver.state.alarm) == ("uncertain", 1001)

    driver.now = driver.state.alarm
    assert driver.claim() == ["Claimed", "ReconcileIntent"]
    assert driver.finish(NotFoundDone()) == ["Outcome", "Intent"]


def test_a_read_that_crashes_is_retried_at_an_alarm():
    driver = Driver(look=ToolPolicy(contract="v1", effect="read"))
    driver.model_calls("look")
    assert driver.finish(Crashed("timeout", ended=True)) == ["Outcome"]
    assert (driver.run.status, driver.phase, driver.alarm) == ("running", "idle", 100)

    driver.now = driver.alarm
    assert driver.observe(Wake) == ["Intent"]


def test_a_verifier_that_crashes_is_retried_after_a_wait_that_doubles():
    driver = Driver(options={"verifies": True})
    driver.model_says("Done.")
    for alarm in (100, 300):
        assert driver.finish(Crashed("timeout", ended=True)) == ["Outcome"]
        driver.now = alarm - 1
        assert (driver.observe(Wake), driver.alarm) == ([], alarm)

        driver.now = alarm
        assert driver.observe(Wake) == ["Intent"]
        assert [type(work) for work in driver.work] == [CallVerifier]


def test_what_the_budget_cannot_cover_gets_no_intent():
    driver = Driver(limits={"effects": 0}, pay=PAY)
    assert driver.model_calls("pay") == ["Outcome", "Checked", "Stopped"]
    assert (driver.run.status, driver.run.reason) == ("exhausted", "effect_budget")

    driver.observe(Extend, limits={"effects": 1}, by="ops")
    assert driver.claim() == ["Claimed", "Intent"]


def test_a_cancel_waits_for_the_write_in_flight():
    driver = Driver(pay=PAY)
    driver.model_calls("pay")
    (work,) = driver.work
    assert driver.observe(Cancel, by="ops") == ["Halted"]
    assert driver.run.status == "running"

    paid = {"job": work.job, "attempt": work.attempt, "result": Returned("receipt")}
    assert driver.observe(Finished, **paid) == ["Outcome", "Stopped"]
    assert (driver.run.status, driver.run.messages[-1].content) == ("cancelled", "receipt")


def test_a_run_that_is_halting_can_only_go_from_failing_to_being_cancelled():
    driver = Driver(pay=ToolPolicy(contract="v1", concurrent=True))
    calls = (ToolCall("pay", {"cents": 1}), ToolCall("pay", {"cents": 2}))
    driver.finish(Responded(ModelResponse(calls=calls)), Amount(steps=1))
    unsafe, other = ({"job": work.job, "attempt": work.attempt} for work in driver.work)
    assert "Halted" in driver.observe(Finished, **unsafe, result=Refused("unsafe", "no"))
    failing = driver.state
    assert driver.observe(Cancel, by="ops") == ["Halted"]
    for state, status in [
        (failing, "failed"),
        (driver.state, "failed"),
        (driver.state, "cancelled"),
    ]:
        with pytest.raises(IllegalEvent, match="already halted"):
            reduce(state, events.Halted(status, "again", ""))

    driver.observe(Finished, **other, result=Returned("receipt"))
    assert driver.run.status == "cancelled"


def report_late(driver, work, result):
    late = Finished(at=(0, 0), job=work.job, attempt=work.attempt, result=result)
    return driver.observe(Report, owner="first", finished=late)


def test_a_late_result_that_reports_no_cost_adds_none():
    driver = Driver(pay=ToolPolicy(contract="v1", max_picodollars=7))
    driver.model_calls("pay")
    (work,) = driver.work
    driver.claim()
    report_late(driver, work, Returned("receipt"))
    assert driver.state.root.spent.picodollars == 7


def test_a_write_that_fails_late_has_failed_although_a_reconciler_has_looked_since():
    driver = Driver(pay=ToolPolicy(contract="v1", settle_ms=1000))
    driver.model_calls("pay")
    (work,) = driver.work
    driver.claim()
    driver.finish(NotFoundDone())
    report_late(driver, work, Refused("failed", "declined"))
    assert driver.claim() == ["Claimed", "Closed", "Failed", "Stopped"]


def test_one_attempt_of_an_idempotent_call_may_fail_although_the_call_has_landed():
    driver = Driver(put=ToolPolicy(contract="v1", effect="idempotent", retries=0))
    driver.model_calls("put")
    (work,) = driver.work
    driver.finish(Crashed("timeout", ended=False))
    driver.decide(Landed("receipt"))
    assert "Raised" not in report_late(driver, work, Refused("failed", "no"))
    assert driver.run.pending == ()


def test_a_read_starts_beside_a_write_that_must_wait_for_an_overdue_attempt():
    driver = Driver(
        put=ToolPolicy(contract="v1", effect="idempotent"),
        pay=ToolPolicy(contract="v1", concurrent=True),
        look=ToolPolicy(contract="v1", effect="read", concurrent=True),
    )
    driver.model_calls("put")
    driver.finish(Crashed("timeout", ended=False))
    driver.now = driver.alarm
    driver.observe(Wake)
    driver.finish(Returned("done"))
    response = ModelResponse(calls=(ToolCall("pay"), ToolCall("look")))
    driver.finish(Responded(response), Amount(steps=1))
    assert [work.effect for work in driver.work] == ["read"]


def test_a_run_that_is_ready_stays_so_until_an_owner_has_looked_at_it():
    driver = Driver({"steps": 5}, pay=ToolPolicy(contract="v1", settle_ms=1000))
    driver.model_calls("pay")
    driver.finish(Crashed("connection reset", ended=True))
    driver.finish(NotFoundDone())
    assert driver.claim() == ["Claimed", "ReconcileIntent"]
    driver.observe(Release, owner=driver.state.owner)
    assert driver.observe(Extend, limits={"steps": 9}, by="ops") == ["Extended"]
    assert (driver.run.status, len(driver.run.pending)) == ("ready", 1)


def test_a_call_that_was_overtaken_while_it_was_judged_is_judged_once_more():
    def judge(**changed):
        (work,) = driver.work
        calls = tuple(Validation(c.job, c.call.args, c.call.args, gated=True) for c in work.calls)
        driver.observe(Validated, node=work.node, token=work.token._replace(**changed), calls=calls)

    driver = Driver(pay=ToolPolicy(contract="v1", validate=None, judges=True))
    driver.model_calls("pay")
    judge(changes=-1)
    driver.decide(Approve())
    driver.claim()
    judge()
    assert [type(work) for work in driver.work] == [CallTool]


def test_the_advice_for_a_stop_that_has_no_request_is_to_fix_its_cause():
    driver = Driver()
    while driver.run.status == "running":
        driver.claim()
    assert driver.run.reason == "crash_loop"
    assert next_step(driver.state) == "Fix the cause, then resume it."


def test_the_time_that_a_dead_owner_spent_waiting_is_not_counted():
    driver = Driver(nap=ToolPolicy(contract="v1", effect="read"))
    driver.model_calls("nap")
    (work,) = driver.work
    input = {"signal": None, "ms": 500, "after": None}
    child = Child("nap", ("wait", "sleep"), "", input, in_place=True)
    driver.observe(Spawn, job=work.job, attempt=work.attempt, children=(child,))
    driver.now = 400
    driver.claim(lease_end=400)
    assert driver.state.active_ms == 0


def test_the_late_result_of_a_tool_with_children_is_kept_if_it_fits():
    driver = Driver(nap=ToolPolicy(contract="v1", effect="idempotent", retries=0))
    driver.model_calls("nap")
    (work,) = driver.work
    child = Child("nap", ("wait", "sleep"), "", {"signal": None, "ms": 0, "after": None})
    driver.observe(Spawn, job=work.job, attempt=work.attempt, children=(child,))
    driver.claim()
    report_late(driver, work, Returned("rested"))
    assert driver.state.tool_job(work.job).result.content == "rested"
