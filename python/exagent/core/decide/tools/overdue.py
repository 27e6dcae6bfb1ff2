"""A write does not start while an earlier one that has timed out could still land after it."""

from exagent.core.decide.draft import Draft
from exagent.core.rules.repeats import overdue_before
from exagent.core.types.job import Doubt, Job, ToolJob
from exagent.core.types.node import Node
from exagent.core.types.waits import WaitReason

PATIENCE_MS = 10_000
"""How long after its timeout the owner waits for such an attempt, before it asks a person."""


def must_wait(draft: Draft, node: Node, job: ToolJob) -> bool:
    """Whether this write must wait. If so, its node sleeps or stalls."""
    state = draft.state
    for other, doubt in overdue_before(state, node, job):
        since = doubt.overdue_since or 0
        what = other.call.name if isinstance(other, ToolJob) else "A model request"
        detail = f"{what} timed out and may still be running, so {job.call.name} has not started."
        if other.done and doubt.resolution != "open":
            if since <= state.now < since + PATIENCE_MS:
                draft.wake_at(since + PATIENCE_MS, backs_off=True)
                return True
            _ask_about(draft, other, doubt, detail)
        draft.stall(WaitReason.UNKNOWN_OUTCOME, detail)
        return True
    return False


def _ask_about(draft: Draft, job: Job, doubt: Doubt, detail: str) -> None:
    asked = (pending.raised for pending in draft.state.pending.values())
    if not any((each.job, each.disputed) == (job.id, doubt.attempt) for each in asked):
        advice = f"{detail} Resolve this when it can no longer act, and the run will go on."
        draft.emit(draft.request(job, WaitReason.UNKNOWN_OUTCOME, advice, disputed=doubt.attempt))
