"""The Hypothesis state machine that drives a world. Each rule is one of the world's steps."""

import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.simulation.stage import PAUSES
from tests.simulation.world import World

drivers, choices = st.integers(0, 1), st.integers(0, 7)
seeds = st.integers(0, 2**32)


def machine_for(worlds, finished=lambda world: None):
    """`worlds` is a strategy for functions that make one. `finished` gets each that settled."""

    class Machine(RuleBasedStateMachine):
        world = None

        @initialize(make=worlds, seed=seeds)
        def begin(self, make, seed):
            self.world = make(seed)
            self.world.drive(0)

        @rule(
            choice=choices,
            fault=st.sampled_from([None, "lost_request", "lost_ack"]),
            whole=st.booleans(),
        )
        def step(self, choice, fault, whole):
            self.world.step(choice, fault, whole=whole)

        @rule(steps=st.integers(1, 8))
        def proceed(self, steps):
            for _ in range(steps):
                self.world.step(0)

        @rule(steps=st.sampled_from([10, 40, 150]), seed=seeds)
        def storm(self, steps, seed):
            self.world.storm(steps, seed)

        @rule(number=drivers)
        def drive(self, number):
            self.world.drive(number)

        @rule(number=st.integers(0, 2), version=st.sampled_from([None, 0, 1]), proof=st.booleans())
        def crash(self, number, version, proof):
            self.world.crash(number, version, proof)

        @rule(number=drivers, frozen=st.booleans())
        def freeze(self, number, frozen):
            self.world.freeze(number, frozen)

        @rule(seconds=st.sampled_from(PAUSES))
        def wait(self, seconds):
            self.world.wait(seconds)

        @rule(choice=choices, how=st.sampled_from(["approve", "edit", "deny", "later"]))
        def operate(self, choice, how):
            self.world.look(choice)
            if how != "later":
                self.world.decide(how)

        @rule(
            what=st.sampled_from(
                ["extend", "limit", "decide", "interrupt", "retry", "declare", "work"] * 3
                + ["cancel"]
            )
        )
        def intervene(self, what):
            getattr(self.world, what)(*[0] * (what in ("interrupt", "work")))

        def teardown(self):
            if self.world is None:
                return
            try:
                if sys.exception() is None:
                    self.world.settle()
                    World.reached["worlds"] += 1
                    finished(self.world)
            finally:
                self.world.close()

    return Machine
