"""Hooks after a model or a tool. What they are shown is committed first, and held until then."""

from attrs import evolve

from exagent._native import measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import admit_bytes, compute
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe, within
from exagent.core.rules import byte_budget
from exagent.core.types.events import Hooked, Objected, Reviewed
from exagent.core.types.observations import Inspected
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Omitted, Refused, Responded, Returned
from exagent.core.types.state import Job, Node
from exagent.core.types.work import Inspect
from exagent.values.errors import InvalidInput
from exagent.values.messages import ModelResponse, ToolCall, ToolResult


def follow_policy(draft: Draft, node: Node, policy: NodePolicy) -> bool:
    """`reduce` has no policy, so the journal says which hooks there are. False if it cannot."""
    if not admit_bytes(draft, byte_budget.CLOSE):
        return False
    draft.emit(Hooked(node.id, *policy.hooked))
    return True


def inspect_held(draft: Draft, node: Node, jobs: list[Job]) -> bool:
    """True if any job is held. A hook may yet stop the run, so nothing else starts meanwhile."""
    held = [job for job in jobs if job.awaits_hooks]
    if veto := next((job.veto for job in held if job.veto), None):
        flying = any(job.intent and not job.waiting for job in jobs)
        if attempts.drain(draft, node) and not flying:
            attempts.fail_with(draft, node, veto, "hook_error")
    elif held:
        subjects = tuple((job.id, _subject(job)) for job in held)
        compute(draft, Inspect(node.definition, node.id, subjects))
    return bool(held)


def record_inspection(draft: Draft, inspected: Inspected) -> None:
    state = draft.state
    for id, finding in inspected.findings:
        job, node = state.jobs.get(id), state.nodes[inspected.node]
        if job is None or not job.awaits_hooks or job.veto or state.halt:
            continue
        match finding and within(state.slot, finding):
            case Refused(why="retry", error=why):
                _send_back(draft, node, job, why)
            case Refused(why="unsafe") as refusal:
                halt_if_unsafe(draft, refusal)
            case Omitted(marker):
                _store(draft, Reviewed(id, Returned(marker)))
            case Returned() | Responded() | Refused() | None as instead:
                _store(draft, Reviewed(id, instead))
            case other:
                raise InvalidInput(f"A hook cannot come to {other}.")


def _subject(job: Job) -> ModelResponse | tuple[ToolCall, ToolResult]:
    if job.call and job.result:
        return evolve(job.call, args=job.args), job.result
    return job.last.response if isinstance(job.last, Responded) else ModelResponse()


def _send_back(draft: Draft, node: Node, job: Job, why: str) -> None:
    if job.kind == "tool":
        _store(draft, Reviewed(job.id, Returned(why)))
    elif node.objections >= draft.policy[node.definition].output_retries:
        attempts.fail(draft, node, "invalid_output", why)
    else:
        withdrawn = Responded(ModelResponse("(This reply was withdrawn.)"))
        _store(draft, Reviewed(job.id, withdrawn), Objected(node.id, why))


def _store(draft: Draft, review: Reviewed, *more: Objected) -> None:
    """What does not fit is dropped, and computed again when there is room."""
    taken = review.instead or draft.state.jobs[review.job].last
    calls = len(taken.response.calls) if isinstance(taken, Responded) else 0
    if byte_budget.has(draft.state, measure([review, *more]) + calls * byte_budget.CLOSE):
        draft.emit(review)
        for event in more:
            draft.emit(event)
