"""The state machine that plays a conversation or a session."""

import sys
from contextlib import closing

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.simulation.rules import choices, drivers, seeds
from tests.simulation.stage import PAUSES


def talk_machine(kind, store):
    class Machine(RuleBasedStateMachine):
        world = None

        @initialize(seed=seeds)
        def begin(self, seed):
            self.world = kind(store, seed)
            self.world.reached["worlds"] += 1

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
