"""A world with a random tree of flows, workflows and delegations, with budgets at any depth."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

from hypothesis import strategies as st

from exagent.definitions.context import Context
from exagent.definitions.flows import Loop, Map, Parallel, Pipeline, Router, Step
from exagent.definitions.tools import tool
from exagent.testing.simulation import random_workflows
from exagent.testing.simulation.bank import TIMEOUT
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.process import Process
from exagent.testing.simulation.random_agents import (
    DENIED,
    SLOT,
    TOOLS,
    AgentWorld,
    Plan,
    options_of,
)
from exagent.testing.simulation.stage import Database
from exagent.values.budget import Budget
from exagent.values.errors import RunConflict, RunError
from exagent.values.messages import ToolCall
from exagent.values.tool_outcomes import ToolFailed

KINDS = ["pipeline", "router", "parallel", "collect", "map", "loop", "delegate", "spawn"]
KINDS += ["waiting", "waiting", "looping"]
BUDGETS = [None, None, Budget(seconds=8), Budget(effects=1), Budget(usd=3), Budget(concurrency=1)]

Tree: TypeAlias = "str | tuple[str, Sequence[Tree], int]"
"""A leaf's name, or a kind, its children, and a number that picks its options."""

trees: st.SearchStrategy[Any] = st.recursive(
    st.sampled_from([*TOOLS, "agent"]),
    lambda below: st.tuples(
        st.sampled_from(KINDS), st.lists(below, min_size=1, max_size=3), st.integers(0, 11)
    ),
    max_leaves=5,
)


@cache
def step_tool(name: str, version: int, has_policy: bool) -> Any:
    return bank_tool(name, version, as_step=True, **options_of(name, has_policy))


class TreeWorld(AgentWorld):
    """The root denies tools that its pipelines only ask about, or allow."""

    def __init__(self, database: Database, seed: int, plan: Plan, tree: Tree) -> None:
        super().__init__(database, seed, plan)
        self._tree, self._stamp = tree, 0
        self.seen: dict[tuple[str, int], object] = {}
        """What each chain of a workflow saw of its past when it first came so far."""
        self._roots: dict[int, Pipeline] = {}
        self.bank.behaviours["return"] = 25

    def root(self, version: int) -> Any:
        if version not in self._roots:
            step = self._build(self._tree, version, (f"n{n}" for n in itertools.count()))
            rules = dict.fromkeys(DENIED[version], "deny if present") | {"n2": "ask if present"}
            self._roots[version] = Pipeline("root", [step], permissions=rules)
        return self._roots[version]

    def stamp(self, *, changes: bool) -> int:
        """A part of a child's input. One that `changes` is as when the time is put into it."""
        if changes and not self.is_calm and self.dice.random() < 0.4:
            self._stamp += 1
        return self._stamp * changes

    def _build(self, tree: Tree, version: int, names: Iterator[str]) -> Any:
        if tree == "agent":
            return self.agent(next(names), [], [], version)
        if isinstance(tree, str):
            return step_tool(tree, version, self.plan.has_policy and "approval" in TOOLS[tree])
        (kind, below, pick), name = tree, next(names)
        children = [self._build(each, version, names) for each in below]
        keyed, budget = dict(enumerate(children)), BUDGETS[pick % 6]
        width = max(1, 1 + pick % 2 - version * (pick > 5))
        match kind:
            case "pipeline":
                steps = [Step(each, input=self._compute) for each in children]
                return Pipeline(
                    name, steps, budget=budget, permissions={"forbidden": "ask if present"}
                )
            case "router":
                return Router(name, select=lambda _: pick % len(children), branches=keyed)
            case "parallel":
                merges = [
                    None,
                    lambda outputs: self._compute(0, 0),
                    step_tool("read", version, False),
                ]
                return Parallel(
                    name, keyed, concurrency=width, merge=merges[pick % 3], budget=budget
                )
            case "collect":
                return Parallel(name, keyed, concurrency=width, on_error="collect", budget=budget)
            case "map":
                each = Map(f"{name}m", children[0], concurrency=width, budget=budget)
                return Pipeline(name, [Step(each, input=lambda *_: [1, 2, 3])])
            case "loop":
                until = (lambda _: self.dice.random() < 0.6) if pick % 2 else None
                return Loop(name, children[0], until=until, max_rounds=2, budget=budget)
            case "delegate":
                tools = [Pipeline(next(names), [each]).as_tool() for each in children]
                calls = [ToolCall(each.spec.name, {"prompt": "go"}) for each in tools]
                return self.agent(name, [calls] * (1 + (pick > 8)), tools, version, budget)
            case "waiting":
                return random_workflows.waiting(self, name, children, pick, budget)
            case "looping":
                return random_workflows.looping(self, name, version, budget)
            case _:
                return self._spawner(name, children, pick)

    def _compute(self, first: object, outputs: object) -> str:
        return "c" * self.dice.choice([1] * 12 + [SLOT - 3, SLOT - 2])

    def _spawner(self, name: str, children: list[Any], pick: int) -> Any:
        async def spawn(ctx: Context[Process], input: object) -> str:
            self.starts.invoked(ctx)
            stamp = self.stamp(changes=pick > 5)
            runs = (
                ctx.run(child, f"go {stamp}", key=str(key) if pick < 9 else None)
                for key, child in enumerate(children)
            )
            try:
                if pick % 3:
                    for each in runs:
                        await each
                else:
                    await asyncio.gather(*runs)
            except (RunError, RunConflict) as error:
                roll = 0 if self.is_calm else self.dice.random()
                if roll < 0.5:
                    raise ToolFailed(str(error)) from None
                if roll < 0.75 or isinstance(error, RunConflict):
                    raise
            return self.bank.value()

        effect: Any = "idempotent" if pick % 2 else "read"
        self.prices[name] = price = int(pick % 4 == 1)
        options: dict[str, Any] = {"timeout": TIMEOUT, "version": 0, "max_usd": price}
        return tool(spawn, name=name, effect=effect, **options)
