"""Conversations and sessions under crashes, lost acknowledgements and two competing processes."""

from contextlib import closing

import pytest

from exagent.testing.simulation.stage import IN_MEMORY, Stage
from tests.simulation.soak import talk_worlds
from tests.simulation.storms import database, explore
from tests.simulation.talk_worlds import ChatWorld, SessionWorld
from tests.simulation.traced_background import ErrandWorld


@pytest.mark.parametrize(("store", "examples"), [("memory", 120), ("sqlite", 30), ("postgres", 16)])
def test_nothing_is_lost_doubled_or_reordered(request, store, examples):
    explore(talk_worlds(database(store, request)), examples)


@pytest.mark.parametrize("first", range(100, 160, 5))
@pytest.mark.parametrize("kind", [ChatWorld, SessionWorld, ErrandWorld])
def test_seeded_storms(kind, first):
    for seed in range(first, first + 5):
        with closing(kind(IN_MEMORY, seed)) as world:
            world.storm(500, seed)
            world.settle()


@pytest.mark.parametrize(
    ("kind", "rare"),
    [
        (ChatWorld, ["heard", "QueueFull"]),
        (SessionWorld, ["applied", "OutOfTurn"]),
        (ErrandWorld, ["transfer", "change", "detach", "launch", "allot", "report"]),
    ],
)
def test_rare_branches_are_reached(kind, rare):
    Stage.reached.clear()
    for seed in range(40):
        with closing(kind(IN_MEMORY, seed)) as world:
            world.storm(600, seed)
            world.settle()
    rare += ["reply revision", "reply replayed", "reply lifetime", "run cancelled", "run failed"]
    rare += ["extended"]
    assert [name for name in rare if not Stage.reached[name]] == []


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        (ChatWorld, ["chat", "send", "steer", "resume"]),
        (SessionWorld, ["handoff", "run_agents"] * 4),
        (ErrandWorld, ["chat", "chat", "work"]),
    ],
)
def test_a_crash_between_any_two_steps(kind, actions):
    for seed in range(4):
        for steps in range(1000):
            with closing(kind(IN_MEMORY, seed)) as world:
                left = steps
                for action in actions:
                    world.act(0, action)
                    while left and world.calls():
                        world.half_step(0)
                        left -= 1
                world.crash(0)
                world.settle()
            if left:
                break
        assert steps > 15
