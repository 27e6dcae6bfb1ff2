"""`ctx.run`: a tool in flight starts children, and stops counting as in flight while it waits.

It is told of each child as that ends. Before the run stops, the tool must say that it has nothing
left to do. Its attempt then ends as `Suspended`. It is entered again later, asks for the same keys,
and finds its children where they were. New children are held until it has asked again for the old
ones that may have written: see `rules/reentry.py`.
"""

from rpds import HashTrieSet

from exagent._native import digest, measure
from exagent.core.decide.admission import admit, emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.decide.limits import lowered_by_deploy
from exagent.core.decide.outcomes import suspend
from exagent.core.decide.tree import waits
from exagent.core.decide.tree.open_node import opening, opening_wait
from exagent.core.rules import byte_budget
from exagent.core.rules.blocked import blocking_all
from exagent.core.rules.compatibility import check_output, check_prices, check_shapes
from exagent.core.rules.limits import has_cost_limit, why_no_child
from exagent.core.rules.reentry import (
    displaced,
    divergence,
    is_ruled_same,
    is_same_child,
    owed,
)
from exagent.core.rules.waits import those_over
from exagent.core.types.events import Event, Resumed, Waited
from exagent.core.types.job import ParentJob
from exagent.core.types.node import Node, WaitNode
from exagent.core.types.observations import Child, Spawn
from exagent.core.types.results import Suspended
from exagent.core.types.waits import most_urgent
from exagent.core.types.work import Continue, Hold, Redirect, RejectChild
from exagent.values.errors import ExAgentError, InvalidInput, RunConflict


def record_spawn(draft: Draft, spawn: Spawn) -> None:
    state = draft.state
    job = state.jobs.get(spawn.job)
    if not (isinstance(job, ParentJob) and job.intent and job.intent.attempt == spawn.attempt):
        return
    draft.agenda = draft.agenda.after_hearing(job.id, spawn.seen)
    for key in spawn.given_up:
        if key in job.children and isinstance(wait := state.nodes[job.children[key]], WaitNode):
            waits.give_up(draft, wait)
    held = _take_children(draft, job, spawn)
    if state.signals and len(draft.fresh) > 1:
        draft.fresh[:0] = (
            n.id for n in those_over(state, map(state.nodes.__getitem__, draft.fresh))
        )
    job = state.jobs.get(spawn.job)
    if not (isinstance(job, ParentJob) and job.intent):
        return
    if spawn.is_idle and len(held) == len(spawn.children) > 0:
        moved = (each for each in held if each.definition[0] == "wait" and each.key in job.children)
        suspend(draft, job, divergence(state, _owed(draft, job, spawn), next(moved, held[0])))
    else:
        draft.work.append(Continue(job.id, spawn.attempt, is_reply=True))


def attend(draft: Draft, node: Node, job: ParentJob) -> None:
    """Tell a waiting tool of children that have ended. After its last, it is in flight again."""
    if _has_attached_child(draft, job):
        before = draft.before.jobs.get(job.id)
        if isinstance(before, ParentJob) and len(before.ended) < len(job.ended):
            draft.work.append(Continue(job.id, job.attempts))
    elif admit(draft, node, resumed := Resumed(job.id)):
        draft.emit(resumed)
        draft.work.append(Continue(job.id, job.attempts))


def must_hear_tools(draft: Draft) -> bool:
    """Whether some waiting tool may have more to do. Each is asked once whether it has."""
    state, agenda = draft.state, draft.agenda
    if any(id in state.jobs and state.jobs[id].waiting for id in agenda.unheard):
        return True
    waiting = (job for job in state.all_jobs() if job.waiting and isinstance(job, ParentJob))
    unheard = [
        job
        for job in waiting
        if not (job.done or _is_idle(draft, job)) and _has_attached_child(draft, job)
    ]
    draft.work += (Continue(job.id, job.attempts, must_answer=True) for job in unheard)
    if unheard:
        draft.agenda = agenda._replace(unheard=HashTrieSet(job.id for job in unheard))
    return bool(unheard)


def suspend_all(draft: Draft) -> None:
    """The run stops, so the attempts of the tools that wait are over."""
    for job in draft.state.all_jobs():
        if job.waiting and isinstance(job, ParentJob):
            suspend(draft, job, Suspended(seen=len(job.ended) if _is_idle(draft, job) else None))


def stall_for_children(draft: Draft, job: ParentJob) -> bool:
    """Stall if a parked tool's children all wait for people or signals. Returns whether it did.

    Entering the tool again would then only suspend it again, unless a reconciler can be asked.
    """
    state = draft.state
    if not job.is_parked:
        return False
    children = [state.nodes[id] for id in sorted(job.open_children)]
    below = (node for child in children for node in state.open_subtree(child))
    if state.doubted and any(c.unknown and c.consulted for n in below for c in state.calls(n)):
        return False
    why = most_urgent(blocking_all(state, children) or ())
    if why and why.request:  # A wait says for itself what it waits for.
        draft.stall(why, "A child of `ctx.run` waits for a person.")
    return bool(why)


def _take_children(draft: Draft, job: ParentJob, spawn: Spawn) -> list[Child]:
    """Open, attach or redirect each child. Returns those that are held instead."""
    state, held, unasked = draft.state, [], None
    for child in spawn.children:
        if spawn.job not in state.jobs or not (job := state.parent_job(spawn.job)).intent:
            break
        stored = state.nodes[job.children[child.key]] if child.key in job.children else None
        is_known = stored is not None and is_same_child(job, stored, child)
        if unasked is None and (child.by_model or not is_known):
            unasked = _owed(draft, job, spawn)
        if not is_known and (to := _ruled_key(job, child, unasked or [])):
            draft.work.append(Redirect(job.id, spawn.attempt, key=child.key, to=to))
        elif unasked and _must_be_held(stored, unasked, is_known=is_known):
            held.append(child)
            draft.work.append(Hold(job.id, spawn.attempt, key=child.key))
        else:
            _attach(draft, state.nodes[job.node], job, child, stored)
    return held


def _owed(draft: Draft, job: ParentJob, spawn: Spawn) -> list[Node]:
    children = owed(draft.state, job, spawn.asked, draft.policy)
    return children + displaced(draft.state, job, spawn.children)


def _must_be_held(stored: Node | None, unasked: list[Node], *, is_known: bool) -> bool:
    if stored is None:
        return True
    if not is_known:
        return any(each.id == stored.id for each in unasked)
    # A model's call takes its turn after the earlier ones, which cannot move until they are asked.
    earlier = (each for each in unasked if each.id < stored.id and each.status == "open")
    return stored.response is not None and stored.status == "open" and any(earlier)


def _ruled_key(job: ParentJob, child: Child, unasked: list[Node]) -> str | None:
    """The key that a child which is not known is to have, if a person has said what it is."""
    if job.is_released(child.key):
        return f"{child.key[:200]}+{digest(child.key)[:4]}"
    return next((node.key for node in unasked if is_ruled_same(job, node, child)), None)


def _attach(draft: Draft, node: Node, job: ParentJob, child: Child, stored: Node | None) -> None:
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
    elif child.definition[0] == "wait":
        events.append(opening_wait(state, node, job.id, child))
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
            by_model=child.by_model,
        )
    if not job.waiting:
        events.append(Waited(job.id))
    if emit_if_fits(draft, *events):
        opened = state.nodes[state.parent_job(job.id).children[child.key]]
        draft.fresh += (each.id for each in state.open_subtree(opened))
    else:
        suspend(draft, job, Suspended(wants_bytes=byte_budget.needed_for(state, *events)))


def _is_idle(draft: Draft, job: ParentJob) -> bool:
    return draft.agenda.idle.get(job.id) == len(job.ended)


def _has_attached_child(draft: Draft, job: ParentJob) -> bool:
    """A child's definition is in the policy only once the present attempt has asked for it."""
    children = (draft.state.nodes[id] for id in job.open_children)
    return any(child.kind == "wait" or child.definition in draft.policy for child in children)


def _check(draft: Draft, node: Node, job: ParentJob, child: Child, stored: Node | None) -> None:
    state = draft.state
    if stored and not is_same_child(job, stored, child):
        raise RunConflict(f"The key {child.key!r} already names another child, or another input.")
    if not stored and (limit := why_no_child(state, node)):
        raise InvalidInput(limit)
    if not stored and (size := measure(child.input)) > (room := byte_budget.largest_value(state)):
        raise InvalidInput(
            f"The child's input takes {size} bytes, and the run has room for {room}."
        )
    if child.definition[0] == "wait":
        return
    capped = has_cost_limit(state, node)
    check_prices(state, draft.policy, child.definition, child.scope, capped=capped)
    if stored:
        check_output(state, stored, draft.policy[stored.definition])
    if stored and state.shapes:
        check_shapes(state, draft.policy, child.scope)
