"""`reduce`: the state after one event. It needs no policy, so a journal folds without user code.

Events about one job are folded in `reduce_job`, and the batches of a node in `turns`.
"""

from exagent._native import measure
from exagent.core import room, turns
from exagent.core.events import (
    Briefed,
    Checked,
    Claimed,
    Closed,
    Created,
    Decided,
    Event,
    Extended,
    Failed,
    Halted,
    Intent,
    Late,
    NodeEvent,
    Objected,
    Opened,
    Outcome,
    Raised,
    Recovered,
    Stopped,
    Succeeded,
    Tick,
)
from exagent.core.reduce_job import reduce_job
from exagent.core.results import Unavailable
from exagent.core.state import ROOT, Node, State
from exagent.values.errors import IllegalEvent
from exagent.values.frozen import evolve
from exagent.values.runs import FINAL


def reduce(state: State, event: Event) -> State:
    """Raises `IllegalEvent` if this state cannot accept the event."""
    if isinstance(event, Tick):
        return _tick(state, event)
    if state.status in FINAL and not isinstance(event, Late | Raised | Decided):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    if isinstance(event, Created) == bool(state.lifetime):
        raise IllegalEvent(f"a run is created first and only once, so it cannot accept {event}")
    size = measure(event)
    match event:
        case Outcome() | Intent() | Checked() | Late() | Closed() | Raised() | Decided():
            return reduce_job(state, event, size)
        case Opened() | Briefed() | Objected() | Succeeded() | Failed():
            state = _node(state, event)
        case Created(id, lifetime, context, deadline, byte_limit, slot):
            state = evolve(state, id=id, lifetime=lifetime, context=context, deadline=deadline)
            state = evolve(state, byte_limit=byte_limit, slot=slot)
        case Claimed() | Recovered():
            state = _claim(state, event)
        case Halted():
            if state.halt and (state.halt.status, event.status) != ("failed", "cancelled"):
                raise IllegalEvent(f"run {state.id!r} is already halted")
            state = evolve(state, halt=event)
        case Extended():
            state = _extend(state, event)
        case Stopped():
            state = _stop(state, event)
    return evolve(state, bytes=state.bytes + size)


def _tick(state: State, tick: Tick) -> State:
    size = state.bytes + room.DECISION
    if tick.steady is None:
        return evolve(state, bytes=size, now=tick.wall)
    if state.status != "running":
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it has no owner")
    steady = max(tick.steady, state.steady)
    active = state.active + steady - state.steady
    return evolve(state, bytes=size, now=tick.wall, seen=tick.wall, steady=steady, active=active)


def _claim(state: State, event: Claimed | Recovered) -> State:
    if isinstance(event, Recovered) != (state.status == "running"):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    if isinstance(event, Recovered):
        state = evolve(state, crashes=state.crashes + 1, active=state.active + event.lost_ms)
    elif event.retry:
        state = _give_another_chance(state)
    state = evolve(state, status="running", reason=None, detail="", alarm=None, seen=state.now)
    return evolve(state, owner=event.owner, fence=state.fence + 1, steady=event.steady)


def _give_another_chance(state: State) -> State:
    """Forget a crash loop, a provider's outage and a lack of progress."""
    jobs, nodes = state.jobs, state.nodes
    for job in state.all_jobs():
        if isinstance(job.last, Unavailable):
            jobs = jobs.insert(job.id, evolve(job, last=None, failures=0))
        if job.kind == "model" and state.status == "needs_human":
            nodes = nodes.insert(job.node, evolve(nodes[job.node], repeats=0))
    return evolve(state, jobs=jobs, nodes=nodes, crashes=0)


def _extend(state: State, event: Extended) -> State:
    limits = dict(event.limits)
    byte_limit = limits.pop("bytes", state.byte_limit)
    root = evolve(state.root, limits=state.root.limits | limits)
    return evolve(
        state,
        nodes=state.nodes.insert(ROOT, root),
        byte_limit=byte_limit,
        step_floor=limits.get("steps", state.step_floor),
    )


def _stop(state: State, event: Stopped) -> State:
    if event.status == "running" or state.root.held.slots:
        raise IllegalEvent(f"run {state.id!r} cannot stop as {event.status} now")
    if event.status == "succeeded" and (state.halt or state.root.status != "succeeded"):
        raise IllegalEvent(f"run {state.id!r} has not succeeded")
    return evolve(
        state, status=event.status, reason=event.reason, detail=event.detail, alarm=event.alarm
    )


def _node(state: State, event: NodeEvent) -> State:
    if isinstance(event, Opened):
        return _open(state, event)
    node = state.nodes.get(event.node)
    if node is None or node.status != "open":
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is not open")
    match event:
        case Briefed(instructions=text):
            text = node.instructions if text is None else text
            node = evolve(node, instructions=text, briefed=True)
            return evolve(state, nodes=state.nodes.insert(node.id, node))
        case Objected():
            return turns.object_to_answer(state, node, event.objection)
        case Succeeded():
            return turns.succeed(state, node)
        case Failed():
            return turns.fail(state, node, event.reason, event.detail)


def _open(state: State, event: Opened) -> State:
    is_root = event.node == ROOT and event.parent is None
    if event.node != len(state.nodes) or not (is_root or event.parent in state.nodes):
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is out of place")
    node = Node(
        id=event.node,
        parent=event.parent,
        kind=event.kind,
        name=event.name,
        input=event.input,
        limits=event.limits,
        max_steps=event.max_steps,
        rules=event.rules,
        opened_at=state.active,
    )
    return turns.begin(evolve(state, room=state.room + room.NODE), node)
