"""Runs the state machines with new seeds until they have taken a number of steps.

Usage: python -m tests.simulation.soak STEPS
"""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from tests.simulation.agent_world import AgentWorld, plans
from tests.simulation.rules import machine_for
from tests.simulation.talk_rules import talk_machine
from tests.simulation.talk_worlds import ChatWorld, SessionWorld
from tests.simulation.tree_world import TreeWorld, trees
from tests.simulation.world import World


def agent_worlds(store):
    return st.builds(lambda plan: partial(AgentWorld, store, plan=plan), plans)


def tree_worlds(store):
    return st.builds(
        lambda plan, tree: partial(TreeWorld, store, plan=plan, tree=tree), plans, trees
    )


def explore(machine, examples, **options):
    limits = {"max_examples": examples, "stateful_step_count": 25, "deadline": None}
    options = settings(**limits, suppress_health_check=list(HealthCheck), **options)
    run_state_machine_as_test(machine, settings=options)


def soak(steps):
    while World.reached["steps"] < steps:
        for store, examples in (("memory", 150), ("sqlite", 50)):
            for worlds in (agent_worlds, tree_worlds):
                explore(machine_for(worlds(store)), examples, database=None)
            for kind in (ChatWorld, SessionWorld):
                explore(talk_machine(kind, store), examples // 3, database=None)
    return World.reached


if __name__ == "__main__":
    started, workers = time.monotonic(), int(os.environ.get("WORKERS", os.cpu_count()))
    with ProcessPoolExecutor(workers) as pool:
        reached = sum(pool.map(soak, [int(sys.argv[1]) / workers] * workers), Counter())
    steps, worlds = reached.pop("steps"), reached.pop("worlds")
    for name, count in sorted(reached.items()):
        print(f"{count:>9,}  {name}")
    print(
        f"Nothing found in {steps:,} steps of {worlds:,} runs ({time.monotonic() - started:.0f} s)."
    )
