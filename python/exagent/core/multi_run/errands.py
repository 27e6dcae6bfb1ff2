"""An errand is a call that a turn has sent to the background, as its conversation knows it.

    detached, as the turn is consumed -> launched, once its run exists -> reported -> a new turn

From the first step to the third it holds a share of the conversation's budget. As with turns, any
process may take the next step, and each is safe to race for and to crash after.
"""

from collections.abc import Iterable

from attrs import evolve, field, frozen

from exagent.core.multi_run.history import messages_of
from exagent.core.multi_run.shared_budget import SharedBudget
from exagent.core.rules.long_results import whole
from exagent.core.rules.repeats import unknown_writes
from exagent.core.rules.tokens import BYTES_PER_TOKEN
from exagent.core.types.events import Assigned, Needs, Notified
from exagent.core.types.ledger import DIMENSIONS, Amount, Limits
from exagent.core.types.node import ROOT
from exagent.core.types.state import State
from exagent.values.messages import CallStatus, ToolCall, ToolResult
from exagent.values.normalise import Json
from exagent.values.patches import difference

MAX_OPEN = 20
MAX_UNPROMPTED = 20
"""After so many turns in a row that no user has asked for, no call goes to the background."""


@frozen
class Detached:
    """A call of the turn that was just consumed is to have this run, and a share of the budget."""

    run: str
    agent: str
    assignment: Assigned
    args: Json
    """The arguments as they were validated."""
    needs: Needs
    limits: Limits
    """Its share of what the turn had left of each of its own limits."""
    is_cancelled: bool
    """Whether the turn was stopped, so that the run is to be created as cancelled."""


@frozen
class Launched:
    """The errand's run exists."""

    run: str


@frozen
class Allotted:
    """The errand holds this larger share from here on."""

    run: str
    limits: Limits


@frozen
class Reported:
    """An errand's run has ended. Its cost is counted, and its outcome is queued for the model."""

    run: str
    cost: Amount
    milliseconds: int
    bytes: int
    changes: Json
    """What it has changed in `ctx.state`."""
    is_doubtful: bool
    """Whether it has left a write unknown."""
    call: ToolCall
    args: Json
    status: CallStatus
    content: Json
    wrote: bool
    once: bool
    max_result: int | None

    @property
    def notice(self) -> str:
        """It has no text of a tool's, since a model gives a user's message more weight."""
        return (
            f"(This is not from the user. The background call of {self.call.name} has ended. Its "
            "outcome follows: tell the user what they need to know.)"
        )

    @property
    def for_the_turn(self) -> Notified:
        return Notified(
            ROOT,
            self.run,
            self.call,
            self.args,
            self.status,
            self.content,
            self.wrote,
            self.once,
            self.max_result,
        )


@frozen
class Errand:
    """An errand that has not been reported."""

    detached: Detached
    is_launched: bool = False
    is_forgotten: bool = field(default=False, kw_only=True)
    """Whether the history that it came from was reset, so that no turn is to tell of it."""


def detached_by(turn: State) -> Iterable[Detached]:
    """Its background calls share what the turn has left, so its own limits hold for them too.

    Each first gets what one attempt needs, or half if that is not known, and then room for retries.
    """
    root = turn.agent(ROOT)
    used = {name: each.read(root.spent) for name, each in DIMENSIONS.items()}
    used["seconds"] = turn.active_ms
    shares: list[Limits] = [{} for _ in root.detours]
    for name in root.limits.keys() - {"concurrency"}:
        rest = max(0, root.limits[name] - used[name])
        for is_first in (True, False):
            for each, share in zip(root.detours, shares, strict=True):
                one = each.needs.limits.get(name, (rest + 1) // 2 * is_first)
                more = min(rest, one if is_first else one * (each.needs.attempts - 1))
                share[name], rest = share.get(name, 0) + more, rest - more
    for each, share in zip(root.detours, shares, strict=True):
        id, limits = f"{turn.id}.{each.job}", dict(sorted(share.items()))
        yield Detached(
            id, each.agent, each.assignment, each.args, each.needs, limits, bool(turn.halt)
        )


def shared_out(budget: SharedBudget, errands: Iterable[Errand]) -> SharedBudget:
    """Give each errand, oldest first, a share of every limit, as far as what is left allows.

    It keeps the share that it has. Where it has none and its needs are not known, it gets half.
    """
    before, budget = budget.held, evolve(budget, held={})
    for errand in (each.detached for each in errands):
        wanted = errand.needs.limits | errand.limits | before.get(errand.run, {})
        left = budget.left
        left.pop("concurrency", None)  # Nothing of that is ever used up.
        share = {name: min(wanted.get(name, (rest + 1) // 2), rest) for name, rest in left.items()}
        budget = budget.holding(errand.run, share)
    return budget


def reported(run: State, errand: Detached) -> Reported:
    root, call = run.agent(ROOT), errand.assignment.call
    results = (each for each in messages_of(run) if isinstance(each, ToolResult))
    result = next(results, ToolResult(call.id, call.name, "not_executed", "It was cancelled."))
    return Reported(
        run=run.id,
        cost=root.spent,
        milliseconds=run.active_ms,
        bytes=run.bytes,
        changes=difference(run.first_user_state, run.user_state) or None,
        is_doubtful=bool(unknown_writes(run)),
        call=call,
        args=root.last_write.args if root.last_write else errand.args,
        status=result.status,
        content=whole(result).content,
        wrote=result.wrote,
        once=bool(root.last_write and root.last_write.once),
        max_result=result.cut.limit // BYTES_PER_TOKEN if result.cut else 0,
    )
