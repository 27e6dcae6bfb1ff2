"""Whether a run's grant covers an attempt.

`multi_run/account.py` has the other side of a grant, and `specs/account.pml` is the model.
"""

from exagent.core.types.events import Declined, Intent, ModelIntent
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.ledger import DIMENSIONS, ZERO, Amount, Limits
from exagent.core.types.state import State

GRANT_MS = 1000
"""How long a run draws on one grant. So it holds no longer than this what others could use."""


def accounts_of(state: State, intent: Intent) -> tuple[str, ...]:
    """The accounts that an attempt draws on. One that reserves only a place draws on none."""
    if type(intent) is ModelIntent:
        return with_account(state, intent.account)
    return state.accounts if intent.hold.tool_calls or intent.hold.picodollars else ()


def with_account(state: State, own: str | None) -> tuple[str, ...]:
    return state.accounts if own is None or own in state.accounts else (*state.accounts, own)


def left_of_grant(state: State, accounts: tuple[str, ...]) -> Limits | None:
    """The least that these accounts' shares have left. None if the run lacks a share of one."""
    if (grant := state.grant) is None:
        return None
    left: Limits = {}
    for account in accounts:
        if account not in grant.shares:
            return None
        spent, held = state.grants[grant.id][account]
        for name, share in grant.shares[account].items():
            read = DIMENSIONS[name].read
            share -= read(spent) + read(held)
            if left.get(name, share) >= share:
                left[name] = share
    return left


def is_covered(state: State, accounts: tuple[str, ...], hold: Amount) -> bool:
    if (left := left_of_grant(state, accounts)) is None or (hold.unpriced and "usd" in left):
        return False
    for name, count in left.items():  # noqa: SIM110 This is asked before every effect.
        if DIMENSIONS[name].read(hold) > count:
            return False
    return True


def declined_below(state: State, job: Job) -> Declined | None:
    """What an account has refused to one of this tool's open descendants, and not granted since."""
    if not (isinstance(job, ToolJob) and job.open_children):
        return None
    for declined, _ in state.declined.values():
        node = state.nodes[declined.node]
        if node.status == "open" and any(it.id in job.open_children for it in state.lineage(node)):
            return declined
    return None


def held_by_waiting_tools(state: State) -> Amount:
    """What the run holds for tools that wait for children, so that waiting will not free it."""
    held = ZERO
    for job in state.jobs.values():
        if job.drawn and job.intent and isinstance(job, ToolJob) and job.open_children:
            held = held.plus(job.intent.hold)
    return held
