"""What becomes of a call whose outcome is unknown: its reconciler is asked, and then a person."""

from exagent.core.decide import attempts
from exagent.core.decide.admission import admit
from exagent.core.decide.draft import Draft
from exagent.core.rules.limits import LONGEST_ABSENCE_MS, MAX_CRASHES, absence
from exagent.core.types.events import ReconcileIntent
from exagent.core.types.job import ToolJob
from exagent.core.types.ledger import ONE_IN_FLIGHT
from exagent.core.types.node import Node
from exagent.core.types.policy import ToolPolicy
from exagent.core.types.results import NotFoundDone, error_of
from exagent.core.types.work import CallReconciler
from exagent.values.runs import moment

FIRST_ABSENCE_MS = 5000
"""How long after its first answer that settles nothing a reconciler is asked again."""


def reconcile(draft: Draft, node: Node, job: ToolJob, tool: ToolPolicy) -> None:
    """The reconciler is asked by each owner, when `NOT_DONE` begins to count, and with backoff.

    `NOT_DONE` counts only when the attempt has ended and `settle` has passed since. Before that,
    the write could still land.
    """
    state = draft.state
    if tool.settle_ms is None:
        attempts.stay_uncertain(draft, job)
        return
    ended = job.unknown_ended_at
    # Both times are rounded down, so a wait takes one millisecond more.
    settled = None if ended is None else ended + tool.settle_ms + (tool.settle_ms > 0)
    trusted = settled is not None and state.now >= settled
    again = _when_to_ask_again(job, None if trusted else settled)
    if job.consulted != (state.fence, trusted) or state.now >= again:
        intent = ReconcileIntent(
            job=job.id, attempt=job.attempts + 1, effect="read", hold=ONE_IN_FLIGHT, trusted=trusted
        )
        if admit(draft, node, intent):
            draft.emit(intent)
            work = CallReconciler(
                definition=draft.definition_of(node),
                job=job.id,
                attempt=intent.attempt,
                effect=intent.effect,
                key=state.key(job),
                call=job.given_call,
                args=job.args,
                types=job.given_types,
            )
            draft.work.append(work)
            return
        if state.root.in_flight:  # There may be room for the reconciler when that has ended.
            return
    if state.crashes >= MAX_CRASHES:  # Only a person can have the reconciler asked.
        attempts.stay_uncertain(draft, job, f"Its last {state.crashes} owners died in a row.")
        return
    finding = error_of(job.finding)
    finding = finding and f"The reconciler could not tell: {finding}"
    if isinstance(job.finding, NotFoundDone):
        finding = "The reconciler found nothing, but the write could still land."
    if settled is not None and not trusted:
        finding += f" Resolve it, or resume after {moment(settled + 999):%F %T} UTC to ask again."
    draft.wake_at(again if state.now < again else state.now + LONGEST_ABSENCE_MS)
    attempts.stay_uncertain(draft, job, finding.strip())


def _when_to_ask_again(job: ToolJob, settles: int | None) -> int:
    """While a write settles, its reconciler is asked no more than every two minutes."""
    wait = absence(FIRST_ABSENCE_MS, max(0, job.findings - 1))
    if settles is None:
        return job.found_at + wait
    return min(settles, job.found_at + max(wait, 2 * attempts.LONGEST_WAIT_MS))
