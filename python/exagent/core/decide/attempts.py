"""What all jobs share in `transition`: what to do next with one, when to retry, and giving up."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from exagent._native import digest
from exagent.core.decide.admission import admit
from exagent.core.decide.draft import Draft
from exagent.core.decide.grants import draw, is_worth_entering
from exagent.core.decide.outcomes import ask_about_doubts, suspend
from exagent.core.rules.left_out import OUTCOMES, PARTLY_DONE, PARTLY_UNKNOWN
from exagent.core.rules.reentry import question_about
from exagent.core.rules.repeats import has_unknown_below
from exagent.core.types.events import Closed, Intent, ModelIntent
from exagent.core.types.job import Job, ParentJob, ToolJob
from exagent.core.types.ledger import Amount
from exagent.core.types.node import Node
from exagent.core.types.results import (
    Asked,
    Crashed,
    Diverged,
    Lost,
    Suspended,
    Unavailable,
    error_of,
    is_refused,
    is_unexpected,
)
from exagent.core.types.waits import WaitReason
from exagent.values.messages import CallStatus, Effect

NextAction: TypeAlias = Literal[
    "wait",  # An attempt is in flight.
    "wait_for_children",
    "attempt",
    "find_out",  # An attempt is unknown, so a reconciler or a person must say what it did.
    "ask",  # The last attempt has a question for a person.
    "tell_model",  # The call was wrong, and the model is to hear why.
    "wait_for_provider",  # The model is unavailable, and its retries are used up.
    "give_up",  # The job has failed. The agent's policy says whether the agent fails with it.
    "fail_node",  # The task is impossible or unsafe, so the node fails whatever its policy says.
]

UNFINISHED = "It was stopped before it finished."
MAX_NOT_LANDED = 3
"""A write that has failed this often, each time without landing, is not attempted again."""
LONGEST_WAIT_MS = 60_000
"""If a provider asks for a longer wait than this, the run stops instead of waiting."""
FIRST_BACKOFF_MS = {"model": 500, "tool": 100, "verify": 100}


def next_action(job: Job, effect: Effect, retries: int) -> NextAction:
    """What to do with an unfinished job, given its phase and what today's code says of it."""
    phase, last = job.phase, job.last
    if phase == "in_flight":
        return "wait"
    if phase in ("awaiting_children", "delegated"):
        return "wait_for_children"
    if last is not None and is_refused(last, "impossible", "unsafe"):
        return "fail_node"
    if type(last) is Diverged:
        return "ask"
    again = last is None or isinstance(last, Lost | Suspended) or _worth_retrying(job, retries)
    if phase == "unknown":
        return "attempt" if again and job.may_repeat(effect) else "find_out"
    if again:
        return "give_up" if job.attempts and _never_lands(job) else "attempt"
    if isinstance(last, Asked):
        return "ask"
    if isinstance(last, Unavailable):
        return "wait_for_provider"
    return "tell_model" if is_refused(last, "retry", "reported") else "give_up"


def begin(draft: Draft, node: Node, job: Job, intent: Intent) -> bool:
    """Emit the intent if it `may_begin`."""
    if admitted := may_begin(draft, node, job, intent):
        draft.emit(intent)
    return admitted


def may_begin(
    draft: Draft,
    node: Node,
    job: Job,
    intent: Intent,
    *,
    at_once: bool = False,
    least_wait: int = 0,
    least_hold: Amount | None = None,
) -> bool:
    """Whether the attempt fits the budget and its accounts, and the job's backoff is over.

    `at_once` skips the backoff. `least_hold` is what the attempt could make do with.
    """
    more_bytes = job.last.wants_bytes if type(job.last) is Suspended else 0
    if not admit(draft, node, intent, more_bytes):
        return False
    if job.failures and isinstance(job.last, Crashed | Unavailable) and not at_once:
        wait = max(FIRST_BACKOFF_MS[job.kind] << min(job.failures - 1, 6), least_wait)
        if isinstance(job.last, Unavailable):
            # Up to a quarter is added, so that runs that were refused together come back apart.
            spread = int(digest(draft.state.key(job))[:2], 16)
            wait = max(wait, job.last.retry_after_ms) + wait * spread // 1024
        # A clock that was set back must not make the wait longer.
        if job.failed_at <= draft.state.now < job.failed_at + wait:
            draft.wake_at(job.failed_at + wait, backs_off=True)
            return False
    if draft.state.declined and not is_worth_entering(draft, node, job, intent):
        return False
    has_accounts = draft.state.accounts or (type(intent) is ModelIntent and intent.account)
    return not has_accounts or draw(draft, node, intent, least_hold or intent.hold)


def ask(draft: Draft, job: Job) -> None:
    """Put the last attempt's question to a person, and wait for the answer."""
    why, text = WaitReason.QUESTION, job.last.question.text if type(job.last) is Asked else ""
    if type(job.last) is Diverged and isinstance(job, ParentJob):
        why, text = WaitReason.DIVERGED, question_about(draft.state, job, job.last).text
    if job.request is None:
        draft.emit(draft.request(job, why, text))
    draft.stall(why, text)


def stay_uncertain(draft: Draft, job: Job, finding: str = "") -> None:
    """Ask a person what the job's unknown attempts did, and wait for the decision."""
    ask_about_doubts(draft, job, finding)
    what = job.call.name if isinstance(job, ToolJob) else "the model request"
    parts = [f"It is not known whether {what} took effect.", finding, error_of(job.last)]
    draft.stall(WaitReason.UNKNOWN_OUTCOME, " ".join(filter(None, parts)))


def abandon(draft: Draft, jobs: Sequence[Job], why: str) -> None:
    """Close each unfinished job with the result that is true of it. None may be in flight."""
    for job in jobs:
        if job.waiting:
            suspend(draft, job)
            job = draft.state.jobs.get(job.id, job)
        if job.done or not (isinstance(job, ToolJob) or job.request or job.doubts):
            continue
        if job.unknown:
            ask_about_doubts(draft, job)
            _close(draft, job, "unknown", OUTCOMES["unknown"])
        elif is_refused(job.last, "retry"):
            _close(draft, job, "validation_error")
        elif error_of(job.last) or _never_lands(job):
            _close(draft, job, "failed")
        elif isinstance(job, ToolJob) and job.open_children:
            _close(draft, job, "failed", UNFINISHED)
        else:
            _close(draft, job, "not_executed", why)


def _close(draft: Draft, job: Job, status: CallStatus, why: str = "") -> None:
    """A model reads an unexpected error only if its agent reports errors: it may hold secrets."""
    node = draft.state.nodes[job.node]
    if isinstance(job, ToolJob) and job.children and job.wrote and status != "unknown":
        is_unknown = has_unknown_below(draft.state, job.node, job.call)
        why = f"{why} {PARTLY_UNKNOWN if is_unknown else PARTLY_DONE}".strip()
    policy = draft.policy.get(node.definition)
    is_reported = node.kind != "agent" or (policy is not None and policy.reports_errors)
    quiet = is_unexpected(job.last) and not is_reported
    draft.emit(Closed(job.id, status, why, quiet=quiet or None))


def _never_lands(job: Job) -> bool:
    return isinstance(job, ToolJob) and job.times_not_landed >= MAX_NOT_LANDED


def _worth_retrying(job: Job, retries: int) -> bool:
    last = job.last
    if isinstance(last, Unavailable):
        return last.transient and last.retry_after_ms <= LONGEST_WAIT_MS and job.failures <= retries
    return isinstance(last, Crashed) and job.failures <= retries
