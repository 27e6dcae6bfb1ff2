"""Conversations and sessions under crashes, lost acknowledgements and two competing processes."""

import logging
from contextlib import closing

import pytest

from tests.simulation.soak import explore
from tests.simulation.stage import Stage
from tests.simulation.talk_rules import talk_machine
from tests.simulation.talk_worlds import ChatWorld, SessionWorld


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(("store", "examples"), [("memory", 60), ("sqlite", 15), ("postgres", 8)])
@pytest.mark.parametrize("kind", [ChatWorld, SessionWorld])
def test_nothing_is_lost_doubled_or_reordered(request, kind, store, examples):
    store = request.getfixturevalue(store) if store == "postgres" else store
    explore(talk_machine(kind, store), examples)


@pytest.mark.parametrize(
    ("kind", "rare"),
    [(ChatWorld, ["heard", "QueueFull"]), (SessionWorld, ["applied", "OutOfTurn"])],
)
def test_rare_branches_are_reached(kind, rare):
    Stage.reached.clear()
    for seed in range(40):
        with closing(kind("memory", seed)) as world:
            world.storm(600, seed)
            world.settle()
    rare += ["reply revision", "reply replayed", "reply lifetime", "run cancelled", "run failed"]
    assert [name for name in rare if not Stage.reached[name]] == []


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        (ChatWorld, ["chat", "send", "steer", "resume"]),
        (SessionWorld, ["handoff", "run_agents"] * 4),
    ],
)
def test_a_crash_between_any_two_steps(kind, actions):
    for seed in range(4):
        for steps in range(1000):
            with closing(kind("memory", seed)) as world:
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
