"""`ctx.run`: a tool in flight starts a child, and stops counting as in flight while it waits.

If the run must stop meanwhile, the attempt ends as `Suspended`. The tool is entered again later,
asks for the same key, and finds its child where it was.
"""

from exagent._native import canonical, measure
from exagent.core.decide.admission import admit, emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import suspend
from exagent.core.decide.tree.open_node import opening
from exagent.core.rules import byte_budget
from exagent.core.rules.blocked import blocked_by
from exagent.core.rules.compatibility import check_output, check_prices, check_shapes
from exagent.core.rules.limits import has_cost_limit, why_no_child
from exagent.core.types.events import Event, Resumed, Waited
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.observations import Child, Spawn
from exagent.core.types.waits import most_urgent
from exagent.core.types.work import Continue, RejectChild
from exagent.values.errors import ExAgentError, InvalidInput, RunConflict


def record_spawn(draft: Draft, spawn: Spawn) -> None:
    state = draft.state
    for child in spawn.children:
        job = state.jobs.get(spawn.job)
        if not (isinstance(job, ToolJob) and job.intent and job.intent.attempt == spawn.attempt):
            return
        _attach(draft, state.nodes[job.node], job, child)
    job = state.jobs.get(spawn.job)
    if job and job.intent and not job.waiting:  # The children have all ended already.
        draft.work.append(Continue(job=job.id, attempt=spawn.attempt, waited=False))


def resume_if_ready(draft: Draft, node: Node, job: ToolJob) -> None:
    """Let a waiting tool go on if every child that this attempt has asked for has ended."""
    if job.open_children and (job.attempts == 1 or _has_attached_child(draft, job)):
        return
    if admit(draft, node, resumed := Resumed(job.id)):
        draft.emit(resumed)
        draft.work.append(Continue(job=job.id, attempt=job.attempts, waited=True))


def stall_for_children(draft: Draft, job: ToolJob) -> bool:
    """Stall if all the tool's open children wait for people. Returns whether it did.

    Entering the tool again would then only suspend it again.
    """
    state = draft.state
    children = (state.nodes[id] for id in job.children.values())
    reasons = [blocked_by(state, child) for child in children if child.status == "open"]
    if why := all(reasons) and most_urgent(filter(None, reasons)):
        draft.stall(why, "A child of `ctx.run` waits for a person.")
    return bool(why)


def _attach(draft: Draft, node: Node, job: ToolJob, child: Child) -> None:
    """Open the child unless an earlier attempt has, and make the tool wait for it."""
    state = draft.state
    stored = state.nodes[job.children[child.key]] if child.key in job.children else None
    try:
        _check(draft, node, child, stored)
    except ExAgentError as error:
        draft.work.append(RejectChild(job=job.id, attempt=job.attempts, key=child.key, error=error))
        return
    if stored and stored.status != "open":
        return
    if state.halt or job.done or any(each.draining for each in state.lineage(node)):
        suspend(draft, job)
        return
    events: list[Event] = []
    if not stored:
        events += opening(
            draft,
            child.definition,
            parent=node,
            input=child.input,
            key=child.key,
            job=job.id,
            scope=child.scope,
        )
    if not job.waiting:
        events.append(Waited(job.id))
    if emit_if_fits(draft, *events):
        opened = state.nodes[state.tool_job(job.id).children[child.key]]
        draft.fresh += (each.id for each in state.open_subtree(opened))
    else:
        suspend(draft, job, wants_bytes=byte_budget.needed_for(state, *events))


def _has_attached_child(draft: Draft, job: ToolJob) -> bool:
    """A child's definition is in the policy only once the present attempt has asked for it."""
    children = (draft.state.nodes[id] for id in job.children.values())
    return any(child.status == "open" and child.definition in draft.policy for child in children)


def _check(draft: Draft, node: Node, child: Child, stored: Node | None) -> None:
    state = draft.state
    if stored and canonical([stored.kind, stored.name, stored.input]) != canonical(
        [*child.definition, child.input]
    ):
        raise RunConflict(f"The key {child.key!r} already names another child, or another input.")
    if not stored and (limit := why_no_child(state, node)):
        raise InvalidInput(limit)
    if (size := measure(child.input)) > state.slot:
        raise InvalidInput(f"The child's input takes {size} bytes, and the slot is {state.slot}.")
    capped = has_cost_limit(state, node)
    check_prices(state, draft.policy, child.definition, child.scope, capped=capped)
    if stored:
        check_output(state, stored, draft.policy[stored.definition])
    if stored and state.shapes:
        check_shapes(state, draft.policy, child.scope)
