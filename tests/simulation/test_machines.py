"""The real runtime under random faults. `make soak` runs the same machines for much longer."""

from contextlib import closing

import pytest

from exagent.testing.simulation.random_agents import AgentWorld, Plan
from exagent.testing.simulation.stage import IN_MEMORY, Stage
from tests.simulation.soak import agent_worlds, tree_worlds
from tests.simulation.stories import STORIES, tell
from tests.simulation.storms import (
    SQLITE,
    company_world,
    database,
    explore,
    play,
    sample_world,
    team_world,
)

RARE = [
    *(f"reply {reply}" for reply in ("replayed", "revision", "fence", "lifetime", "owned")),
    *(f"Outcome {each}" for each in ("Lost ended", "Lost running", "Crashed running")),
    *(f"Outcome {each}" for each in ("NotStarted", "Omitted", "Suspended", "Diverged")),
    *(f"Late {each}" for each in ("Returned", "Crashed ended")),
    *(f"Decided {each}" for each in ("Approve", "Deny", "Answer", "Landed", "NotLanded")),
    *(f"Stopped exhausted {each}_budget" for each in ("byte", "cost", "token", "step", "time")),
    *("Reconcile trusted", "Reconcile untrusted", "Closed unknown", "Stopped cancelled deadline"),
    *("LeaseLost", "MayStillLand", "AlreadyDecided", "landed late", "lost_ack", "lost_request"),
    *("Retried", "declared", "StillAlive", "Draining", "Paused", "Waited", "Resumed", "Computed"),
    *("Hooked", "Reviewed", "Compacted", "Objected", "Stopped failed hook_error"),
    *(f"Stopped waiting {each}" for each in ("signal", "sleep", "scheduled")),
    *("Signalled", "PutBack"),
]


@pytest.mark.parametrize(("store", "examples"), [("memory", 100), ("sqlite", 30), ("postgres", 20)])
@pytest.mark.parametrize("worlds", [agent_worlds, tree_worlds])
def test_every_invariant_holds_at_every_step_and_every_run_settles(
    request, worlds, store, examples
):
    explore(worlds(database(store, request)), examples)


@pytest.mark.parametrize("first", range(0, 800, 20))
def test_seeded_storms(first):
    for seed in range(first, first + 20):
        play(sample_world(seed), seed)


@pytest.mark.parametrize("first", range(1000, 1100, 10))
def test_seeded_storms_with_a_connection_to_one_file_for_each_process(first):
    for seed in range(first, first + 10):
        play(sample_world(seed, SQLITE), seed)


@pytest.mark.parametrize("first", range(0, 300, 20))
def test_seeded_storms_with_accounts_and_approval_policies(first):
    for seed in range(first, first + 20):
        play(company_world(seed, IN_MEMORY if seed % 10 else SQLITE), seed)


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_seeded_storms_with_teams(first):
    for seed in range(first, first + 20):
        play(team_world(seed, IN_MEMORY if seed % 10 else SQLITE), seed)


def test_rare_branches_of_teams_are_reached():
    rare = ["Imported", "HandedOff", "HandedOff filtered", "Replaced", "Served"]
    rare += ["Guarding input", "Guarding output", "Outcome overtaken", "Failed exhausted"]
    rare += ["Stopped failed input_guard", "Stopped failed output_guard"]
    Stage.reached.clear()
    for seed in range(2000, 2500):
        play(team_world(seed), seed)
        if not (missing := [name for name in rare if not Stage.reached[name]]):
            break
    assert missing == []


def test_rare_branches_of_accounts_and_approval_policies_are_reached():
    rare = ["Voted", "Expired", "NotAuthorized", "Relinquished", "Declined", "PeriodBegan"]
    Stage.reached.clear()
    for seed in range(2000, 2500):
        play(company_world(seed), seed)
        if not (missing := [name for name in rare if not Stage.reached[name]]):
            break
    assert missing == []


def test_rare_branches_are_reached():
    Stage.reached.clear()
    for seed in range(2000, 4000):
        play(sample_world(seed), seed)
        if not (missing := [name for name in RARE if not Stage.reached[name]]):
            break
    assert missing == []


def test_workers_alone_settle_a_run_that_an_outage_has_stopped():
    with closing(AgentWorld(IN_MEMORY, 0, Plan())) as world:
        world.dice.random = lambda: 0.09  # The model is down, in a way that is not retried.
        world.drive(0)
        world.run_dry()
        assert world.state.reason == "model_unavailable"
        del world.dice.random
        world.settle()


@pytest.mark.parametrize("store", ["memory", "sqlite"])
@pytest.mark.parametrize("story", STORIES)
def test_a_story_too_unlikely_for_chance(story, store):
    Stage.reached.clear()
    tell(story, database(store))
    assert Stage.reached[story.__doc__.rpartition("Reaches: ")[2].strip(".")]
