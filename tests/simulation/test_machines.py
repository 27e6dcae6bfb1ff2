"""The real runtime under random faults. `make soak` runs the same machines for much longer."""

from contextlib import closing

import pytest

from exagent import Summariser, ToolCall, Window
from tests.simulation.agent_world import AgentWorld
from tests.simulation.rules import machine_for
from tests.simulation.soak import agent_worlds, explore, tree_worlds
from tests.simulation.stories import STORIES, tell
from tests.simulation.tree_world import sample_world
from tests.simulation.world import World

RARE = [
    *(f"reply {reply}" for reply in ("replayed", "revision", "fence", "lifetime", "owned")),
    *(
        f"Outcome {each}"
        for each in ("Lost ended", "Lost running", "Crashed running", "NotStarted")
    ),
    *(f"Late {each}" for each in ("Returned", "Crashed ended")),
    *(f"Decided {each}" for each in ("Approve", "Deny", "Answer", "Landed", "NotLanded")),
    *(f"Stopped exhausted {each}_budget" for each in ("byte", "cost", "token")),
    *("Reconcile trusted", "Reconcile untrusted", "Outcome Omitted", "Closed unknown"),
    *("LeaseLost", "MayStillLand", "AlreadyDecided", "landed late", "lost_ack", "lost_request"),
    *("Retried", "declared", "StillAlive"),
]


@pytest.mark.parametrize(("store", "examples"), [("memory", 150), ("sqlite", 40), ("postgres", 20)])
@pytest.mark.parametrize("worlds", [agent_worlds, tree_worlds])
def test_every_invariant_holds_at_every_step_and_every_run_settles(
    request, worlds, store, examples
):
    store = request.getfixturevalue(store) if store == "postgres" else store
    explore(machine_for(worlds(store)), examples)


def test_rare_branches_of_trees_are_reached():
    World.reached.clear()
    for seed in range(120):
        with closing(sample_world(seed)) as world:
            world.drive(0)
            world.storm(400, seed)
            world.settle()
    rare = ["Draining", "Paused", "Waited", "Resumed", "Computed", "Outcome Suspended", "Retried"]
    assert [name for name in rare if not World.reached[name]] == []


def test_rare_branches_are_reached():
    """With fixed seeds and no Hypothesis, whose choices differ between its versions."""
    World.reached.clear()
    names = ["write", "write_reconciled", "write_gated", "paid", "idempotent_gated"]
    for seed in range(300):
        plan = {
            "script": [[ToolCall(names[seed % 5]), ToolCall(names[seed // 5 % 5])]],
            "limits": [{}, {"usd": 3}, {"tokens": 3000}][seed % 3],
            "bytes": 40_000 if seed % 4 == 0 else 10**7,
            **dict.fromkeys(["deadline", "verifies", "briefs"]),
            "reports": True,
            "model_effect": "read",
        }
        with closing(AgentWorld("memory", seed, plan)) as world:
            world.drive(0)
            world.storm(300, seed)
            world.settle()
    assert [name for name in RARE if not World.reached[name]] == []


def test_rare_branches_of_hooks_outputs_and_compaction_are_reached():
    World.reached.clear()
    for seed in range(120):
        plan = {
            "script": [[ToolCall("read"), ToolCall("write_gated")]] * 3,
            "limits": {},
            "bytes": 40_000 if seed % 4 == 0 else 10**7,
            **dict.fromkeys(["deadline", "verifies"]),
            **dict.fromkeys(["reports", "briefs", "falls_back"], True),
            **dict.fromkeys(["hooks", "typed"], seed % 3 > 0),
            "compaction": Summariser if seed % 2 else Window,
            "model_effect": "read",
        }
        with closing(AgentWorld("memory", seed, plan)) as world:
            world.drive(0)
            world.storm(400, seed)
            world.settle()
    rare = ["Hooked", "Reviewed", "Compacted", "Computed", "Objected", "Stopped failed hook_error"]
    assert [name for name in rare if not World.reached[name]] == []


def test_workers_alone_settle_a_run_that_an_outage_has_stopped():
    plan = dict.fromkeys(["deadline", "reports", "verifies", "briefs"])
    plan |= {"script": [], "limits": {}, "bytes": 10**7, "model_effect": "read"}
    with closing(AgentWorld("memory", 0, plan)) as world:
        world.dice.random = lambda: 0.09  # The model is down, in a way that is not retried.
        world.drive(0)
        world.run_dry()
        assert world.state.reason == "model_unavailable"
        del world.dice.random
        world.settle()


@pytest.mark.parametrize("store", ["memory", "sqlite"])
@pytest.mark.parametrize("story", STORIES)
def test_a_story_too_unlikely_for_chance(story, store):
    World.reached.clear()
    tell(story, store)
    assert World.reached[story.__doc__.rpartition("Reaches: ")[2].strip(".")]
