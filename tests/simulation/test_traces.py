"""What the real code does is accepted by the Promela models themselves."""

from collections import Counter
from contextlib import closing
from functools import partial

import pytest
from hypothesis import strategies as st

from exagent.specs import spin
from tests.simulation.rules import machine_for
from tests.simulation.soak import explore
from tests.simulation.stories import STORIES, tell
from tests.simulation.traced_approval import ApprovalWorld
from tests.simulation.traced_budget import BudgetWorld
from tests.simulation.traced_overdue import OverdueWorld
from tests.simulation.traced_reentry import ReentryWorld
from tests.simulation.traced_repeat import RepeatWorld
from tests.simulation.traced_retry import RetryWorld
from tests.simulation.traced_tree import FanWorld
from tests.simulation.traced_write import WriteWorld
from tests.support import require

WORLDS = {
    "write": lambda store, seed: WriteWorld(store, seed, reconciled=seed % 2),
    "approval": ApprovalWorld,
    "budget": lambda store, seed: BudgetWorld(store, seed, dollars=1 + seed % 7),
    "repeat": RepeatWorld,
    "overdue": OverdueWorld,
    "reentry": ReentryWorld,
    "retry": RetryWorld,
    "tree": lambda store, seed: FanWorld(store, seed, dollars=1 + seed % 7),
}


@pytest.fixture(autouse=True)
def _spin():
    require("spin")


def storms(model, count):
    for seed in range(count):
        with closing(WORLDS[model]("memory", seed)) as world:
            world.drive(0)
            world.storm(200, seed)
            world.settle()
            yield list(world.trace)


@pytest.mark.parametrize("model", WORLDS)
def test_the_model_accepts_every_trace_and_every_action_is_exercised(model, record_property):
    traces = [*storms(model, 250), *map(tell, STORIES if model == "write" else [])]
    worlds = st.sampled_from([partial(WORLDS[model], store) for store in ("memory", "sqlite")])
    explore(machine_for(worlds, lambda world: traces.append(list(world.trace))), 40)
    rejected = spin.rejections(model, traces)
    assert [traces[index][: step + 1][-25:] for index, step in rejected.items()][:3] == []
    taken, actions = Counter(step.action for trace in traces for step in trace), spin.actions(model)
    summary = f"{len(traces)} traces, {taken.total()} steps, {len(taken)} of {len(actions)} actions"
    record_property("traces", f"{model}.pml accepted {summary}")
    assert set(taken) == set(actions)


@pytest.mark.parametrize(
    ("model", "needed", "later"),
    [
        ("write", "Acknowledge", "Start"),
        ("approval", "Approve", "Invoke"),
        ("budget", "Admit", "Settle"),
        ("repeat", "Weigh", "Land"),
        ("overdue", "Hear", "Admit"),
        ("reentry", "Write", "Diverge"),
        ("retry", "Fail", "Retry"),
    ],
)
def test_the_model_rejects_a_trace_that_lacks_a_step_or_shows_another_state(model, needed, later):
    trace = next(each for each in storms(model, 50) if {needed, later} <= {s.action for s in each})
    lacking = [step for step in trace if step.action != needed]
    altered = [*trace[:2], trace[2]._replace(view=trace[2].view + 1), *trace[3:]]
    rejected = spin.rejections(model, [trace, lacking, altered])
    assert (rejected.keys(), rejected[2]) == ({1, 2}, 2)


def test_a_search_that_is_cut_short_does_not_pass():
    with pytest.raises(RuntimeError, match="cut short"):
        spin.check("budget", depth=10)


def test_a_step_that_is_never_enabled_is_reported():
    assert len(spin.check("approval", "FAULTS=0").unreached) == 3  # Deploy, Retract and Undo.
