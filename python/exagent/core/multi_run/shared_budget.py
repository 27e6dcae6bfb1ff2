"""What conversations and sessions share: a budget across their runs, and one open run at a time."""

from typing import Protocol

from attrs import Factory, evolve, field, frozen

from exagent.core.read.view import usage_of
from exagent.core.rules.byte_budget import DEFAULT_BYTES
from exagent.core.rules.limits import (
    has_spent_max_steps,
    limits_on,
    lowered_limits,
    lowest,
    raised_limits,
    refuse_higher,
    refuse_lower,
)
from exagent.core.types.ledger import DIMENSIONS, ZERO, Amount, Limits, in_units
from exagent.core.types.node import AgentNode
from exagent.core.types.state import State
from exagent.values.budget import Usage
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json


@frozen
class Funded:
    """The limits from here on: for all turns together, and for each one."""

    limits: Limits
    turn_limits: Limits
    by: str | None = None
    given: list[Limits] | None = field(default=None, kw_only=True)
    """If a later handle has lowered limits: those that it gave, for all turns and for each."""


@frozen
class Tagged:
    """The accounts that turns draw on from here on, and the labels that they get."""

    accounts: list[str]
    labels: dict[str, str]


NO_TAGS = Tagged([], {})


@frozen
class Consumed:
    """A final run's result has been taken, and its cost counted. This happens once for each."""

    run: str
    status: str
    cost: Amount
    milliseconds: int
    bytes: int
    messages: int = 0
    """How many messages the run adds to a conversation's history."""
    heard: list[str] = Factory(list)
    """The ids of the steering messages that the run took in."""
    doubtful: list[str] | None = field(default=None, kw_only=True)
    """The runs so far, this one included, that may still have a write which is unknown."""
    agent: str | None = field(default=None, kw_only=True)
    """The agent that has the conversation now, if the run was handed off."""
    changes: Json = field(default=None, kw_only=True)
    """What the run has changed in a conversation's `ctx.state`."""


class Cost(Protocol):
    """What a run that has ended has used."""

    @property
    def cost(self) -> Amount: ...
    @property
    def milliseconds(self) -> int: ...
    @property
    def bytes(self) -> int: ...


@frozen
class Parked:
    """The open run waits for a person or for budget. `fence` tells one stop from the next."""

    run: str
    status: str
    reason: str | None
    fence: int


@frozen
class SharedBudget:
    """The limits of a conversation or a session, and what its finished runs have used."""

    funds: Funded = Funded({}, {})
    given: Funded = Funded({}, {})
    """The lowest limits that handles have given. Only lower ones change anything."""
    spent: Amount = ZERO
    milliseconds: int = 0
    bytes: int = 0
    held: dict[str, Limits] = Factory(dict)
    """The share of each of a conversation's background calls, by the id of its run."""

    @property
    def usage(self) -> Usage:
        return usage_of(self.spent, self.milliseconds, self.bytes)

    @property
    def left(self) -> Limits:
        """What is left of the overall limits, not counting the open turn."""
        used = {field: each.read(self.spent) for field, each in DIMENSIONS.items()}
        used["seconds"] = self.milliseconds
        for share in self.held.values():
            used |= {field: used[field] + amount for field, amount in share.items()}
        return {field: max(0, total - used[field]) for field, total in self.funds.limits.items()}

    @property
    def next_limits(self) -> Limits:
        """The limits for the next run.

        Only one is open at a time, so it may have all that is left.
        """
        turn = self.funds.turn_limits
        return turn | {field: min(left, turn.get(field, left)) for field, left in self.left.items()}

    def after_funding(self, event: Funded) -> "SharedBudget":
        limits, turn_limits = self.given.limits, self.given.turn_limits
        if event.given:
            limits, turn_limits = limits | event.given[0], turn_limits | event.given[1]
        elif event.by is None:
            limits, turn_limits = event.limits | limits, event.turn_limits | turn_limits
        return evolve(self, funds=event, given=Funded(limits, turn_limits))

    def lowered_by_handle(self, given: Funded) -> list[Funded]:
        """Take the limits that are new, or lower than any handle gave. So none undoes `extend`."""
        limits = lowered_limits(self.given.limits, given.limits)
        turn_limits = lowered_limits(self.given.turn_limits, given.turn_limits)
        if "slot" in given.turn_limits and "slot" not in self.funds.turn_limits:
            turn_limits["slot"] = given.turn_limits["slot"]
        new = self._lowest(Funded(limits, turn_limits))
        return [evolve(new, given=[limits, turn_limits])] if limits or turn_limits else []

    def limited(self, given: Funded, holder: str) -> list[Funded]:
        """Lower or add limits for a person."""
        refuse_higher(self.funds.limits, given.limits, holder)
        refuse_higher(self.funds.turn_limits, given.turn_limits, holder)
        return self._if_changed(self._lowest(given))

    def extended(self, totals: Funded, run: State | None) -> list[Funded]:
        """Raise its limits to new totals, or add them. `run` is the open run."""
        old = self.funds
        # A total of steps that is already spent can only be meant for `max_steps`.
        spent = run.root.spent.steps if run and has_spent_max_steps(run) else 0
        default = {"bytes": DEFAULT_BYTES} if "bytes" in totals.turn_limits else {}
        limits = _raised(old.limits, totals.limits, spent and spent + self.spent.steps)
        turn_limits = _raised(default | old.turn_limits, totals.turn_limits, spent)
        return self._if_changed(Funded(limits, turn_limits, by=totals.by))

    def _lowest(self, given: Funded) -> Funded:
        limits, turn_limits = self.funds.limits, self.funds.turn_limits
        return Funded(
            lowest(limits, given.limits), lowest(turn_limits, given.turn_limits), given.by
        )

    def _if_changed(self, new: Funded) -> list[Funded]:
        is_same = (new.limits, new.turn_limits) == (self.funds.limits, self.funds.turn_limits)
        return [] if is_same else [new]

    def lowering_for(self, run: State, turn_limits: Limits) -> Limits:
        """What the open run must be lowered to, to keep within what is left and these limits."""
        return lowered_limits(limits_on(run, run.root), lowest(self.left, turn_limits))

    def extension_for(self, run: State, totals: Funded, is_again: bool) -> Limits:
        """What the open run must be extended by, after this budget was extended to `totals`.

        If that `is_again`, and so has changed nothing here, a limit that was lowered there stays.
        """
        limits, named = limits_on(run, run.root), totals.limits | totals.turn_limits
        if is_again:
            lowered = lowered_limits(lowest(run.root.declared, run.asked), run.root.limits)
            named = {name: total for name, total in named.items() if name not in lowered}
        share = {name: limit for name, limit in self.next_limits.items() if name in named}
        raised = raised_limits(limits, share)
        if run.status == "exhausted":  # A child's limit may be what has stopped it.
            for name, total in raised_limits(run.nodes[run.stopped_at].limits, share).items():
                raised.setdefault(name, total)
        if steps := max(each.get("steps", 0) for each in (totals.limits, totals.turn_limits)):
            raised.setdefault("steps", limits.get("steps", steps))  # This lifts `max_steps`.
        return raised

    def holding(self, run: str, share: Limits | None) -> "SharedBudget":
        """This budget with another share for a background call, or with none."""
        others = {id: each for id, each in self.held.items() if id != run}
        return evolve(self, held=others if share is None else others | {run: share})

    def check_share(self, owner: str, limits: Limits) -> None:
        """Raise if these limits would give the open run more than is left."""
        for name, left in self.left.items():
            if limits.get(name, 0) > left:
                raise InvalidInput(
                    f"{owner!r} has only {name}={in_units(name, left)} left for this turn. "
                    "Extend its budget first."
                )

    def after(self, run: Cost) -> "SharedBudget":
        spent, time = self.spent.plus(run.cost), self.milliseconds + run.milliseconds
        return evolve(self, spent=spent, milliseconds=time, bytes=self.bytes + run.bytes)


def funded(limits: Limits, turn_limits: Limits, by: str | None = None) -> Funded:
    if limits.keys() - DIMENSIONS.keys():
        raise InvalidInput("bytes and slot limit one turn: put them in turn_budget.")
    return Funded(limits, turn_limits, by)


def tagged(stored: Tagged, given: Tagged) -> list[Tagged]:
    """A handle can add accounts and labels, and can change a label, but can take none away."""
    if given is NO_TAGS:
        return []
    accounts = [*dict.fromkeys([*stored.accounts, *given.accounts])]
    merged = Tagged(accounts, stored.labels | given.labels)
    return [] if merged == stored else [merged]


def consumed(run: State, messages: int = 0) -> Consumed:
    root = run.root
    return Consumed(
        run=run.id,
        status=run.status,
        cost=root.spent,
        milliseconds=run.active_ms,
        bytes=run.bytes,
        messages=messages,
        heard=[*root.heard] if isinstance(root, AgentNode) else [],
    )


def parked(run: State) -> Parked:
    return Parked(run=run.id, status=run.status, reason=run.reason, fence=run.fence)


def run_id(parent: str, lifetime: str, number: int) -> str:
    """The id of a turn's run.

    It fits in 256 bytes, and differs from the turns of any pruned record that had the same id.
    """
    return f"{parent.encode()[:200].decode(errors='ignore')}/{lifetime[-12:]}/{number}"


def _raised(limits: Limits, totals: Limits, spent_steps: int) -> Limits:
    refuse_lower(limits, totals)
    is_no_limit = "steps" not in limits and 0 < totals.get("steps", 0) <= spent_steps
    return limits | {k: v for k, v in totals.items() if not (k == "steps" and is_no_limit)}
