"""Short stories of one run, told in observations and events. Read them beside docs/core.md."""

import pytest

from exagent import MayStillLand, ModelRetry
from exagent.core import (
    Approve,
    CallModel,
    CallReconciler,
    CallTool,
    Cancel,
    Crashed,
    Extend,
    Finished,
    Landed,
    NotFoundDone,
    NotLanded,
    Report,
    Returned,
    ToolPolicy,
    Wake,
)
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
