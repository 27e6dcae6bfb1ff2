"""`reduce`: the state after one event. It needs no policy, so a journal folds without user code.

Events about one job are folded in `reduce_job`, and the batches of a node in `turns`.
"""

from collections.abc import Iterable

from exagent._native import measure
from exagent.core import room, turns
from exagent.core.edit import Edit
from exagent.core.editable import thawed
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
from exagent.values.runs import FINAL

_JOB_EVENTS = (Outcome, Intent, Checked, Late, Closed, Raised, Decided)


def reduce(state: State, event: Event) -> State:
    """Raises `IllegalEvent` if this state cannot accept the event."""
    return fold(state, [event])


def fold(state: State, events: Iterable[Event]) -> State:
    """The same as reducing one event after another, and faster."""
    edit = Edit(state)
    for event in events:
        apply(edit, event)
    return edit.finish()


def apply(edit: Edit, event: Event) -> None:
    state = edit.state
    if isinstance(event, Tick):
        _tick(state, event)
        return
    if state.status in FINAL and not isinstance(event, Late | Raised | Decided):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    size = measure(event)
    state.bytes += size
    if isinstance(event, _JOB_EVENTS):
        reduce_job(edit, event, size)
        return
    if isinstance(event, Created) == bool(state.lifetime):
        raise IllegalEvent(f"a run is created first and only once, so it cannot accept {event}")
    match event:
        case Opened() | Briefed() | Objected() | Succeeded() | Failed():
            _node(edit, event)
        case Created():
            state.id, state.lifetime, state.context = event.id, event.lifetime, event.context
            state.deadline, state.byte_limit = event.deadline, event.byte_limit
            state.slot = event.slot
        case Claimed() | Recovered():
            _claim(edit, event)
        case Halted():
            if state.halt and (state.halt.status, event.status) != ("failed", "cancelled"):
                raise IllegalEvent(f"run {state.id!r} is already halted")
            state.halt = event
        case Extended():
            limits, root = dict(event.limits), edit.node(ROOT)
            state.byte_limit = limits.pop("bytes", state.byte_limit)
            state.step_floor = limits.get("steps", state.step_floor)
            root.limits = root.limits | limits
        case Stopped():
            _stop(state, event)


def _tick(state: State, tick: Tick) -> None:
    state.bytes += room.DECISION
    state.now = tick.wall
    if tick.steady is None:
        return
    if state.status != "running":
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it has no owner")
    state.seen = tick.wall
    if tick.steady > state.steady:
        state.active += tick.steady - state.steady
        state.steady = tick.steady


def _claim(edit: Edit, event: Claimed | Recovered) -> None:
    state = edit.state
    if isinstance(event, Recovered) != (state.status == "running"):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    if isinstance(event, Recovered):
        state.crashes += 1
        state.active += event.lost_ms
    elif event.retry:
        _give_another_chance(edit)
    state.status, state.reason, state.detail, state.alarm = "running", None, "", None
    state.owner, state.steady, state.seen = event.owner, event.steady, state.now
    state.fence += 1


def _give_another_chance(edit: Edit) -> None:
    """Forget a crash loop, a provider's outage and a lack of progress."""
    edit.state.crashes = 0
    for job in edit.state.all_jobs():
        if isinstance(job.last, Unavailable):
            job = edit.job(job.id)
            job.last, job.failures = None, 0
        if job.kind == "model" and edit.state.status == "needs_human":
            edit.node(job.node).repeats = 0


def _stop(state: State, event: Stopped) -> None:
    if event.status == "running" or state.root.held.slots:
        raise IllegalEvent(f"run {state.id!r} cannot stop as {event.status} now")
    if event.status == "succeeded" and (state.halt or state.root.status != "succeeded"):
        raise IllegalEvent(f"run {state.id!r} has not succeeded")
    state.status, state.reason = event.status, event.reason
    state.detail, state.alarm = event.detail, event.alarm


def _node(edit: Edit, event: NodeEvent) -> None:
    state = edit.state
    if isinstance(event, Opened):
        _open(edit, event)
        return
    if event.node not in state.nodes or state.nodes[event.node].status != "open":
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is not open")
    node = edit.node(event.node)
    match event:
        case Briefed(instructions=text):
            node.instructions, node.briefed = node.instructions if text is None else text, True
        case Objected():
            node.objections += 1
            turns.tell(edit, node, event.objection)
        case Succeeded():
            turns.succeed(edit, node)
        case Failed():
            node.status, node.reason, node.detail = "failed", event.reason, event.detail
            turns.close(edit, node)


def _open(edit: Edit, event: Opened) -> None:
    state = edit.state
    is_root = event.node == ROOT and event.parent is None
    if event.node != len(state.nodes) or not (is_root or event.parent in state.nodes):
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is out of place")
    node = thawed(Node)(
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
    turns.begin(edit, edit.add_node(node))
