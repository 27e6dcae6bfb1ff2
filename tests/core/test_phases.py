"""The table of phases is enforced and documented. The simulation checks where each event leads."""

import ast
import re
from typing import get_args

import pytest

from checks.draw_phases import PAGE, diagram
from exagent import core
from exagent.core import (
    MOVES,
    Amount,
    Approve,
    Crashed,
    Hooking,
    JobPhase,
    ModelResponse,
    Observation,
    Refused,
    Responded,
    Result,
    Returned,
    ToolPolicy,
    Verdict,
    WaitReason,
    Work,
    events,
    reduce,
)
from exagent.values.errors import IllegalEvent
from tests.core.driver import Driver
from tests.support import ROOT


def test_the_manual_has_the_present_diagram_and_names_every_phase_and_wait():
    text = PAGE.read_text()
    assert diagram() in text, "Run python -m checks.draw_phases"
    assert set(MOVES) == set(get_args(JobPhase))
    assert {*MOVES, *(each.reason for each in WaitReason)} <= set(re.findall(r"`(\w+)`", text))


def test_all_that_a_driver_handles_is_exported_and_in_the_manual():
    names = {
        each.__name__ for union in (Observation, Work, Result, Verdict) for each in get_args(union)
    }
    assert names <= set(core.__all__)
    assert names <= set(re.findall(r"`(\w+)", PAGE.read_text()))


def test_the_example_driver_imports_only_the_public_core():
    tree = ast.parse((ROOT / "examples/own_loop.py").read_text())
    assert {each.module for each in tree.body if isinstance(each, ast.ImportFrom)} == {
        "exagent.core"
    }


@pytest.mark.parametrize(
    ("approve", "phase", "event"),
    [
        (False, "asking", events.Intent(job=1, attempt=1, effect="write", hold=Amount(slots=1))),
        (False, "asking", events.Waited(job=1)),
        (False, "asking", events.Reviewed(job=1)),
        (True, "in_flight", events.Intent(job=1, attempt=2, effect="write", hold=Amount(slots=1))),
        (True, "in_flight", events.Closed(job=1, status="failed")),
        (True, "in_flight", events.Resumed(job=1)),
    ],
)
def test_an_event_that_its_phase_does_not_list_is_refused(approve, phase, event):
    driver = Driver(pay=ToolPolicy(contract="v1", gated=True))
    driver.model_calls("pay")
    if approve:
        driver.decide(Approve())
        driver.claim()
    assert driver.phase == phase
    with pytest.raises(IllegalEvent, match="job 1"):
        reduce(driver.state, event)


@pytest.mark.parametrize("wrong", [1, 3])
def test_an_intent_or_an_outcome_for_any_attempt_but_the_next_is_refused(wrong):
    driver = Driver(look=ToolPolicy(contract="v1", effect="read"))
    driver.model_calls("look")
    driver.finish(Crashed("timeout", ended=True))
    state = driver.state
    for event in (
        lambda attempt: events.Intent(1, attempt, "read", Amount(slots=1)),
        lambda attempt: events.Outcome(1, attempt, Returned("seen"), Amount()),
    ):
        with pytest.raises(IllegalEvent, match=f"job 1 .* cannot accept .*attempt={wrong}"):
            reduce(state, event(wrong))
        state = reduce(state, event(2))


@pytest.mark.parametrize("job", [0, 1])
def test_a_hook_can_replace_a_result_only_with_its_own_kind_and_not_after_a_veto(job):
    hooked = Hooking(responses=job == 0, results=job == 1)
    driver = Driver(options={"hooked": hooked}, pay=ToolPolicy(contract="v1"))
    driver.model_calls("pay")
    if job:
        driver.finish(Returned("receipt"))
    assert driver.phase == "awaiting_hooks"
    kinds = [Responded(ModelResponse("other")), Returned("other")]
    replaced = reduce(driver.state, events.Reviewed(job, kinds[job]))
    assert core.view(replaced).messages[-1].text == "other"
    vetoed = reduce(driver.state, events.Reviewed(job, Refused("failed", "no")))
    for state, instead in [(driver.state, kinds[1 - job]), (vetoed, kinds[job]), (vetoed, None)]:
        with pytest.raises(IllegalEvent, match=f"job {job} of run 'run' cannot accept Reviewed"):
            reduce(state, events.Reviewed(job, instead))
