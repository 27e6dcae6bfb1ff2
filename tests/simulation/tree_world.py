"""A world with a random tree of flows, delegations and `ctx.run`, with budgets at any depth."""

import asyncio
import itertools
import random
from functools import cache

from hypothesis import strategies as st

from exagent import (
    Budget,
    Context,
    Loop,
    Map,
    Parallel,
    Pipeline,
    Router,
    RunConflict,
    RunError,
    Step,
    ToolCall,
    ToolFailed,
    tool,
)
from tests.simulation.agent_world import RECONCILED, SLOT, TOOLS, AgentWorld, bank_tool
from tests.simulation.bank import TIMEOUT

KINDS = ["pipeline", "router", "parallel", "collect", "map", "loop", "delegate", "spawn"]
BUDGETS = [None, None, None, Budget(effects=1), Budget(usd=3), Budget(concurrency=1)]

trees = st.recursive(
    st.sampled_from([*TOOLS, "agent"]),
    lambda below: st.tuples(
        st.sampled_from(KINDS), st.lists(below, min_size=1, max_size=3), st.integers(0, 11)
    ),
    max_leaves=5,
)
"""A leaf's name, or a kind, its children, and a number that picks its options."""


@cache
def step_tool(name, version):
    return bank_tool(name, version, name in RECONCILED, as_step=True, **TOOLS[name])


class TreeWorld(AgentWorld):
    def __init__(self, store, seed, plan, tree):
        super().__init__(store, seed, plan)
        self.tree = tree
        self.bank.behaviours["return"] = 25
        self._roots, self._stamp = {}, 0

    def root(self, version):
        if version not in self._roots:
            names = (f"n{number}" for number in itertools.count())
            steps = [self._build(self.tree, version, names)]
            self._roots[version] = Pipeline(
                "root", steps, permissions={"forbidden": "deny if present", "n2": "ask if present"}
            )
        return self._roots[version]

    def _build(self, tree, version, names):
        if tree == "agent":
            return self.agent(next(names), [], [], version)
        if isinstance(tree, str):
            return step_tool(tree, version)
        (kind, below, pick), name = tree, next(names)
        children = [self._build(each, version, names) for each in below]
        keyed, budget, width = dict(enumerate(children)), BUDGETS[pick % 6], 1 + pick % 2
        match kind:
            case "pipeline":
                return Pipeline(
                    name, [Step(each, input=self._compute) for each in children], budget=budget
                )
            case "router":
                return Router(name, select=lambda _: pick % len(children), branches=keyed)
            case "parallel":
                merge = [None, lambda outputs: self._compute(0, 0), step_tool("read", version)][
                    pick % 3
                ]
                return Parallel(name, keyed, concurrency=width, merge=merge, budget=budget)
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
                return self.agent(name, [calls], tools, version, budget)
            case "spawn":
                return self._spawner(name, children, pick)

    def _compute(self, first, outputs):
        return "c" * self.dice.choice([1] * 12 + [SLOT - 3, SLOT - 2])

    def _spawner(self, name, children, pick):
        async def spawn(ctx: Context, input: object):
            self.witness.invoked(ctx)
            if pick > 5 and not self.calm and self.dice.random() < 0.4:
                self._stamp += 1  # As when the time is put into an input.
            input = f"go {self._stamp * (pick > 5)}"
            runs = (
                ctx.run(child, input, key=str(key) if pick < 9 else None)
                for key, child in enumerate(children)
            )
            try:
                if pick % 3:
                    for each in runs:
                        await each
                else:
                    await asyncio.gather(*runs)
            except (RunError, RunConflict) as error:
                if self.calm or self.dice.random() < 0.7:
                    raise ToolFailed(str(error)) from None
                raise
            return self.bank.value()

        effect = "idempotent" if pick % 2 else "read"
        return tool(spawn, name=name, effect=effect, timeout=TIMEOUT, version=0)


def sample_world(seed):
    """Drawn without Hypothesis, so that it is the same in every version of that."""
    dice = random.Random(seed)

    def tree(depth):
        if depth == 0 or dice.random() < 0.15:
            return dice.choice([*TOOLS, "agent", "write_gated"])
        return (
            dice.choice(KINDS),
            [tree(depth - 1) for _ in range(dice.randint(1, 3))],
            dice.randrange(12),
        )

    plan = {
        "limits": dice.choice([{}, {}, {"concurrency": 1}, {"usd": 5}, {"tokens": 4000}]),
        "bytes": dice.choice([10**7, 10**7, 60_000]),
        "deadline": None,
        "model_effect": "read",
        **{option: dice.random() < 0.3 for option in ("reports", "verifies", "briefs")},
    }
    return TreeWorld("memory", seed, plan, tree(dice.randint(1, 3)))
