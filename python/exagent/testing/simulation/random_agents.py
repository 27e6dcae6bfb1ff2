"""A world with a random agent: every kind of tool, a model that fails, and tight budgets."""

from collections.abc import Coroutine, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any, Literal, TypeAlias, cast

from attrs import Factory, frozen
from hypothesis import strategies as st

from exagent.async_runtime import AsyncRuntime
from exagent.core import ToolJob
from exagent.core.types.events import Intent
from exagent.definitions.agent import Agent
from exagent.definitions.compaction import Summariser, Window
from exagent.definitions.context import Context
from exagent.definitions.hooks import Hooks
from exagent.models.prices import Price
from exagent.runtime.host.machine import CURRENT_HOST, invoke
from exagent.testing.models import FunctionModel
from exagent.testing.simulation.bank import LONG_TEXT
from exagent.testing.simulation.bank_world import POLICY, BankWorld, bank_tool
from exagent.testing.simulation.funds import DOLLAR, Fund
from exagent.testing.simulation.process import Process
from exagent.testing.simulation.stage import Database
from exagent.testing.simulation.world import OPERATOR
from exagent.values.budget import Budget, Usage
from exagent.values.messages import ModelRequest, ModelResponse, ToolCall
from exagent.values.tool_outcomes import (
    ContextOverflow,
    ModelRetry,
    ModelUnavailable,
    SafetyViolation,
)

SLOT = 4096
TOOLS: dict[str, dict[str, Any]] = {
    "read": {"effect": "read"},
    "paid": {"effect": "read", "max_usd": 2},
    "idempotent": {"effect": "idempotent"},
    "idempotent_gated": {
        "effect": "idempotent",
        "approval": True,
        "concurrent": True,
        "reconciled": True,
    },
    "write": {},
    "write_sync": {"is_sync": True, "reconciled": True},
    "write_shared": {"concurrent": True, "max_usd": 2, "repeatable": True},
    "write_reconciled": {"reconciled": True},
    "write_gated": {"approval": lambda cents: cents > 0, "reconciled": True},
    "forbidden": {},
}
DENIED = [["forbidden"], ["forbidden", "idempotent"]]
"""The tools that each version of the root denies."""

Script: TypeAlias = Sequence[Sequence[ToolCall]]


@frozen(kw_only=True)
class Plan:
    """What the agents of a world are like, and what their run may use."""

    script: Script = ()
    """The calls that the model makes in each of its responses."""
    limits: Mapping[str, Any] = Factory(dict)
    bytes: int = 10**7
    deadline: int | None = None
    """In seconds."""
    starts_in: int = 0
    """The seconds for which the run is submitted ahead."""
    model_effect: Literal["read", "write"] = "read"
    compaction: type[Window] | type[Summariser] | None = None
    reports_errors: bool = False
    verifies: bool = False
    computes_instructions: bool = False
    has_hooks: bool = False
    is_typed: bool = False
    falls_back: bool = False
    has_policy: bool = False
    """Whether gated calls need several approvers, and expire."""
    funds: Sequence[Fund] = ()


_names = st.sampled_from([*TOOLS, "idempotent_gated", "write_reconciled", "write_gated", "missing"])
_calls = st.builds(ToolCall, _names, st.sampled_from([{}, {}, {"cents": 7}, {"cents": 9}, "{"]))
_limits = {
    "steps": st.integers(1, 4),
    "effects": st.integers(0, 3),
    "tokens": st.integers(2000, 9000),
    "usd": st.integers(1, 8),
    "seconds": st.sampled_from([5, 100]),
    "concurrency": st.integers(1, 2),
}
_options = [
    "reports_errors",
    "verifies",
    "computes_instructions",
    "has_hooks",
    "is_typed",
    "falls_back",
    "has_policy",
]
FUNDS = [
    Fund("money", {"usd": 3}),
    Fund("hourly", {"usd": 5, "effects": 2}, "hour"),
    Fund("plenty", {"usd": 900, "tool_calls": 400}),
    Fund("rate", {"steps": 1}, "minute", is_the_models=True),
    Fund("tokens", {"tokens": 9000}),
]

plans = st.builds(
    Plan,
    script=st.lists(st.lists(_calls, min_size=1, max_size=3), min_size=1, max_size=3),
    limits=st.fixed_dictionaries({}, optional=_limits),
    bytes=st.just(10**7) | st.integers(12_000, 70_000),
    deadline=st.sampled_from([None, None, None, 12, 900]),
    starts_in=st.sampled_from([0, 0, 0, 20]),
    model_effect=st.sampled_from(["read", "read", "read", "write"]),
    compaction=st.sampled_from([None, None, Window, Summariser]),
    funds=st.just(()) | st.lists(st.sampled_from(FUNDS), max_size=3, unique_by=lambda it: it.name),
    **{option: st.booleans() for option in _options},
)


def options_of(name: str, has_policy: bool) -> dict[str, Any]:
    options = TOOLS[name]
    return options | {"approval": POLICY} if has_policy and "approval" in options else options


@cache
def _tools(version: int, has_policy: bool) -> list[Any]:
    return [bank_tool(name, version, **options_of(name, has_policy)) for name in TOOLS]


class AgentWorld(BankWorld):
    """The second version of its code has lower limits, no hooks and one tool fewer."""

    charges: tuple[int, ...] = (0, 1, 2)
    retries = 2
    desks = (OPERATOR, OPERATOR, 0, 1)

    def __init__(self, database: Database, seed: int, plan: Plan) -> None:
        super().__init__(database, seed, plan.funds)
        if plan.funds:  # No account could hold a tool to a `max_usd` that it does not keep to.
            self.charges = (0,)
        self.plan, self.bank.largest = plan, SLOT
        self.prices = {name: options.get("max_usd", 0) for name, options in TOOLS.items()}
        """The most dollars that each tool may cost."""
        self.options: dict[str, Any] = {}
        """What else the run is started with."""

    def begin(self, rt: AsyncRuntime, version: int) -> Coroutine[Any, Any, Any]:
        """A redelivery may come with a lower limit, or with a deadline."""
        plan, is_changed = self.plan, self.state.lifetime and not self.is_calm
        limits, seconds = {**plan.limits, "bytes": plan.bytes, "slot": SLOT}, plan.deadline
        if is_changed and (roll := self.dice.random()) < 0.1:
            limits["effects"] = self.dice.randint(2, 4)
            seconds = 40 if roll < 0.02 else seconds
        deadline = timedelta(seconds=seconds) if seconds else None
        options: dict[str, Any] = {"budget": Budget(**limits), "accounts": self.funds.of_runs}
        options |= self.options
        if plan.starts_in and not (self.state.lifetime or seconds):
            at = timedelta(seconds=plan.starts_in)
            return rt.submit(self.root(version), "go", id=self.key.id, at=at, **options)
        return rt.run(self.root(version), "go", id=self.key.id, deadline=deadline, **options)

    def work(self, number: int) -> None:
        self.serve(number, self.root(self.versions[number]))

    def root(self, version: int) -> Any:
        return self.agent(
            "a",
            self.plan.script,
            _tools(version, self.plan.has_policy),
            version,
            Budget(effects=5 - 3 * version),
        )

    def agent(
        self,
        name: str,
        script: Script,
        tools: list[Any],
        version: int,
        budget: Budget | None = None,
    ) -> Agent[Any]:
        plan, respond = self.plan, partial(self._model, script)
        model = FunctionModel(
            respond, price=Price(1, 100), effect=plan.model_effect, account=self.funds.of_model
        )
        hooks = Hooks(before_tool=self._hook, after_tool=self._hook, after_model=self._hook)
        return Agent(
            name,
            model,
            fallbacks=[model] if plan.falls_back else [],
            hooks=hooks if plan.has_hooks and version == 0 else None,
            output=int if plan.is_typed else None,
            compaction=plan.compaction(messages=3) if plan.compaction else None,
            instructions=(lambda ctx: f"Version {version}.")
            if plan.computes_instructions
            else "Work.",
            tools=tools,
            budget=budget,
            max_steps=50 - 47 * version,
            verify=self._verify if plan.verifies else None,
            permissions=dict.fromkeys(DENIED[version], "deny if present"),
            on_tool_error="report" if plan.reports_errors else "fail",
        )

    def contract(self, tool: Any, version: int) -> str:
        """As an agent has it, whose hooks are a part of what is approved."""
        return self.agent("a", [], [tool], version).policy.tools[tool.spec.name].contract

    def note(self, what: str, process: Process | None = None, **facts: Any) -> None:
        """Holds an intent to the code of its process, which the audit cannot see."""
        super().note(what, process, **facts)
        if process and type(event := facts.get("event")) is Intent:
            job = self.state.jobs[event.job]
            name = job.call.name if isinstance(job, ToolJob) else "a verifier"
            assert name not in DENIED[self.versions[process.number]], f"narrowing: {name} is denied"
            is_reserved = event.hold.picodollars == self.prices.get(name, 0) * DOLLAR
            assert is_reserved, f"ceiling: {name} has not reserved what it may cost"

    def more_budget(self) -> Budget:
        """A little more of what has run out, so that it soon runs out again."""
        state = self.state
        if not state.lifetime or state.reason in ("byte_budget", None) or self.dice.random() < 0.2:
            return Budget(bytes=state.byte_limit + self.dice.choice([500, 3000, 20_000]))
        limits = state.nodes[state.stopped_at].limits
        more = {"steps": 1, "effects": 1, "tokens": 4000}
        totals: dict[str, Any] = {
            name: limits[name] + more[name] for name in more if name in limits
        }
        if "usd" in limits:  # Entering paid tools again could take all of a little, for ever.
            totals["usd"] = limits["usd"] // DOLLAR + (20 if self.is_calm else 2)
        if "seconds" in limits:
            totals["seconds"] = max(state.active_ms, limits["seconds"]) // 1000 + 100
        if state.reason == "step_budget" and "steps" not in limits:
            totals["steps"] = max(state.root.spent.steps + 60, state.root.limits.get("steps", 0))
        return Budget(**totals)

    def less_budget(self) -> Budget:
        less = [Budget(effects=1), Budget(steps=2), Budget(concurrency=1), Budget(bytes=30_000)]
        return self.dice.choice(less)

    async def _verify(self, ctx: Context[Process]) -> Any:
        return await self.bank.attempt(ctx, "read")

    def _hook(self, call: Any = None, result: Any = None, response: Any = None) -> str | None:
        roll = 1 if self.is_calm else self.dice.random()
        if roll < 0.09:
            raise self.dice.choice([ModelRetry, ModelRetry, OSError, SafetyViolation])(LONG_TEXT)
        if roll < 0.3 and (result or response):
            return "7" * self.dice.choice([1, 3000, 5000])
        return None

    async def _model(self, script: Script, request: ModelRequest) -> Any:
        self.starts.model_invoked(cast(Process, CURRENT_HOST.get()), request)
        return await invoke(self._reply, script, request)

    def _reply(self, script: Script, request: ModelRequest) -> ModelResponse:
        roll, cap = 1 if self.is_calm else self.dice.random(), request.max_tokens
        if roll < 0.03:
            raise OSError(LONG_TEXT)
        if roll < 0.1:
            raise ModelUnavailable("down", transient=roll < 0.08, sent=roll < 0.05)
        if roll > 0.92 and not self.is_calm and self.plan.compaction:
            raise ContextOverflow("too long")
        is_cut = cap is not None and (cap < 1000 or 0.2 < roll < 0.23)  # Reasoning may spend it.
        output = cap if cap and is_cut else 1000
        usage = Usage(input_tokens=request.input_bound // 2, output_tokens=output)
        calls = tuple(script[request.step]) if request.step < len(script) else ()
        if self.plan.is_typed and not calls and roll > 0.3:
            calls = (ToolCall("final_result", {"response": self.dice.choice([1, 1, "x"])}),) * 2
        text = "" if roll < 0.15 else "t" * self.dice.choice([1, 1, 3000])
        return ModelResponse(
            text, calls, "length" if is_cut else "stop", None if 0.15 < roll < 0.2 else usage
        )
