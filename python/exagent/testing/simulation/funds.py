"""The accounts that a world's run draws on, the runs that compete with it, and their checks."""

from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from exagent.async_runtime import AsyncRuntime
from exagent.core import Amount, Auditor, State
from exagent.core.types import events
from exagent.definitions.context import Context
from exagent.definitions.tools import tool
from exagent.journal.audit import audit_record
from exagent.journal.store import ACCOUNTS, Append, Key
from exagent.runtime.host.machine import invoke
from exagent.testing.simulation.process import Process
from exagent.testing.simulation.story import events_of
from exagent.values.accounts import Period
from exagent.values.budget import Budget
from exagent.values.errors import NotFound

if TYPE_CHECKING:
    from exagent.testing.simulation.bank_world import BankWorld

DOLLAR = 10**12
RIVAL = 3
"""The errand of whoever drives a rival run."""
MORE = {"usd": 3, "steps": 1, "tokens": 4000, "effects": 1, "tool_calls": 2}
LENGTHS_MS = {"minute": 60_000, "hour": 3_600_000}


class Fund(NamedTuple):
    """One account. Its period is a minute, an hour or none."""

    name: str
    limits: Mapping[str, int]
    per: Period | None = None
    is_the_models: bool = False
    """Whether only requests to the model draw on it."""


@tool(effect="read", max_usd=2, retries=0)
async def rival(ctx: Context[Process]) -> None:
    ctx.charge(await invoke(ctx.deps.stage.dice.randrange, 3))


class Funds:
    """Keeps its own books of every run's intents, and never reads those of the accounts."""

    def __init__(self, world: "BankWorld", funds: Sequence[Fund]) -> None:
        self._world, self._funds = world, {each.name: each for each in funds}
        self._limits = {each.name: dict(each.limits) for each in funds}
        self._highest = {each.name: dict(each.limits) for each in funds}
        self.of_runs = [each.name for each in funds if not each.is_the_models]
        self.of_model = next((each.name for each in funds if each.is_the_models), None)
        self._auditors: dict[str, Auditor] = {}
        self._taken: dict[tuple[str, int], Counter[str]] = {}
        """For each account and period: what its work has cost, or may yet."""
        self._flying: dict[tuple[str, int], tuple[list[tuple[str, int]], Amount]] = {}
        self._rivals = 0

    def open(self) -> None:
        for name in self._funds:
            self._set(name, dict(self._limits[name]))
            self._world.flush()

    # Steps

    def change(self, *, raises: bool = True) -> None:
        """Raise the account that has stopped the run, or else change any of them."""
        world = self._world
        declined = [each.account for each, _ in world.state.declined.values()]
        name = world.dice.choice(sorted(declined or self._funds))
        sign = (10 if world.is_calm else 1) if raises else -1
        self._set(name, {k: max(0, v + sign * MORE[k]) for k, v in self._limits[name].items()})

    def compete(self, number: int) -> None:
        async def call(rt: AsyncRuntime) -> None:
            self._rivals += 1
            await rt.call(rival, id=f"rival {self._rivals}", accounts=self.of_runs)

        self._world.ask(RIVAL, call, number)

    def end_rivals(self) -> None:
        """Those whose processes have died still hold their grants."""

        async def cancel(rt: AsyncRuntime) -> None:
            for id in self._auditors.keys() - {self._world.key.id}:
                with suppress(NotFound):
                    await rt.cancel(id, by="ops")

        if self._rivals:
            self._world.operate(cancel)
            self._world.run_dry()

    def finish(self) -> None:
        """Once every run has stopped, each account has spent just what its period's work cost."""

        async def compare(rt: AsyncRuntime) -> None:
            await rt._engine.treasury.sweep_all()
            for name in self._funds:
                account, taken = await rt.account(name), self._in(name, world.store_clock())
                counts = self._taken.get(taken, Counter())
                spent = {"usd": account.spent.usd * DOLLAR, "steps": account.spent.steps}
                require(all(counts[k] == v for k, v in spent.items()), f"counted-once: {account}")
                stored = audit_record(world.store, Key(ACCOUNTS, name))
                require(stored.status == "idle", f"live: {name} has a grant that never came back")

        world, require = self._world, self._world.witness.require
        if self._funds:
            world.wait(31)
            self.end_rivals()
            world.operate(compare)
            world.run_dry()

    # What is seen

    def stored(self, process: Process, append: Append) -> None:
        if not self._funds:
            return
        if append.key.namespace == ACCOUNTS:
            for event in events_of(append):
                self._world.reached[type(event).__name__] += 1
                self._world.note("account", process, name=append.key.id, change=event)
            return
        auditor = self._auditors.setdefault(append.key.id, Auditor())
        for event in events_of(append):
            before = auditor.state
            auditor.event(event)
            self._count(auditor.state, event)
            self._world.note("drawing", process, change=event, before=before, after=auditor.state)

    def _count(self, run: State, event: events.Event) -> None:
        if isinstance(event, events.Intent):
            is_request = isinstance(event, events.ModelIntent) and self.of_model
            names = [*self.of_runs, *([cast(str, self.of_model)] if is_request else [])]
            periods = [self._in(name, run.now + self._world.skew_ms) for name in names]
            self._flying[run.id, event.job] = periods, event.hold
            for period in periods:
                taken = self._taken.setdefault(period, Counter())
                taken.update(wanted := _counts(event.hold))
                for field, limit in self._highest[period[0]].items():
                    fits = taken[field] <= limit * (DOLLAR if field == "usd" else 1)
                    assert fits or not wanted[field], f"funded: {period[0]} came to {taken}"
        elif isinstance(event, events.Outcome):
            periods, hold = self._flying.pop((run.id, event.job))
            for period in periods:
                self._taken[period].update(_counts(event.cost))
                self._taken[period].subtract(_counts(hold))

    def _in(self, name: str, time: int) -> tuple[str, int]:
        per = self._funds[name].per
        return name, time // LENGTHS_MS[per] if per else 0

    def _set(self, name: str, limits: dict[str, Any]) -> None:
        def set_account(rt: AsyncRuntime) -> Coroutine[Any, Any, object]:
            self._limits[name] = limits
            self._highest[name] = {k: max(v, limits[k]) for k, v in self._highest[name].items()}
            return rt.set_account(name, Budget(**limits), per=self._funds[name].per, by="ops")

        self._world.operate(set_account)


def _counts(amount: Amount) -> dict[str, int]:
    return {
        "usd": amount.picodollars,
        "tokens": amount.input_tokens + amount.output_tokens,
        "steps": amount.steps,
        "tool_calls": amount.tool_calls,
        "effects": amount.effects,
    }
