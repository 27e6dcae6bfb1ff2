"""`reduce`: the state after one event. It needs no policy, so a journal folds without user code.

Events about one job are folded in `reduce_job`, the batches of a node in `turns`, and what
passes between a node and its parent in `family`.
"""

from collections.abc import Iterable

from attrs import evolve

from exagent._native import measure
from exagent.core.folding import agent as turns
from exagent.core.folding import tree as family
from exagent.core.folding.builder import StateBuilder
from exagent.core.folding.job_events import reduce_job
from exagent.core.rules import byte_budget
from exagent.core.rules.tokens import message_bound, token_bound
from exagent.core.types.events import (
    Checked,
    Claimed,
    Closed,
    Compacted,
    Computed,
    Created,
    Decided,
    Draining,
    Event,
    Extended,
    Failed,
    Halted,
    Heard,
    Hooked,
    Hooking,
    Intent,
    Late,
    NodeEvent,
    Objected,
    Opened,
    Outcome,
    Paused,
    Raised,
    Recalled,
    Recovered,
    RequestPrepared,
    Resumed,
    Reviewed,
    Shaped,
    Steered,
    Stopped,
    Succeeded,
    Tick,
    Waited,
)
from exagent.core.types.results import Refused, Unavailable
from exagent.core.types.state import ROOT, State
from exagent.values.errors import IllegalEvent
from exagent.values.runs import FINAL

_JOB_EVENTS = (Outcome, Intent, Checked, Late, Closed, Raised, Decided, Waited, Resumed, Reviewed)


def reduce(state: State, event: Event) -> State:
    """Raises `IllegalEvent` if this state cannot accept the event."""
    return fold(state, [event])


def fold(state: State, events: Iterable[Event]) -> State:
    """The same as reducing one event after another, and faster."""
    builder = StateBuilder(state)
    builder.state.agenda = None
    for event in events:
        apply(builder, event)
    return builder.finish()


def apply(builder: StateBuilder, event: Event) -> None:
    state = builder.state
    if isinstance(event, Tick):
        _tick(state, event)
        return
    if state.status in FINAL and not isinstance(event, Late | Raised | Decided):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    size = measure(event)
    state.bytes += size
    if isinstance(event, _JOB_EVENTS):
        reduce_job(builder, event, size)
        return
    if isinstance(event, Created) == bool(state.lifetime):
        raise IllegalEvent(f"a run is created first and only once, so it cannot accept {event}")
    match event:
        case Opened():
            family.open_node(builder, event)
        case Shaped(name, shape):
            state.shapes = state.shapes.insert(name, shape)
        case Created():
            state.id, state.lifetime, state.context = event.id, event.lifetime, event.context
            state.deadline, state.byte_limit = event.deadline, event.byte_limit
            state.slot, state.trace, state.parent = event.slot, event.trace, event.parent
        case Claimed() | Recovered():
            _claim(builder, event)
        case Halted():
            if state.halt and (state.halt.status, event.status) != ("failed", "cancelled"):
                raise IllegalEvent(f"run {state.id!r} is already halted")
            state.halt = event
        case Extended():
            limits, node = dict(event.limits), builder.node(event.node)
            state.byte_limit = limits.pop("bytes", state.byte_limit)
            if node.id == ROOT:
                state.step_floor = limits.get("steps", state.step_floor)
            node.limits = {name: limits.get(name, old) for name, old in node.limits.items()}
        case Stopped():
            _stop(state, event)
        case _:
            _node(builder, event)


def _tick(state: State, tick: Tick) -> None:
    state.bytes += byte_budget.DECISION
    state.now = tick.wall
    if tick.steady is None:
        return
    if state.status != "running":
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it has no owner")
    state.owner_wall_ms = tick.wall
    if tick.steady > state.owner_steady_ms:
        state.active_ms += tick.steady - state.owner_steady_ms
        state.owner_steady_ms = tick.steady


def _claim(builder: StateBuilder, event: Claimed | Recovered) -> None:
    state = builder.state
    if isinstance(event, Recovered) != (state.status == "running"):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    if isinstance(event, Recovered):
        state.crashes += 1
        state.active_ms += event.lost_ms
    elif event.retry:
        _give_another_chance(builder)
    state.status, state.reason, state.detail, state.alarm = "running", None, "", None
    state.owner, state.owner_steady_ms, state.owner_wall_ms = event.owner, event.steady, state.now
    state.fence += 1


def _give_another_chance(builder: StateBuilder) -> None:
    """Forget a crash loop, a provider's outage and a lack of progress."""
    builder.state.crashes = 0
    for job in builder.state.all_jobs():
        if isinstance(job.last, Unavailable):
            job = builder.job(job.id)
            job.last, job.failures, job.prompt, job.had_outage = None, 0, None, False
        if job.kind == "model" and builder.state.status == "needs_human":
            builder.node(job.node).repeats = 0


def _stop(state: State, event: Stopped) -> None:
    if event.status == "running" or any(state.root.reserved):
        raise IllegalEvent(f"run {state.id!r} cannot stop as {event.status} now")
    if event.status == "succeeded" and (state.halt or state.root.status != "succeeded"):
        raise IllegalEvent(f"run {state.id!r} has not succeeded")
    state.status, state.reason = event.status, event.reason
    state.detail, state.alarm, state.stopped_at = event.detail, event.alarm, event.node


def _node(builder: StateBuilder, event: NodeEvent) -> None:
    state = builder.state
    node = builder.node(event.node) if event.node in state.nodes else None
    if node is None or node.status != "open":
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is not open")
    match event:
        case Succeeded(source=source):
            node.output = (
                family.value_from(state, node, source) if source else turns.output(state, node)
            )
            node.status = "succeeded"
            family.close_node(builder, node)
        case Failed():
            node.status, node.reason, node.detail = "failed", event.reason, event.detail
            family.close_node(builder, node)
        case RequestPrepared(instructions=text):
            before = node.prepared.instructions if node.prepared else ""
            node.prepared = evolve(event, instructions=before) if text is None else event
            node.is_prepared = True
        case Hooked():
            node.hooked = Hooking(event.responses, event.results)
        case Compacted() if node.jobs and state.jobs[node.jobs[0]].kind == "model":
            job = builder.job(node.jobs[0])
            if type(job.last) is Refused:  # The request that was refused is another one now.
                node.overflows += job.last.why == "overflow"
                job.last, job.overflows = None, 0
            node.window, node.counted_tokens = event, 0
            node.history_tokens = event.tokens + token_bound(node.summary)
        case Recalled() if len(node.history) == 1 and not node.past:
            node.past, node.summary, node.summarised = event.past, event.summary, event.summarised
            node.history_tokens = event.tokens + message_bound(node.history[0])
            node.counted_tokens = event.counted_tokens
        case Steered() if node.kind == "agent":
            node.inbox += (event,)
        case Heard() if node.inbox:
            turns.hear(builder, node)
        case Objected():
            turns.reject(builder, node, event.objection)
        case Computed():
            node.computed = event
        case Paused() if not node.paused:
            builder.set_paused(node, True)
        case Draining() if node.open_children:
            node.draining = True
        case _:
            raise IllegalEvent(f"node {node.id} of run {state.id!r} cannot accept {event}")
