"""Conversations and sessions under crashes, lost acknowledgements and two competing processes."""

import logging
import sys
from contextlib import closing

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.simulation.rules import choices, drivers, seeds
from tests.simulation.soak import explore
from tests.simulation.stage import PAUSES, Stage
from tests.simulation.talk_worlds import ChatWorld, SessionWorld


def machine_for(kind, store):
    class Machine(RuleBasedStateMachine):
        world = None

        @initialize(seed=seeds)
        def begin(self, seed):
            self.world = kind(store, seed)

        @rule(number=drivers, action=st.sampled_from(kind.actions))
        def act(self, number, action):
            self.world.act(number, action)

        @rule(
            choice=choices,
            fault=st.sampled_from([None, "lost_request", "lost_ack"]),
            whole=st.booleans(),
        )
        def step(self, choice, fault, whole):
            self.world.step(choice, fault, whole=whole)

        @rule(steps=st.sampled_from([10, 40, 150]), seed=seeds)
        def storm(self, steps, seed):
            self.world.storm(steps, seed)

        @rule(number=drivers)
        def crash(self, number):
            self.world.crash(number)

        @rule(seconds=st.sampled_from(PAUSES))
        def wait(self, seconds):
            self.world.wait(seconds)

        def teardown(self):
            if self.world:
                with closing(self.world):
                    if sys.exception() is None:
                        self.world.settle()

    return Machine


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(("store", "examples"), [("memory", 60), ("sqlite", 15), ("postgres", 8)])
@pytest.mark.parametrize("kind", [ChatWorld, SessionWorld])
def test_nothing_is_lost_doubled_or_reordered(request, kind, store, examples):
    store = request.getfixturevalue(store) if store == "postgres" else store
    explore(machine_for(kind, store), examples)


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
