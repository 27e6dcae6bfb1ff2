"""Nothing starts unless the run's grant covers it in every account that it draws on.

A run has at most one grant that new work draws on. When that does not cover an attempt, the run
relinquishes it and asks for another. So it holds nothing spare while it waits for an account.
"""

from exagent.core.decide.admission import compute, emit_if_fits, exhaust
from exagent.core.decide.draft import Draft
from exagent.core.rules.grants import accounts_of, is_covered
from exagent.core.types.events import Intent, Relinquished, Stopped
from exagent.core.types.ledger import Amount
from exagent.core.types.node import ROOT, Node
from exagent.core.types.observations import Drawn
from exagent.core.types.waits import WaitReason
from exagent.core.types.work import Draw


def draw(draft: Draft, node: Node, intent: Intent, least: Amount) -> bool:
    """Whether the grant covers the attempt. If not, the node asks for one, or stalls."""
    state = draft.state
    accounts = accounts_of(state, intent)
    if not accounts or is_covered(state, accounts, intent.hold):
        return True
    declined, ask_again_at = state.declined.get(node.id, (None, 0))
    if declined and state.now < ask_again_at:
        draft.wake_at(ask_again_at)
        exhaust(draft, ROOT, WaitReason.ACCOUNT, declined.detail)
    elif node.id not in draft.agenda.computing:  # Of several calls, the first has its turn.
        if state.grant:
            draft.emit(Relinquished())
        compute(draft, Draw(node.definition, node.id, accounts, intent.hold, least))
    return False


def record_drawn(draft: Draft, drawn: Drawn) -> None:
    """A grant that is not recorded is never drawn on, and goes back when the run stops."""
    if not draft.state.halt:
        emit_if_fits(draft, drawn.answer)


def reconsider(draft: Draft) -> None:
    state, stop = draft.state, Stopped("ready", alarm=draft.state.deadline)
    if (state.status, state.reason) == ("exhausted", WaitReason.ACCOUNT.reason):
        emit_if_fits(draft, stop)
