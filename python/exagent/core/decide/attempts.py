"""What every job shares in `transition`: where it stands, when to retry, and how to end it."""

from typing import Literal, TypeAlias

from exagent._native import digest, measure
from exagent.core.decide.admission import admit
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe, raise_doubt, suspend
from exagent.core.folding import job as life_cycle
from exagent.core.rules import byte_budget
from exagent.core.types.events import Closed, Computed, Draining, Failed, Source, Succeeded
from exagent.core.types.ledger import Amount
from exagent.core.types.results import Asked, Crashed, Lost, Refused, Suspended, Unavailable
from exagent.core.types.state import Job, Node
from exagent.values.messages import Effect
from exagent.values.normalise import Json
from exagent.values.text import clip

Standing: TypeAlias = Literal[
    "flying", "waiting", "due", "unknown", "asking", "invalid", "unavailable", "failed", "fatal"
]

UNFINISHED = "It was stopped before it finished."
MAX_CLEARED = 3
"""A write that fails this often, each time without landing, is not attempted again."""
LONGEST_WAIT_MS = 60_000
"""A run stops, where a provider wants it to wait longer than this."""


def standing(job: Job, effect: Effect, retries: int) -> Standing:
    last = job.last
    if job.intent:
        return "waiting" if job.waiting else "flying"
    if job.open_children and None in job.children:
        return "waiting"
    if last is None and not (job.doubts or job.cleared):
        return "due"
    if isinstance(last, Refused) and last.why in ("impossible", "unsafe"):
        return "fatal"
    again = last is None or isinstance(last, Lost | Suspended) or _worth_retrying(job, retries)
    if job.doubts and job.unknown:
        return "due" if again and life_cycle.may_repeat(job, effect) else "unknown"
    if again:
        return "due" if job.cleared < MAX_CLEARED else "failed"
    if isinstance(last, Asked):
        return "asking"
    if isinstance(last, Unavailable):
        return "unavailable"
    told = isinstance(last, Refused) and last.why in ("retry", "reported")
    return "invalid" if told else "failed"


def may_start(
    draft: Draft, node: Node, job: Job, hold: Amount, effect: Effect, *, at_once: bool = False
) -> bool:
    """Whether a due job fits the budget and has waited out its backoff."""
    more_bytes = job.last.wants_bytes if type(job.last) is Suspended else 0
    if not admit(draft, node, hold, effect, more_bytes):
        return False
    if job.failures and isinstance(job.last, Crashed | Unavailable) and not at_once:
        wait = (500 if job.kind == "model" else 100) << min(job.failures - 1, 6)
        if isinstance(job.last, Unavailable):
            # Up to a quarter more, so that runs that were refused together come back apart.
            spread = int(digest(draft.state.key(job))[:2], 16)
            wait = max(wait, job.last.retry_after_ms) + wait * spread // 1024
        # A clock that was set back must not make the wait longer.
        if job.last_at <= draft.state.now < job.last_at + wait:
            draft.wake_at(job.last_at + wait, backs_off=True)
            return False
    return True


def ask(draft: Draft, job: Job) -> None:
    text = job.last.question.text if isinstance(job.last, Asked) else ""
    if job.request is None:
        draft.emit(draft.request(job, "question", text))
    draft.stall("needs_human", "question", text)


def stay_uncertain(draft: Draft, job: Job, finding: str = "") -> None:
    raise_doubt(draft, job, finding)
    what = job.call.name if job.call else "the model request"
    parts = [f"It is not known whether {what} took effect.", finding, life_cycle.error_of(job.last)]
    draft.stall("uncertain", "unknown_outcome", " ".join(filter(None, parts)))


def abandon(draft: Draft, jobs: list[Job], why: str) -> None:
    """Give each unfinished job the result that is true of it. None may hold a slot."""
    for job in jobs:
        if job.waiting:
            suspend(draft, job)
            job = draft.state.jobs.get(job.id, job)
        if job.done or not (job.call or job.request or job.doubts):
            continue
        if job.unknown:
            raise_doubt(draft, job)
            draft.emit(Closed(job.id, "unknown", "It is not known whether this took effect."))
        elif isinstance(job.last, Refused) and job.last.why == "retry":
            draft.emit(Closed(job.id, "validation_error"))
        elif life_cycle.error_of(job.last) or job.cleared >= MAX_CLEARED:
            draft.emit(Closed(job.id, "failed"))
        elif job.open_children:
            draft.emit(Closed(job.id, "failed", UNFINISHED))
        else:
            draft.emit(Closed(job.id, "not_executed", why))


def succeed(draft: Draft, node: Node, source: Source | None = None) -> None:
    if not node.open_children or drain(draft, node):
        draft.emit(Succeeded(node.id, source))


def fail(draft: Draft, node: Node, reason: str, detail: str) -> None:
    """A node whose children are still at work fails at a later visit, once they have drained."""
    if drain(draft, node):
        abandon(draft, draft.state.batch(node), "Not run, because something else failed.")
        draft.emit(Failed(node.id, reason, clip(detail, byte_budget.ERROR_TEXT)))


def drain(draft: Draft, node: Node) -> bool:
    """Admit nothing more below the node. Once nothing is in flight there, cancel what is open."""
    node = draft.state.nodes[node.id]
    if node.open_children and node.in_flight:
        if not node.draining:
            draft.emit(Draining(node.id))
        return False
    for child in draft.state.open_children(node):
        fail(draft, child, "cancelled", UNFINISHED)
        draft.agenda = draft.agenda.visiting(child.id)
    return True


def fail_for(draft: Draft, node: Node, cause: Job, reason: str) -> None:
    error = life_cycle.error_of(cause.last) or f"It failed {cause.cleared} times without landing."
    if isinstance(cause.last, Refused) and cause.last.why == "impossible":
        reason = "impossible"
    fail(draft, node, reason, f"{cause.call.name}: {error}" if cause.call else error)


def fail_with(draft: Draft, node: Node, refusal: Refused, reason: str) -> None:
    """For what a computation has raised."""
    halt_if_unsafe(draft, refusal)
    fail(draft, node, "impossible" if refusal.why == "impossible" else reason, refusal.error)


def store_computed(draft: Draft, node: Node, value: Json, recipe: Json = None) -> None:
    """If it does not fit for now, it is computed again later."""
    state = draft.state
    if (size := measure(value if recipe is None else [value, recipe])) > state.slot:
        detail = f"A computed value takes {size} bytes, and the slot is {state.slot}."
        fail(draft, node, "result_omitted", detail)
    elif byte_budget.has(state, size + byte_budget.CLOSE):
        draft.emit(Computed(node.id, value, recipe))


def _worth_retrying(job: Job, retries: int) -> bool:
    last = job.last
    if isinstance(last, Unavailable):
        return last.transient and last.retry_after_ms <= LONGEST_WAIT_MS and job.failures <= retries
    return isinstance(last, Crashed) and job.failures <= retries
