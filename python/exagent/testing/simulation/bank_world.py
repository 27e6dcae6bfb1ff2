"""A world whose tools use the bank, and whose operator is truthful but may be slow."""

from collections.abc import Coroutine, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from exagent.async_runtime import AsyncRuntime
from exagent.core.types import events, results
from exagent.definitions.approval import Approval
from exagent.definitions.context import Context
from exagent.definitions.tools import tool
from exagent.journal.store import Append, Reply
from exagent.testing.simulation.bank import SETTLE, TIMEOUT, Bank
from exagent.testing.simulation.funds import Fund, Funds
from exagent.testing.simulation.process import LEASE, Process
from exagent.testing.simulation.stage import Database
from exagent.testing.simulation.starts import EXCLUDED, Starts
from exagent.testing.simulation.world import OPERATOR, Action, World
from exagent.values.budget import Budget
from exagent.values.runs import FINAL, Request
from exagent.values.text import is_among
from exagent.values.tool_outcomes import NOT_DONE, Done

How: TypeAlias = Literal["approve", "edit", "deny", "stop", "force"]

LONG_NAME = "o" * 256
SIGNAL = "go"
PEOPLE = ["Ann Lee", "ann  lee", "Bob", "Cy", EXCLUDED.upper()]
POLICY = Approval(
    approvers=lambda cents: 1 if cents == 1 else 3 if cents == 9 else 2,
    exclude=[EXCLUDED],
    expires=timedelta(seconds=1500),
    summary=lambda cents: f"Pay {cents}.",
)


class Sight(NamedTuple):
    """A request, and what the outside world said of it when the operator looked."""

    request: Request
    has_landed: bool | None


def world_of(ctx: Context[Process]) -> "BankWorld":
    return cast(BankWorld, ctx.deps.stage)


def bank_tool(
    name: str,
    version: int,
    *,
    reconciled: bool = False,
    as_step: bool = False,
    is_sync: bool = False,
    **options: Any,
) -> Any:
    """A tool that acts on the bank. One that is a flow's step also takes an input."""

    def facts(ctx: Context[Process], **args: object) -> dict[str, Any]:
        contract = made.policy.contract if as_step else world_of(ctx).contract(made, version)
        more = (
            {"approvers": 3 if args["cents"] == 9 else 2}
            if options.get("approval") is POLICY
            else {}
        )
        return {"contract": contract, "args": args, **more} if options.get("approval") else {}

    async def call(ctx: Context[Process], cents: int = 5) -> Any:
        return await world_of(ctx).bank.attempt(ctx, effect, **facts(ctx, cents=cents))

    async def step(ctx: Context[Process], input: object, cents: int = 5) -> Any:
        return await world_of(ctx).bank.attempt(ctx, effect, **facts(ctx, input=input, cents=cents))

    def sync(ctx: Context[Process], input: object = None, cents: int = 5) -> Any:
        return world_of(ctx).bank.attempt_here(ctx, effect)

    async def find(ctx: Context[Process]) -> Any:
        return await world_of(ctx).bank.reconcile(ctx)

    function: Any = sync if is_sync else step if as_step else call
    made: Any = tool(function, name=name, version=version, timeout=TIMEOUT, **options)
    effect: str = made.policy.effect
    if reconciled:
        made.reconcile(settle=SETTLE)(find)
    return made


class BankWorld(World):
    """Every invariant is checked at every step."""

    charges: tuple[int, ...] = ()
    """The dollars that a tool may say it has cost."""
    retries = 0
    """How often the operator may retry the run."""
    desks: tuple[int, ...] = (OPERATOR,)
    """The processes that the operator may use."""

    def __init__(self, database: Database, seed: int, funds: Sequence[Fund] = ()) -> None:
        super().__init__(database, seed)
        self.bank, self.starts = Bank(self), Starts(self)
        self._sight: Sight | None = None
        self.funds = Funds(self, funds)
        self.funds.open()

    # What a subclass may supply

    def more_budget(self) -> Budget | None:
        return None

    def less_budget(self) -> Budget | None:
        return None

    def work(self, number: int) -> None:
        """Go on with the run as a worker would."""
        self.drive(number)

    def serve(self, number: int, root: Any) -> None:
        """Have a worker take the run, if the store says that it is due."""

        def work(rt: AsyncRuntime) -> Coroutine[Any, Any, int]:
            rt._engine.registry.given = {root.definition: root}
            return rt.work(until_idle=True)

        self.ask(number, work)

    def contract(self, tool: Any, version: int) -> str:
        """What an approval of this tool is bound to."""
        return str(tool.policy.contract)

    # The operator's steps

    def attend(self, choice: int = 0, how: How = "approve") -> None:
        self.look(choice)
        self.decide(how)

    def look(self, choice: int) -> None:
        """The operator reads a request, and what the outside world says of it now."""
        if ids := sorted(self.state.pending):
            request = self.state.pending[ids[choice % len(ids)]].request
            finding = self.bank.finding(request.idempotency_key)
            if request.kind != "uncertain" or finding is not None:
                self._sight = Sight(request, finding)
                self.note("looked", finding=finding, request=request)

    def decide(self, how: How = "approve") -> None:
        """The operator acts on what it last saw, however long ago that was."""
        if self._sight is None:
            return
        (request, has_landed), by = self._sight, LONG_NAME
        id, key = request.id, request.idempotency_key
        if request.kind == "question":
            self.operate(lambda rt: rt.answer(id, self.bank.value(), by=by))
        elif request.kind == "diverged" and request.question:
            ruling = self.dice.choice(request.question.options or ())
            self.operate(lambda rt: rt.answer(id, ruling, by=by))
        elif request.kind == "uncertain":
            outcome = Done(self.bank.value()) if has_landed else NOT_DONE
            if how == "force" and not has_landed:
                self.bank.forced.add(key)
            self.operate(lambda rt: rt.resolve(id, outcome, by=by, force=how == "force"))
        elif how in ("deny", "stop"):
            self.operate(lambda rt: rt.deny(id, by=by, reason="no" * 2000, stop=how == "stop"))
        else:
            by = self.approver(request) if request.excluded else by
            self.approve(request, by, {"cents": 1} if how == "edit" else None)

    def approver(self, request: Request) -> str:
        """Once the faults are over, it is somebody whose vote counts."""
        people = (
            [it for it in PEOPLE[1:4] if not is_among(it, request.votes)]
            if self.is_calm
            else PEOPLE
        )
        return self.dice.choice(people or PEOPLE)

    def approve(self, request: Request, by: str, edit: dict[str, int] | None) -> None:
        call = (
            request.idempotency_key,
            self.starts.contracts[request.id],
            request.args | (edit or {}),
        )
        self.starts.approved.append((*call, by))
        self.operate(lambda rt: rt.approve(request.id, by=by, args=edit))

    def cancel(self) -> None:
        self.operate(lambda rt: rt.cancel(self.key.id, by=LONG_NAME, reason="why" * 999))

    def signal(self) -> None:
        """It may be one that was sent before."""
        id = self.dice.choice([None] if self.is_calm else [None, "a", "b"])
        self.operate(lambda rt: rt.signal(self.key.id, SIGNAL, self.bank.value(), id=id))

    def retry(self) -> None:
        if self.state.retries < self.retries:
            self.operate(lambda rt: rt.retry(self.key.id, by=LONG_NAME))

    def extend(self) -> None:
        if self.state.reason == "account_budget":
            self.funds.change()
        elif budget := self.more_budget():
            self.operate(lambda rt: rt.extend(self.key.id, budget, by="ops"))

    def limit(self) -> None:
        if budget := self.less_budget():
            self.operate(lambda rt: rt.limit(self.key.id, budget, by="ops"))

    def operate(self, action: Action) -> None:
        self.ask(OPERATOR, action, OPERATOR if self.is_calm else self.dice.choice(self.desks))

    def settle(self) -> None:
        """Check `live`: workers, and an operator who reads only `attention`, end the run."""
        self.calm_down()
        for _ in range(400):
            self.run_dry()
            if self.has_ended:
                self.funds.finish()
                return self.witness.finish()
            self.funds.end_rivals()
            self.declare()
            self.run_dry()
            kinds = {each.kind for each in self.attention()}
            self.attend()
            self.run_dry()
            if self.state.open_waits and not self.state.signals:  # One that is kept must do.
                self.signal()
                self.run_dry()
            if "exhausted" in kinds:
                self.extend()
            elif "failed" in kinds:
                self.retry()
                self.run_dry()
                self.retries *= self.state.status != "failed"  # It may lack time or bytes.
            self.run_dry()
            self.wait(900 if "outage" in kinds else LEASE + 1)
            self.run_dry()
            needs_resume = kinds & {"crash_loop", "no_progress"} or not self.state.lifetime
            (self.drive if needs_resume else self.work)(0)
        raise AssertionError(f"live: the run never settled: {self.state}")

    # What is seen

    @property
    def has_ended(self) -> bool:
        state = self.state
        will_be_retried = state.may_retry and state.retries < self.retries
        return state.status in FINAL and not (state.pending or will_be_retried)

    def stored(self, process: Process, append: Append, reply: Reply) -> None:
        super().stored(process, append, reply)
        if reply == "committed":
            self.funds.stored(process, append)

    def time_passed(self) -> None:
        self.bank.time_passed()

    def edges(self) -> Iterator[int]:
        yield from super().edges()
        yield from self.bank.edges()

    def note(self, what: str, process: Process | None = None, **facts: Any) -> None:
        super().note(what, process, **facts)
        method, event = facts.get("method"), facts.get("event")
        if process and method == "renew":
            self.starts.looked(process)
        elif process and method == "leave":
            is_idle = not self.bank.working[process]
            self.witness.require(is_idle, "no-invention: a process has left while a call runs")
        elif process and event:
            self.starts.committed(process, event, self.state)
            result = event.result if isinstance(event, events.Outcome | events.Late) else None
            if isinstance(result, results.Returned) and result.value is not True:  # A guard's.
                assert result.value.partition(":")[0] in self.bank.values, "no-invention"
