"""A world with a random agent: every kind of tool, a model that fails, and tight budgets."""

from datetime import timedelta
from functools import cache, partial

from hypothesis import strategies as st

from exagent import (
    Agent,
    Budget,
    Context,
    ContextOverflow,
    Hooks,
    ModelResponse,
    ModelRetry,
    ModelUnavailable,
    Price,
    SafetyViolation,
    Summariser,
    ToolCall,
    Usage,
    Window,
    tool,
)
from exagent.runtime.host.machine import CURRENT_HOST, invoke
from exagent.testing import FunctionModel
from tests.simulation.bank import SETTLE, TIMEOUT
from tests.simulation.world import World

SLOT = 4096
TOOLS = {
    "read": {"effect": "read"},
    "paid": {"effect": "read", "max_usd": 2},
    "idempotent": {"effect": "idempotent"},
    "idempotent_gated": {"effect": "idempotent", "approval": True, "concurrent": True},
    "write": {},
    "write_shared": {"concurrent": True, "max_usd": 2, "repeatable": True},
    "write_reconciled": {},
    "write_gated": {"approval": lambda cents: cents > 0},
    "forbidden": {},
}
RECONCILED = ("idempotent_gated", "write_reconciled", "write_gated")


def bank_tool(name, version, reconciled, as_step=False, **options):
    async def attempt(ctx, **args):
        contract = made.policy.contract if as_step else ctx.deps.world.contract(made, version)
        facts = {"contract": contract, "args": args} if options.get("approval") else {}
        return await ctx.deps.world.bank.attempt(ctx, made.policy.effect, **facts)

    async def act(ctx: Context, cents: int = 5):
        return await attempt(ctx, cents=cents)

    async def step(ctx: Context, input: object, cents: int = 5):
        return await attempt(ctx, input=input, cents=cents)

    async def find(ctx: Context):
        return await ctx.deps.world.bank.reconcile(ctx)

    made = tool(step if as_step else act, name=name, version=version, timeout=TIMEOUT, **options)
    if reconciled:
        made.reconcile(settle=SETTLE)(find)
    return made


@cache
def tools(version):
    return [bank_tool(name, version, name in RECONCILED, **more) for name, more in TOOLS.items()]


names = st.sampled_from([*TOOLS, *RECONCILED, "missing"])
calls = st.builds(ToolCall, names, st.sampled_from([{}, {}, {"cents": 7}, {"cents": 9}, "{"]))
plans = st.fixed_dictionaries(
    {
        "script": st.lists(st.lists(calls, min_size=1, max_size=3), min_size=1, max_size=3),
        "limits": st.fixed_dictionaries(
            {},
            optional={
                "steps": st.integers(1, 4),
                "effects": st.integers(0, 3),
                "tokens": st.integers(2000, 9000),
                "usd": st.integers(1, 8),
                "seconds": st.sampled_from([5, 100]),
                "concurrency": st.integers(1, 2),
            },
        ),
        "bytes": st.integers(12_000, 70_000) | st.just(10**7),
        "deadline": st.sampled_from([None, None, None, 900]),
        "reports": st.booleans(),
        "verifies": st.booleans(),
        "briefs": st.booleans(),
        "model_effect": st.sampled_from(["read", "read", "read", "write"]),
    },
    optional={
        "hooks": st.just(True),
        "typed": st.just(True),
        "falls_back": st.just(True),
        "compaction": st.sampled_from([Window, Summariser]),
    },
)


class AgentWorld(World):
    charges = (0, 1, 2)
    retries = 2

    def __init__(self, store, seed, plan):
        super().__init__(store, seed)
        self.plan, self.bank.largest = plan, SLOT

    def begin(self, rt, version):
        plan = self.plan
        budget = Budget(**plan["limits"], bytes=plan["bytes"], slot=SLOT)
        deadline = plan["deadline"] and timedelta(seconds=plan["deadline"])
        return rt.run(self.root(version), "go", id="r", budget=budget, deadline=deadline)

    def work(self, number):
        rt, root = self.processes[number].rt, self.root(self.versions[number])
        rt._engine.registry.given = {root.definition: root}
        self._call(number, lambda: rt.work(until_idle=True))

    def root(self, version):
        """The second version of the code has a lower budget."""
        budget = Budget(effects=5 - 3 * version)
        return self.agent("a", self.plan["script"], tools(version), version, budget)

    def agent(self, name, script, tools, version, budget=None):
        plan = self.plan
        respond = partial(self._model, script)
        model = FunctionModel(respond, price=Price(1, 100), effect=plan["model_effect"])
        hooks = Hooks(before_tool=self._hook, after_tool=self._hook, after_model=self._hook)
        return Agent(
            name,
            model,
            fallbacks=[model] if plan.get("falls_back") else [],
            hooks=hooks if plan.get("hooks") and version == 0 else None,
            output=int if plan.get("typed") else None,
            compaction=plan["compaction"](messages=3) if plan.get("compaction") else None,
            instructions=(lambda ctx: f"Version {version}.") if plan["briefs"] else "Work.",
            tools=tools,
            budget=budget,
            verify=self._verify if plan["verifies"] else None,
            permissions={"forbidden": "deny if present"},
            on_tool_error="report" if plan["reports"] else "fail",
        )

    def contract(self, tool, version):
        """As an agent has it, whose hooks are a part of what is approved."""
        return self.agent("a", [], [tool], version).policy.tools[tool.spec.name].contract

    def more_budget(self):
        """A little more of what has run out, so that it soon runs out again."""
        state = self.state
        if not state.lifetime or state.reason in ("byte_budget", None) or self.dice.random() < 0.2:
            return Budget(bytes=state.byte_limit + self.dice.choice([500, 3000, 20_000]))
        limits = state.nodes[state.stopped_at].limits
        more = {"steps": 1, "effects": 1, "tokens": 4000}
        totals = {field: limits[field] + more[field] for field in more if field in limits}
        if "usd" in limits:
            totals["usd"] = limits["usd"] // 10**12 + 2
        if "seconds" in limits:
            totals["seconds"] = max(state.active_ms, limits["seconds"]) // 1000 + 100
        return Budget(**totals or {"steps": state.root.spent.steps + 60})

    def less_budget(self):
        less = [{"effects": 1}, {"steps": 2}, {"concurrency": 1}, {"bytes": 30_000}]
        return Budget(**self.dice.choice(less))

    async def _verify(self, ctx: Context):
        return await self.bank.attempt(ctx, "read")

    def _hook(self, call=None, result=None, response=None):
        roll = 1 if self.calm else self.dice.random()
        if roll < 0.09:
            raise self.dice.choice([ModelRetry, ModelRetry, OSError, SafetyViolation])("é" * 3000)
        if roll < 0.3 and (result or response):
            return "7" * self.dice.choice([1, 3000, 5000])
        return None

    async def _model(self, script, request):
        self.witness.model_invoked(CURRENT_HOST.get(), request)
        return await invoke(self._reply, script, request)

    def _reply(self, script, request):
        roll = 1 if self.calm else self.dice.random()
        if roll < 0.03:
            raise OSError("é" * 3000)
        if roll < 0.1:
            raise ModelUnavailable("down", transient=roll < 0.08, sent=roll < 0.05)
        if roll > 0.92 and not self.calm and self.plan.get("compaction"):
            raise ContextOverflow("too long")
        cut = request.max_tokens is not None and request.max_tokens < 1000
        cut |= request.max_tokens is not None and 0.2 < roll < 0.23  # Reasoning has spent it.
        output = request.max_tokens if cut else 1000
        usage = Usage(input_tokens=request.input_bound // 2, output_tokens=output)
        calls = tuple(script[request.step]) if request.step < len(script) else ()
        if self.plan.get("typed") and not calls and roll > 0.3:
            calls = (ToolCall("final_result", {"response": self.dice.choice([1, 1, "x"])}),) * 2
        text = "" if roll < 0.15 else "t" * self.dice.choice([1, 1, 3000])
        finish = "length" if cut else "stop"
        return ModelResponse(text, calls, finish, None if 0.15 < roll < 0.2 else usage)
