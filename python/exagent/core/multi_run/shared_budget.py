"""What conversations and sessions share: a budget across their runs, and one open run at a time."""

from attrs import Factory, evolve, frozen

from exagent.core.read.view import usage_of
from exagent.core.rules.byte_budget import DEFAULT_BYTES
from exagent.core.rules.limits import limits_on, raised_limits, refuse_lower
from exagent.core.types.ledger import DIMENSIONS, ZERO, Amount, Limits, in_units
from exagent.core.types.node import AgentNode
from exagent.core.types.state import State
from exagent.values.budget import Usage
from exagent.values.errors import InvalidInput


@frozen
class Funded:
    """The limits from here on: for all turns together, and for each one."""

    limits: Limits
    turn_limits: Limits
    by: str | None = None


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
    spent: Amount = ZERO
    milliseconds: int = 0
    bytes: int = 0

    @property
    def usage(self) -> Usage:
        return usage_of(self.spent, self.milliseconds, self.bytes)

    @property
    def left(self) -> Limits:
        """What is left of the overall limits, not counting the open run."""
        used = {field: each.read(self.spent) for field, each in DIMENSIONS.items()}
        used["seconds"] = self.milliseconds
        return {field: max(0, total - used[field]) for field, total in self.funds.limits.items()}

    @property
    def next_limits(self) -> Limits:
        """The limits for the next run.

        Only one is open at a time, so it may have all that is left.
        """
        turn = self.funds.turn_limits
        return turn | {field: min(left, turn.get(field, left)) for field, left in self.left.items()}

    def with_missing_limits(self, given: Funded) -> list[Funded]:
        """Add the limits that it lacks. Those that it has stay, since they may have been raised."""
        old = self.funds
        limits, turn_limits = given.limits | old.limits, given.turn_limits | old.turn_limits
        is_same = (limits, turn_limits) == (old.limits, old.turn_limits)
        return [] if is_same else [Funded(limits, turn_limits)]

    def extended(self, totals: Funded) -> list[Funded]:
        """Raise its limits to new totals."""
        old = self.funds
        default = {"bytes": DEFAULT_BYTES} if "bytes" in totals.turn_limits else {}
        turn_limits = _raised(default | old.turn_limits, totals.turn_limits)
        new = Funded(_raised(old.limits, totals.limits), turn_limits, by=totals.by)
        return [] if evolve(new, by=old.by) == old else [new]

    def extension_for(self, run: State, totals: Funded) -> Limits:
        """What the open run must be extended by, after this budget was extended to `totals`."""
        limits, named = limits_on(run, run.root), totals.limits | totals.turn_limits
        share = {name: limit for name, limit in self.next_limits.items() if name in named}
        raised = raised_limits(limits, share)
        if steps := max(each.get("steps", 0) for each in (totals.limits, totals.turn_limits)):
            raised.setdefault("steps", limits.get("steps", steps))  # This lifts `max_steps`.
        return raised

    def check_share(self, owner: str, limits: Limits) -> None:
        """Raise if these limits would give the open run more than is left."""
        for field, left in self.left.items():
            if limits.get(field, 0) > left:
                raise InvalidInput(
                    f"{owner!r} has only {field}={in_units(field, left)} left for this turn. "
                    "Extend its budget first."
                )

    def after(self, run: Consumed) -> "SharedBudget":
        spent, time = self.spent.plus(run.cost), self.milliseconds + run.milliseconds
        return evolve(self, spent=spent, milliseconds=time, bytes=self.bytes + run.bytes)


def funded(limits: Limits, turn_limits: Limits, by: str | None = None) -> Funded:
    if limits.keys() - DIMENSIONS.keys():
        raise InvalidInput("bytes and slot limit one turn: put them in turn_budget.")
    return Funded(limits, turn_limits, by)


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


def _raised(limits: Limits, totals: Limits) -> Limits:
    refuse_lower(limits, totals)
    return limits | raised_limits(limits, totals)
