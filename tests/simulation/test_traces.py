"""What the real code does is accepted by the Promela models themselves."""

from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice, product

import pytest
from hypothesis import strategies as st

from exagent import ExAgentError
from exagent.specs import spin
from exagent.testing.simulation.stage import IN_MEMORY
from tests.simulation import edges
from tests.simulation.stories import STORIES, tell
from tests.simulation.storms import SQLITE, explore, play, sample_world
from tests.simulation.talk_worlds import ChatWorld
from tests.simulation.traced_account import AccountWorld
from tests.simulation.traced_approval import ApprovalWorld
from tests.simulation.traced_background import ErrandWorld, background_trace
from tests.simulation.traced_budget import BudgetWorld
from tests.simulation.traced_call import call_traces
from tests.simulation.traced_overdue import OverdueWorld
from tests.simulation.traced_presence import presence_traces
from tests.simulation.traced_reentry import ReentryWorld
from tests.simulation.traced_repeat import RepeatWorld
from tests.simulation.traced_retry import RetryWorld
from tests.simulation.traced_start import start_traces
from tests.simulation.traced_tree import FanWorld
from tests.simulation.traced_turns import turns_trace
from tests.simulation.traced_votes import VotesWorld
from tests.simulation.traced_waits import WaitsWorld
from tests.simulation.traced_write import WriteWorld
from tests.support import require

FIXED = {
    "write": lambda database, seed: WriteWorld(database, seed, reconciled=seed % 2),
    "approval": ApprovalWorld,
    "budget": lambda database, seed: BudgetWorld(database, seed, dollars=1 + seed % 7),
    "repeat": RepeatWorld,
    "overdue": OverdueWorld,
    "reentry": ReentryWorld,
    "retry": RetryWorld,
    "waits": WaitsWorld,
    "account": AccountWorld,
    "votes": VotesWorld,
    "tree": lambda database, seed: FanWorld(database, seed, dollars=1 + seed % 7),
}
"""The models of one program."""
GENERAL = {"start": start_traces, "call": call_traces, "presence": presence_traces}
"""The models of each attempt, write or process of any program."""
TALKS = {"turns": (ChatWorld, turns_trace), "background": (ErrandWorld, background_trace)}
"""The models of a conversation."""

TAMPERING = {
    "write": ("Acknowledge", "Start"),
    "approval": ("Approve", "Invoke"),
    "budget": ("Admit", "Settle"),
    "repeat": ("Weigh", "Land"),
    "overdue": ("Hear", "Admit"),
    "reentry": ("Write", "Diverge"),
    "retry": ("Fail", "Retry"),
    "waits": ("Send", "Take"),
    "account": ("Record", "Admit"),
    "votes": ("Vote", "Approve"),
    "tree": ("Open", "Admit"),
    "start": ("Hear", "Start"),
    "call": ("Approve", "Start"),
    "presence": ("Hear", "Start"),
    "turns": ("End", "Consume"),
    "background": ("End", "Report"),
}
"""For each model: a step, and a later one that needs it."""


@pytest.fixture(autouse=True)
def _spin():
    require("spin")


def seeded_traces(model):
    for seed in range(10**6):
        if model in FIXED:
            yield play(FIXED[model](IN_MEMORY, seed), seed, steps=200).trace
        elif model in GENERAL:
            yield from GENERAL[model](play(sample_world(seed), seed))
        else:
            kind, trace = TALKS[model]
            with closing(kind(IN_MEMORY, seed)) as world:
                world.storm(500, seed)
                world.settle()
            yield trace(world)


def general_traces():
    """From random agents and trees, and from the edges."""
    traces = {model: [] for model in GENERAL}

    def keep(world):
        for model, trace_each in GENERAL.items():
            traces[model] += trace_each(world)

    for seed in range(5000, 5500):
        keep(play(sample_world(seed), seed))
    for kind, place in product(edges.TOOLS, edges.PLACES):
        for world in edges.all_held_up(kind, place):
            keep(world)
    for world in edges.all_in_transit():
        keep(world)
    return traces


def assert_accepted(model, traces, record_property):
    rejected = spin.rejections(model, traces)
    assert [traces[index][: at + 1][-25:] for index, (at, _) in rejected.items()][:3] == [], model
    taken, actions = Counter(step.action for trace in traces for step in trace), spin.actions(model)
    record_property("traces", f"{model}.pml accepted {len(traces)} traces, {taken.total()} steps")
    assert set(actions) - set(taken) == set(), model


@pytest.mark.parametrize("model", FIXED)
def test_a_model_accepts_every_trace_of_its_program(model, record_property):
    traces = [*islice(seeded_traces(model), 250), *map(tell, STORIES if model == "write" else [])]
    worlds = st.sampled_from([partial(FIXED[model], each) for each in (IN_MEMORY, SQLITE)])
    explore(worlds, 30, lambda world: traces.append(list(world.trace)))
    assert_accepted(model, traces, record_property)


def test_the_general_models_accept_every_trace_of_random_agents_and_trees(record_property):
    for model, traces in general_traces().items():
        assert_accepted(model, traces, record_property)


def test_the_model_of_a_start_accepts_what_follows_a_lost_answer():
    world = edges.held_up("async", "after a lost answer", 0, "cancel")
    assert spin.rejections("start", start_traces(world)) == {}


def test_the_model_of_turns_accepts_every_trace_of_a_conversation(record_property):
    assert_accepted("turns", [*islice(seeded_traces("turns"), 130)], record_property)


def test_the_model_of_background_calls_accepts_every_trace_of_a_conversation(record_property):
    assert_accepted("background", [*islice(seeded_traces("background"), 60)], record_property)


@pytest.mark.parametrize("model", spin.models())
def test_a_model_rejects_a_trace_that_lacks_a_step_or_shows_another_state(model):
    def has_both(trace):
        actions = [step.action for step in trace]
        return needed in actions and later in actions[actions.index(needed) :]

    needed, later = TAMPERING[model]
    trace = next(filter(has_both, islice(seeded_traces(model), 1000)))
    lacking = [step for step in trace if step.action != needed]
    altered = [*trace[:2], trace[2]._replace(view=trace[2].view + 1), *trace[3:]]
    rejected = spin.rejections(model, [trace, lacking, altered])
    assert (rejected.keys(), rejected[2].position) == ({1, 2}, 2)
    assert trace[2].view in rejected[2].views


def test_a_search_that_is_cut_short_does_not_pass():
    with pytest.raises(ExAgentError, match="cut short"):
        spin.check("budget", depth=10)


def test_a_step_that_is_never_enabled_is_reported():
    assert len(spin.check("approval", "FAULTS=0").unreached) == 3  # Deploy, Retract and Undo.
