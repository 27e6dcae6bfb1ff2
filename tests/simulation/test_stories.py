"""Agents and trees that are led to where random steps seldom go. Each then settles."""

from contextlib import closing, contextmanager

import pytest

from exagent import ToolCall
from exagent.core.decide.tools.overdue import PATIENCE_MS
from exagent.testing.simulation.bank import TIMEOUT
from exagent.testing.simulation.machines import with_story
from exagent.testing.simulation.random_agents import AgentWorld, Plan
from exagent.testing.simulation.random_trees import TreeWorld
from exagent.testing.simulation.stage import IN_MEMORY


@contextmanager
def playing(*calls, tree=None):
    plan = Plan(script=[[ToolCall(name) for name in calls]])
    world = TreeWorld(IN_MEMORY, 0, plan, tree) if tree else AgentWorld(IN_MEMORY, 0, plan)
    world.bank.behaviours, world.dice.random = {"return": 1}, lambda: 0.5
    with closing(world), with_story(world):
        yield world
        world.bank.behaviours = {"return": 1}
        world.settle()


def go_on_until(world, condition):
    for _ in range(200):
        if condition():
            return
        world.go_on(1)
    raise AssertionError("it never happened")


def starts(world):
    return sum(note.what == "started" for note in world.notes)


def deploy(world):
    """Both drivers are killed, and come back with the second version of the code."""
    for number in (0, 1):
        world.crash(number, version=1)
    world.drive(0)
    world.flush()


def kinds(world):
    return [each.raised.kind for each in world.state.pending.values()]


def test_a_permission_denies_a_call_that_is_unknown():
    with playing("idempotent") as world:
        go_on_until(world, lambda: starts(world))
        deploy(world)
        assert (kinds(world), starts(world)) == (["uncertain"], 1)


def test_a_person_denies_a_call_that_is_unknown():
    with playing("idempotent_gated") as world:
        go_on_until(world, lambda: starts(world))
        deploy(world)
        world.run_dry()
        assert kinds(world) == ["approval"]
        world.attend(how="deny")
        world.run_dry()
        assert (bool(world.state.jobs[1].unknown), starts(world)) == (True, 1)


def test_a_run_does_not_succeed_beside_a_write_that_is_unknown():
    tree = "collect", [("parallel", ["write", "paid"], 1)], 1
    with playing(tree=tree) as world:
        go_on_until(world, lambda: starts(world) == 2)
        for behaviour in ("land and raise", "impossible"):
            world.bank.behaviours = {behaviour: 1}
            world.step(0)
            world.flush()
        world.run_dry()
        assert (world.state.root.status, world.state.status) == ("succeeded", "uncertain")
    assert (world.state.status, world.bank.landed.total()) == ("succeeded", 1)


@pytest.mark.parametrize("offset_ms", [-1, 0, 1])
def test_a_write_waits_for_a_call_that_is_overdue_and_then_a_person_is_asked(offset_ms):
    with playing("idempotent", "write") as world:
        go_on_until(world, lambda: starts(world))
        world.hang(0)
        world.wait(TIMEOUT)
        world.flush()
        world.wait(1)
        while world.calls():
            world.step(0)
        world.wait((PATIENCE_MS + offset_ms) / 1000 - 1)
        world.flush()
        assert (kinds(world), starts(world)) == (["uncertain"] * (offset_ms >= 0), 2)
    assert (world.state.status, starts(world)) == ("succeeded", 3)
