"""Nothing starts unless the run's grant covers it in every account that it draws on.

A run has at most one grant that new work draws on. When that does not cover an attempt, the run
relinquishes it and asks for another. So it holds nothing spare while it waits for an account.
"""

from exagent.core.decide.admission import compute, emit_if_fits, exhaust
from exagent.core.decide.draft import Draft
from exagent.core.rules.grants import accounts_of, declined_below, is_covered
from exagent.core.rules.limits import time_left
from exagent.core.types.events import Intent, Relinquished, Stopped
from exagent.core.types.job import Job
from exagent.core.types.ledger import Amount
from exagent.core.types.node import ROOT, Node
from exagent.core.types.observations import Drawn
from exagent.core.types.waits import WaitReason
from exagent.core.types.work import Draw


def draw(draft: Draft, node: Node, intent: Intent, least: Amount) -> bool:
    """Whether the grant covers the attempt. If not, the node asks for one, or stalls."""
    accounts = accounts_of(draft.state, intent)
    if not accounts or is_covered(draft.state, accounts, intent.hold):
        return True
    _ask(draft, node, accounts, intent.hold, least)
    return False


def is_worth_entering(draft: Draft, node: Node, job: Job, intent: Intent) -> bool:
    """Entering a tool again has a cost, so the account that stopped its child is asked first."""
    state, hold = draft.state, intent.hold
    if not (hold.tool_calls or hold.picodollars) or not (declined := declined_below(state, job)):
        return True
    least = declined.least.plus(hold) if declined.account in state.accounts else declined.least
    _ask(draft, node, (declined.account,), least, least)
    return False


def _ask(
    draft: Draft, node: Node, accounts: tuple[str, ...], wanted: Amount, least: Amount
) -> None:
    state = draft.state
    declined, ask_again_at = state.declined.get(node.id, (None, 0))
    if declined and state.now < ask_again_at:
        draft.wake_at(ask_again_at)
        exhaust(draft, ROOT, WaitReason.ACCOUNT, declined.detail)
    elif node.id not in draft.agenda.computing:  # Of several calls, the first has its turn.
        if state.grant:
            draft.emit(Relinquished())
        within = time_left(state, node)
        compute(draft, Draw(node.definition, node.id, accounts, wanted, least, within))


def record_drawn(draft: Draft, drawn: Drawn) -> None:
    """A grant that is not recorded is never drawn on, and goes back when the run stops."""
    if not draft.state.halt:
        emit_if_fits(draft, drawn.answer)


def reconsider(draft: Draft) -> None:
    state, stop = draft.state, Stopped("ready", alarm=draft.state.deadline)
    if (state.status, state.reason) == ("exhausted", WaitReason.ACCOUNT.reason):
        emit_if_fits(draft, stop)
