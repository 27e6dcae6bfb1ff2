"""`ctx.run`: a tool in flight starts a child, and waits for it without its slot.

If the run must stop meanwhile, the attempt ends as `Suspended`. The tool is entered again later,
asks for the same key, and finds its child where it was.
"""

from exagent._native import canonical, measure
from exagent.core.decide.admission import admit
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import suspend
from exagent.core.decide.tree.open_node import limit_reached, new_shapes, parameter_for
from exagent.core.rules import byte_budget
from exagent.core.rules.compatibility import check_output, check_prices, check_shapes
from exagent.core.types.events import Opened, Resumed, Shaped, Waited
from exagent.core.types.ledger import ONE_SLOT
from exagent.core.types.observations import Child, Spawn
from exagent.core.types.state import Job, Node
from exagent.core.types.work import Continue, RejectChild
from exagent.values.errors import ExAgentError, InvalidInput, RunConflict


def record_spawn(draft: Draft, spawn: Spawn) -> None:
    state = draft.state
    for child in spawn.children:
        job = state.jobs.get(spawn.job)
        if job is None or job.intent is None or job.intent.attempt != spawn.attempt:
            return
        _attach(draft, state.nodes[job.node], job, child)
    job = state.jobs.get(spawn.job)
    if job and job.intent and not job.waiting:  # They have all ended already.
        draft.work.append(Continue(job.id, spawn.attempt, waited=False))


def _attach(draft: Draft, node: Node, job: Job, child: Child) -> None:
    state = draft.state
    known = state.nodes[job.children[child.key]] if child.key in job.children else None
    try:
        _check(draft, node, child, known)
    except ExAgentError as error:
        draft.work.append(RejectChild(job.id, job.attempts, child.key, error))
        return
    if known and known.status != "open":
        return
    events = [] if known else _opening(draft, node, job, child)
    wanted = measure(events) + byte_budget.NODE + 4 * byte_budget.CLOSE
    if state.halt or job.done or any(each.draining for each in state.lineage(node)):
        suspend(draft, job)
    elif not byte_budget.has(state, wanted):
        suspend(draft, job, wanted)
    else:
        for event in events:
            draft.emit(event)
        if not job.waiting:
            draft.emit(Waited(job.id))
        opened = state.nodes[state.jobs[job.id].children[child.key]]
        draft.fresh += (each.id for each in state.open_subtree(opened))


def resume_if_ready(draft: Draft, node: Node, job: Job) -> None:
    """A waiting tool goes on when every child that it has asked for has ended."""
    if job.open_children and (job.attempts == 1 or has_attached_child(draft, job)):
        return
    if admit(draft, node, ONE_SLOT, None):
        draft.emit(Resumed(job.id))
        draft.work.append(Continue(job.id, job.attempts, waited=True))


def has_attached_child(draft: Draft, job: Job) -> bool:
    children = (draft.state.nodes[id] for id in job.children.values())
    return any(child.status == "open" and child.definition in draft.policy for child in children)


def _check(draft: Draft, node: Node, child: Child, known: Node | None) -> None:
    state = draft.state
    if known and canonical([known.kind, known.name, known.input]) != canonical(
        [*child.definition, child.input]
    ):
        raise RunConflict(f"The key {child.key!r} already names another child, or another input.")
    if not known and (limit := limit_reached(state, node)):
        raise InvalidInput(limit)
    if (size := measure(child.input)) > state.slot:
        raise InvalidInput(f"The child's input takes {size} bytes, and the slot is {state.slot}.")
    capped = any("usd" in each.limits for each in state.lineage(node))
    check_prices(state, draft.policy, child.definition, child.scope, capped=capped)
    if known:
        check_output(state, known, draft.policy[known.definition])
    if known and state.shapes:
        check_shapes(state, draft.policy, child.scope)


def _opening(draft: Draft, node: Node, job: Job, child: Child) -> list[Opened | Shaped]:
    kind, name = child.definition
    policy = draft.policy[kind, child.scope + name]
    opened = Opened(
        node=len(draft.state.nodes),
        parent=node.id,
        kind=kind,
        name=name,
        input=child.input,
        limits=policy.limits,
        max_steps=policy.max_steps,
        rules=policy.rules,
        width=policy.flow.width if policy.flow else 0,
        key=child.key,
        job=job.id,
        parameter=parameter_for(policy, child.input) if kind == "tool" else None,
        scope=child.scope,
        output=policy.output,
    )
    return [*new_shapes(draft.state, draft.policy, child.definition, child.scope), opened]
