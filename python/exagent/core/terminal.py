"""The terminal order: whether a run stops now, and with which status.

The status of a run that waits, and that of every node, is worked out here and nowhere else.
"""

from exagent.core.rules.blocked import blocked_by
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.types.events import Stopped
from exagent.core.types.node import ROOT, Node
from exagent.core.types.state import State
from exagent.core.types.waits import Stall, WaitReason
from exagent.values.errors import InvariantViolated
from exagent.values.runs import FINAL, Status
from exagent.values.text import clip

_BY_URGENCY = tuple(dict.fromkeys(each.status for each in WaitReason))


def stop_reason(state: State, stalls: list[Stall], *, busy: bool) -> Stopped | None:
    """The stop that the owner must commit, or None if the run goes on. The first rule wins.

    `busy` says that some node waits for a computation, for a time that is near or for its tool.
    """
    root = state.root
    if root.in_flight:  # What is in flight ends first, so that its outcome is recorded.
        return None
    if halt := state.halt:  # The run was cancelled, passed its deadline or violated safety.
        return Stopped(halt.status, halt.reason, halt.detail)
    if root.status == "succeeded":
        if why := blocked_by(state, root):
            return _stop_for(why, detail="A failed branch left a write unknown.")
        return Stopped("succeeded")
    if root.status == "failed":
        return Stopped("failed", root.reason, clip(root.detail, DETAIL_TEXT))
    if busy:
        return None
    if not stalls:
        raise InvariantViolated(f"live: run {state.id!r} can neither move nor stop")
    if not state.pending:  # A write may wait for an overdue call whose retry waits for budget.
        stalls = [each for each in stalls if each.why.request is None] or stalls
    # Among stalls with one status, that of the earliest node is about the widest limit.
    stall = min(stalls, key=lambda each: (_BY_URGENCY.index(each.why.status), each.node))
    return _stop_for(stall.why, detail=stall.detail, node=stall.node)


def stop_after_guest(state: State) -> Stopped:
    """What a stopped run's status is after a guest's commit: `ready`, unless it still waits."""
    if why := blocked_by(state, state.root):
        return _stop_for(why, alarm=state.alarm)
    return Stopped("ready", alarm=state.deadline)


def node_status(state: State, node: Node) -> Status:
    """The status that users see for one node."""
    if node.status != "open":
        return "cancelled" if node.reason == "cancelled" else node.status
    if node.id == ROOT:
        return state.status
    if state.status in FINAL:
        return "cancelled"
    if why := blocked_by(state, node):
        return why.status
    return state.status if state.status in ("running", "exhausted") else "ready"


def _stop_for(
    why: WaitReason, *, detail: str = "", alarm: int | None = None, node: int = ROOT
) -> Stopped:
    return Stopped(status=why.status, reason=why.reason, detail=detail, alarm=alarm, node=node)
