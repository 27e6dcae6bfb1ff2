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
    JobPhase,
    Observation,
    Result,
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
