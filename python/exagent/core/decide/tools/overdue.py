"""A write does not start while an earlier one that has timed out could still land after it."""

from exagent.core.decide.draft import Draft
from exagent.core.rules.repeats import doubted_before
from exagent.core.types.job import Doubt, Job, ToolJob
from exagent.core.types.node import Node
from exagent.core.types.waits import WaitReason

PATIENCE_MS = 10_000
"""How long after its timeout the owner waits for such an attempt, before it asks a person."""


def must_wait(draft: Draft, node: Node, job: Job) -> bool:
    """Whether this write, or the end of a turn, must wait. If so, it is looked at again later."""
    for other in doubted_before(draft.state, node, job):
        if other.done and other.intent and other.intent.effect != "read":
            return True  # A late result has finished that job while its retry is in flight.
        for doubt in other.doubts:
            if doubt.overdue_since is not None and doubt.ended_at is None:
                _wait_for(draft, other, doubt, job)
                return True
    return False


def _wait_for(draft: Draft, other: Job, doubt: Doubt, job: Job) -> None:
    """An attempt that is still unknown already has a request, or will be retried."""
    since, is_settled = doubt.overdue_since or 0, other.done and doubt.resolution != "open"
    if is_settled and since <= draft.state.now < since + PATIENCE_MS:
        draft.wake_at(since + PATIENCE_MS, backs_off=True)
        return
    what = other.call.name if isinstance(other, ToolJob) else "A model request"
    waiting = job.call.name if isinstance(job, ToolJob) else "the end of the turn"
    detail = f"{what} timed out and may still be running, so {waiting} waits."
    if is_settled:
        _ask_about(draft, other, doubt, detail)
    draft.stall(WaitReason.UNKNOWN_OUTCOME, detail)


def _ask_about(draft: Draft, job: Job, doubt: Doubt, detail: str) -> None:
    asked = (pending.raised for pending in draft.state.pending.values())
    if not any((each.job, each.disputed) == (job.id, doubt.attempt) for each in asked):
        advice = f"{detail} Resolve this when it can no longer act, and the run will go on."
        draft.emit(draft.request(job, WaitReason.UNKNOWN_OUTCOME, advice, disputed=doubt.attempt))
