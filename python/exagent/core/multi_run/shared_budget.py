"""The budget of a conversation or a session: one for its lifetime, and one for each of its runs."""

from attrs import Factory, frozen

from exagent.core.decide.admission import in_units
from exagent.core.read.view import usage_of
from exagent.core.rules.byte_budget import DEFAULT_BYTES
from exagent.core.types.ledger import DIMENSIONS, ZERO, Amount, Limits
from exagent.core.types.state import State
from exagent.values.budget import Usage
from exagent.values.errors import InvalidInput


@frozen
class Funded:
    """The limits from here on."""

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
    """How many it adds to a conversation's history."""
    heard: list[str] = Factory(list)
    """The ids of the steering messages that it took in."""


@frozen
class Parked:
    """The open run waits for a person or for budget. `fence` tells one stop from the next."""

    run: str
    status: str
    reason: str | None
    fence: int


@frozen
class SharedBudget:
    funds: Funded = Funded({}, {})
    spent: Amount = ZERO
    milliseconds: int = 0
    bytes: int = 0

    @property
    def usage(self) -> Usage:
        return usage_of(self.spent, self.milliseconds, self.bytes)

    @property
    def left(self) -> Limits:
        """Of the lifetime's limits, not counting the open run."""
        used = {field: each.read(self.spent) for field, each in DIMENSIONS.items()}
        used["seconds"] = self.milliseconds
        return {field: max(0, total - used[field]) for field, total in self.funds.limits.items()}

    @property
    def next_limits(self) -> Limits:
        """One run is open at a time, so it may have all that is left."""
        turn = self.funds.turn_limits
        return turn | {field: min(left, turn.get(field, left)) for field, left in self.left.items()}

    def check_share(self, owner: str, limits: Limits) -> None:
        """The open run may not be given more than is left."""
        for field, left in self.left.items():
            if limits.get(field, 0) > left:
                raise InvalidInput(
                    f"{owner!r} has only {field}={in_units(field, left)} left for this turn. "
                    "Extend its budget first."
                )

    def after(self, run: Consumed) -> "SharedBudget":
        spent, time = self.spent.plus(run.cost), self.milliseconds + run.milliseconds
        return SharedBudget(self.funds, spent, time, self.bytes + run.bytes)

    def raised(self, more: Funded) -> Funded:
        """These are new totals, not increments. What has no limit is not given one."""
        turn = {"bytes": DEFAULT_BYTES} if "bytes" in more.turn_limits else {}
        turn = _raised(turn | self.funds.turn_limits, more.turn_limits)
        return Funded(_raised(self.funds.limits, more.limits), turn, more.by)


def funded(limits: Limits, turn_limits: Limits, by: str | None = None) -> Funded:
    if limits.keys() - DIMENSIONS.keys():
        raise InvalidInput("bytes and slot limit one turn: put them in turn_budget.")
    return Funded(limits, turn_limits, by)


def consumed(run: State, messages: int = 0) -> Consumed:
    root = run.root
    return Consumed(
        run.id, run.status, root.spent, run.active_ms, run.bytes, messages, [*root.heard]
    )


def parked(run: State) -> Parked:
    return Parked(run.id, run.status, run.reason, run.fence)


def run_id(parent: str, lifetime: str, number: int) -> str:
    """It fits an id's 256 bytes, and is no other record's, even one that had the parent's id."""
    return f"{parent.encode()[:200].decode(errors='ignore')}/{lifetime[-12:]}/{number}"


def _raised(limits: Limits, totals: Limits) -> Limits:
    for field in totals.keys() & limits.keys():
        if totals[field] < limits[field]:
            raise InvalidInput(
                f"{field}={in_units(field, totals[field])} is below the present "
                f"{in_units(field, limits[field])}. Give the new total, not an increment."
            )
    return {field: totals.get(field, limit) for field, limit in limits.items()}
