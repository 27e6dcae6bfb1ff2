"""Hooks after a model or a tool.

An outcome is committed first, so that no hook can lose it. It joins the history only when the hooks
have passed it.
"""

from collections.abc import Sequence

from attrs import evolve

from exagent.core.decide import endings
from exagent.core.decide.admission import compute, emit_if_fits, emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe
from exagent.core.rules.left_out import with_other_content
from exagent.core.rules.oversize import within_room
from exagent.core.types.events import Hooked, Hooking, Objected, Reviewed
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.observations import Inspected
from exagent.core.types.results import Omitted, Refused, Responded, Returned
from exagent.core.types.work import Inspect
from exagent.values.errors import InvalidInput
from exagent.values.messages import ModelResponse, ToolCall, ToolResult


def follow_policy(draft: Draft, node: Node, hooked: Hooking) -> bool:
    """Record which hooks the agent has today, since `reduce` has no policy to tell it."""
    event = Hooked(
        node.id,
        hooked.responses,
        hooked.results,
        all_statuses=hooked.all_statuses or None,
        answers=hooked.answers or None,
    )
    return emit_or_stall(draft, event)


def inspect(draft: Draft, node: Node, jobs: Sequence[Job]) -> bool:
    """Show the hooks the jobs that await them. Returns whether there are any.

    The caller starts nothing else while there are, because a hook may yet stop the run.
    """
    waiting = [job for job in jobs if job.awaits_hooks]
    if veto := next((job.veto for job in waiting if job.veto), None):
        in_flight = any(job.intent and not job.waiting for job in jobs)
        if endings.wind_down(draft, node) and not in_flight:
            endings.fail_for_computation(draft, node, veto, "hook_error")
    elif waiting:
        subjects = tuple((job.id, _subject(job)) for job in waiting)
        compute(draft, Inspect(definition=node.definition, node=node.id, jobs=subjects))
    return bool(waiting)


def record_inspection(draft: Draft, inspected: Inspected) -> None:
    state = draft.state
    for id, finding in inspected.findings:
        job, node = state.jobs.get(id), state.agent(inspected.node)
        if job is None or not job.awaits_hooks or job.veto or state.halt:
            continue
        match finding and within_room(state, finding, has_slot=False):
            case Refused(why="retry", error=why):
                _send_back(draft, node, job, why)
            case Refused(why="unsafe") as refusal:
                halt_if_unsafe(draft, refusal)
            case Omitted(marker):
                emit_if_fits(draft, Reviewed(id, Returned(marker)))
            case Returned() | Responded() | Refused() | None as instead:
                emit_if_fits(draft, Reviewed(id, instead))
            case other:
                raise InvalidInput(f"A hook cannot come to {other}.")


def _subject(job: Job) -> ModelResponse | tuple[ToolCall, ToolResult]:
    if isinstance(job, ToolJob) and job.result:
        return evolve(job.call, args=job.args), job.result
    return job.last.response if isinstance(job.last, Responded) else ModelResponse()


def _send_back(draft: Draft, node: AgentNode, job: Job, why: str) -> None:
    """A hook has raised `ModelRetry`, so the model hears why in place of the outcome."""
    if isinstance(job, ToolJob):
        if job.result and job.wrote:
            why = with_other_content(job.result, why).content
        emit_if_fits(
            draft,
            Reviewed(
                job.id, Returned(why), rejected=bool(job.checked and job.checked.handling) or None
            ),
        )
    elif node.objections >= draft.policy[node.definition].output_retries:
        endings.fail(draft, node, "invalid_output", why)
    else:
        withdrawn = Responded(ModelResponse("(This reply was withdrawn.)"))
        emit_if_fits(draft, Reviewed(job.id, withdrawn), Objected(node.id, why))
