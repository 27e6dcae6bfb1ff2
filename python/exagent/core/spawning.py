"""`ctx.run`: a tool in flight starts a child, and waits for it without its slot.

If the run must stop meanwhile, the attempt ends as `Suspended`. The tool is entered again later,
asks for the same key, and finds its child where it was.
"""

from exagent._native import canonical, measure
from exagent.core import room
from exagent.core.admission import admit
from exagent.core.children import limit_reached, new_shapes, parameter_for
from exagent.core.compatibility import check_prices, check_shapes
from exagent.core.draft import Draft
from exagent.core.events import Opened, Resumed, Shaped, Waited
from exagent.core.ledger import ONE_SLOT
from exagent.core.observations import Spawn
from exagent.core.outcomes import suspend
from exagent.core.state import Job, Node
from exagent.core.work import Continue, Refuse
from exagent.values.errors import ExAgentError, InvalidInput, RunConflict

STEP_BYTES = 2 * room.CLOSE
"""Waiting and resuming."""


def record_spawn(draft: Draft, spawn: Spawn) -> None:
    state = draft.state
    job = state.jobs.get(spawn.job)
    if job is None or job.intent is None or job.intent.attempt != spawn.attempt:
        return
    node, known = state.nodes[job.node], job.children.get(spawn.key)
    try:
        _check(draft, node, spawn, None if known is None else state.nodes[known])
    except ExAgentError as error:
        draft.work.append(Refuse(job.id, spawn.attempt, spawn.key, error))
        return
    if known is not None and state.nodes[known].status != "open":
        if not job.waiting:
            draft.work.append(Continue(job.id, spawn.attempt))
        return
    events = [] if known is not None else _opening(draft, node, spawn)
    wanted = measure(events) + room.NODE + STEP_BYTES + 2 * room.CLOSE
    if state.halt or job.done or any(each.draining for each in state.lineage(node)):
        suspend(draft, job)
    elif not room.has(state, wanted):
        suspend(draft, job, wanted)
    else:
        for event in events:
            draft.emit(event)
        if not job.waiting:
            draft.emit(Waited(job.id))
        child = state.nodes[state.jobs[job.id].children[spawn.key]]
        draft.fresh += (each.id for each in state.open_subtree(child))


def resume_if_ready(draft: Draft, node: Node, job: Job) -> None:
    """A waiting tool goes on when every child that it has asked for has ended."""
    if job.open_children and (job.attempts == 1 or has_attached_child(draft, job)):
        return
    if admit(draft, node, ONE_SLOT, None):
        draft.emit(Resumed(job.id))
        draft.work.append(Continue(job.id, job.attempts))


def has_attached_child(draft: Draft, job: Job) -> bool:
    children = (draft.state.nodes[id] for id in job.children.values())
    return any(child.status == "open" and child.definition in draft.policy for child in children)


def _check(draft: Draft, node: Node, spawn: Spawn, known: Node | None) -> None:
    state = draft.state
    if known and canonical([known.kind, known.name, known.input]) != canonical(
        [*spawn.child, spawn.input]
    ):
        raise RunConflict(f"The key {spawn.key!r} already names another child, or another input.")
    if not known and (limit := limit_reached(state, node)):
        raise InvalidInput(limit)
    if (size := measure(spawn.input)) > state.slot:
        raise InvalidInput(f"The child's input takes {size} bytes, and the slot is {state.slot}.")
    capped = any("usd" in each.limits for each in state.lineage(node))
    check_prices(state, draft.policy, spawn.child, spawn.scope, capped=capped)
    if known:
        check_shapes(state, draft.policy, spawn.scope)


def _opening(draft: Draft, node: Node, spawn: Spawn) -> list[Opened | Shaped]:
    kind, name = spawn.child
    policy = draft.policy[kind, spawn.scope + name]
    opened = Opened(
        node=len(draft.state.nodes),
        parent=node.id,
        kind=kind,
        name=name,
        input=spawn.input,
        limits=policy.limits,
        max_steps=policy.max_steps,
        rules=policy.rules,
        width=policy.flow.width if policy.flow else 0,
        key=spawn.key,
        job=spawn.job,
        parameter=parameter_for(policy, spawn.input) if kind == "tool" else None,
        scope=spawn.scope,
    )
    return [*new_shapes(draft.state, draft.policy, spawn.child, spawn.scope), opened]
