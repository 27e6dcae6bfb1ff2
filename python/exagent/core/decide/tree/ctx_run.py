"""`ctx.run`: a tool in flight starts a child, and stops counting as in flight while it waits.

If the run must stop meanwhile, the attempt ends as `Suspended`. The tool is entered again later,
asks for the same key, and finds its child where it was. New children are held until it has asked
again for the old ones that may have written: see `rules/reentry.py`.
"""

from exagent._native import digest, measure
from exagent.core.decide.admission import admit, emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.decide.limits import lowered_by_deploy
from exagent.core.decide.outcomes import suspend
from exagent.core.decide.tree.open_node import opening
from exagent.core.rules import byte_budget
from exagent.core.rules.blocked import blocked_by
from exagent.core.rules.compatibility import check_output, check_prices, check_shapes
from exagent.core.rules.limits import has_cost_limit, why_no_child
from exagent.core.rules.reentry import (
    divergence,
    is_released,
    is_ruled_same,
    is_same_child,
    owed,
)
from exagent.core.types.events import Event, Resumed, Waited
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.observations import Child, Spawn
from exagent.core.types.results import Suspended
from exagent.core.types.waits import most_urgent
from exagent.core.types.work import Continue, Hold, Redirect, RejectChild
from exagent.values.errors import ExAgentError, InvalidInput, RunConflict


def record_spawn(draft: Draft, spawn: Spawn) -> None:
    state = draft.state
    job = state.jobs.get(spawn.job)
    if not (isinstance(job, ToolJob) and job.intent and job.intent.attempt == spawn.attempt):
        return
    unasked, held = owed(state, job, spawn.asked, draft.policy), []
    for child in spawn.children:
        if not (job := state.tool_job(spawn.job)).intent:
            return
        stored = state.nodes[job.children[child.key]] if child.key in job.children else None
        is_known = stored is not None and is_same_child(job, stored, child)
        if not is_known and (to := _ruled_key(job, child, unasked)):
            draft.work.append(Redirect(job.id, spawn.attempt, key=child.key, to=to))
        elif not is_known and unasked and (stored is None or stored.id in (n.id for n in unasked)):
            held.append(child)
            draft.work.append(Hold(job.id, spawn.attempt, key=child.key))
        else:
            _attach(draft, state.nodes[job.node], job, child, stored)
        if spawn.job not in state.jobs:
            return
    job = state.tool_job(spawn.job)
    if job.intent and not job.waiting:  # Any children that it may have have ended already.
        if spawn.is_idle and len(held) == len(spawn.children) > 0:
            suspend(draft, job, divergence(state, unasked, instead=held[0]))
        else:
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

    Entering the tool again would then only suspend it again, unless a reconciler can be asked.
    """
    state = draft.state
    children = [state.nodes[id] for id in job.children.values() if state.nodes[id].status == "open"]
    below = (node for child in children for node in state.open_subtree(child))
    if state.doubted and any(c.unknown and c.consulted for n in below for c in state.calls(n)):
        return False
    reasons = [blocked_by(state, child) for child in children]
    if why := all(reasons) and most_urgent(filter(None, reasons)):
        draft.stall(why, "A child of `ctx.run` waits for a person.")
    return bool(why)


def _ruled_key(job: ToolJob, child: Child, unasked: list[Node]) -> str | None:
    """The key that a child which is not known is to have, if a person has said what it is."""
    if is_released(job, child.key):
        return f"{child.key[:200]}+{digest(child.key)[:4]}"
    return next((node.key for node in unasked if is_ruled_same(job, node, child)), None)


def _attach(draft: Draft, node: Node, job: ToolJob, child: Child, stored: Node | None) -> None:
    """Open the child unless an earlier attempt has, and make the tool wait for it."""
    state = draft.state
    try:
        _check(draft, node, job, child, stored)
    except ExAgentError as error:
        draft.work.append(RejectChild(job=job.id, attempt=job.attempts, key=child.key, error=error))
        return
    if stored and stored.status != "open":
        return
    if state.halt or job.done or any(each.draining for each in state.lineage(node)):
        suspend(draft, job)
        return
    events: list[Event] = []
    if stored:
        events += lowered_by_deploy(state, state.open_subtree(stored), draft.policy)
    else:
        events += opening(
            draft,
            child.definition,
            parent=node,
            input=child.input,
            types=child.types,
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
        suspend(draft, job, Suspended(wants_bytes=byte_budget.needed_for(state, *events)))


def _has_attached_child(draft: Draft, job: ToolJob) -> bool:
    """A child's definition is in the policy only once the present attempt has asked for it."""
    children = (draft.state.nodes[id] for id in job.children.values())
    return any(child.status == "open" and child.definition in draft.policy for child in children)


def _check(draft: Draft, node: Node, job: ToolJob, child: Child, stored: Node | None) -> None:
    state = draft.state
    if stored and not is_same_child(job, stored, child):
        raise RunConflict(f"The key {child.key!r} already names another child, or another input.")
    if not stored and (limit := why_no_child(state, node)):
        raise InvalidInput(limit)
    if not stored and (size := measure(child.input)) > (room := byte_budget.largest_value(state)):
        raise InvalidInput(
            f"The child's input takes {size} bytes, and the run has room for {room}."
        )
    capped = has_cost_limit(state, node)
    check_prices(state, draft.policy, child.definition, child.scope, capped=capped)
    if stored:
        check_output(state, stored, draft.policy[stored.definition])
    if stored and state.shapes:
        check_shapes(state, draft.policy, child.scope)
