"""Runs the state machines with new seeds until they have taken a number of steps.

Usage: python -m tests.simulation.soak STEPS
"""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from hypothesis import strategies as st

from exagent.testing.simulation.random_agents import AgentWorld, plans
from exagent.testing.simulation.random_trees import TreeWorld, trees
from exagent.testing.simulation.stage import IN_MEMORY, Stage
from tests.simulation.storms import SQLITE, explore, team_world
from tests.simulation.talk_worlds import ChatWorld, SessionWorld
from tests.simulation.traced_background import ErrandWorld


def agent_worlds(database):
    return plans.map(lambda plan: partial(AgentWorld, database, plan=plan))


def tree_worlds(database):
    return st.builds(partial, st.just(partial(TreeWorld, database)), plan=plans, tree=trees)


def team_worlds(database):
    return st.just(partial(team_world, database=database))


def talk_worlds(database):
    return st.sampled_from(
        [partial(kind, database) for kind in (ChatWorld, SessionWorld, ErrandWorld)]
    )


def soak(steps):
    while Stage.reached["steps"] < steps:
        for database, examples in ((IN_MEMORY, 150), (SQLITE, 50)):
            for worlds in (agent_worlds, tree_worlds, team_worlds, talk_worlds):
                explore(worlds(database), examples, database=None)
    return Stage.reached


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
