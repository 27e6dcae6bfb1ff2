"""What becomes of a call whose outcome is unknown: its reconciler is asked, and then a person."""

from exagent.core.decide import attempts
from exagent.core.decide.admission import admit
from exagent.core.decide.draft import Draft
from exagent.core.folding import job as life_cycle
from exagent.core.types.events import ReconcileIntent
from exagent.core.types.ledger import ONE_SLOT
from exagent.core.types.policy import ToolPolicy
from exagent.core.types.results import NotFoundDone
from exagent.core.types.state import Job, Node
from exagent.core.types.work import CallReconciler
from exagent.values.messages import ToolCall
from exagent.values.runs import moment


def reconcile(draft: Draft, node: Node, job: Job, call: ToolCall, tool: ToolPolicy) -> None:
    """The reconciler is asked once for each owner, and once more when `NOT_DONE` comes to count."""
    state = draft.state
    if tool.settle_ms is None:
        attempts.stay_uncertain(draft, job)
        return
    ended = life_cycle.ended_at(job)
    # Both times are rounded down, so a wait takes one millisecond more.
    settled = None if ended is None else ended + tool.settle_ms + (tool.settle_ms > 0)
    trusted = settled is not None and state.now >= settled
    if job.consulted != (state.fence, trusted):
        if admit(draft, node, ONE_SLOT, "read"):
            attempt, key = job.attempts + 1, state.key(job)
            draft.emit(ReconcileIntent(job.id, attempt, "read", ONE_SLOT, trusted))
            draft.work.append(
                CallReconciler(
                    node.definition,
                    job.id,
                    attempt,
                    "read",
                    key,
                    life_cycle.effective(job, call),
                    job.args,
                )
            )
            return
        if state.root.in_flight:
            return
    finding = life_cycle.error_of(job.finding)
    finding = finding and f"The reconciler could not tell: {finding}"
    if isinstance(job.finding, NotFoundDone):
        finding = "The reconciler found nothing, but the write could still land."
    if settled is not None and not trusted:
        finding += f" Resolve it, or resume after {moment(settled + 999):%F %T} UTC to ask again."
        draft.wake_at(settled)
    attempts.stay_uncertain(draft, job, finding.strip())
