"""`reduce`: the state after one event. It needs no policy, so a journal folds without user code.

This file folds the events about the run as a whole. Those about a node, an agent or a job are
folded in `folding/`, and `types/phases.py` says which are legal for a job in each phase.
"""

from collections.abc import Iterable

from rpds import HashTrieMap

from exagent._native import measure
from exagent.core.folding import grants, waits
from exagent.core.folding.builder import StateBuilder
from exagent.core.folding.job_events import forget_divergence, reduce_job
from exagent.core.folding.retry import undo_failure
from exagent.core.folding.tree import lower_max_steps, open_node, reduce_node
from exagent.core.rules.byte_budget import DECISION_BYTES
from exagent.core.rules.limits import MAX_CRASHES, lowest
from exagent.core.types.events import (
    Claimed,
    Created,
    Decided,
    Delivered,
    Event,
    Extended,
    GrantEvent,
    Halted,
    JobEvent,
    Late,
    Limited,
    Opened,
    Raised,
    ReconcileIntent,
    Recovered,
    Retried,
    Sealed,
    Shaped,
    Signalled,
    Stopped,
    Tick,
)
from exagent.core.types.job import ModelJob
from exagent.core.types.node import ROOT
from exagent.core.types.results import Diverged, Unavailable
from exagent.core.types.state import State, Stop
from exagent.values.errors import IllegalEvent
from exagent.values.runs import FINAL


def reduce(state: State, event: Event) -> State:
    """Return the state after the event. Raises `IllegalEvent` if the state cannot accept it."""
    return fold(state, [event])


def fold(state: State, events: Iterable[Event]) -> State:
    """Return the state after all these events. This is faster than reducing them one by one."""
    builder = StateBuilder(state)
    builder.state.agenda = None
    for event in events:
        apply(builder, event)
    return builder.finish()


def apply(builder: StateBuilder, event: Event) -> None:
    """Fold one event into a state that is being built."""
    state = builder.state
    if isinstance(event, Tick):
        _tick(state, event)
        return
    if state.status in FINAL and not _may_follow_the_end(state, event):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    size = measure(event)
    state.bytes += size
    if isinstance(event, JobEvent):
        reduce_job(builder, event, size)
        return
    if isinstance(event, Created) == bool(state.lifetime):
        raise IllegalEvent(f"a run is created first and only once, so it cannot accept {event}")
    match event:
        case Opened():
            open_node(builder, event)
        case Shaped(name, shape):
            state.shapes = state.shapes.insert(name, shape)
        case Created():
            state.id, state.lifetime, state.context = event.id, event.lifetime, event.context
            state.deadline, state.byte_limit = event.deadline, event.byte_limit
            state.slot, state.trace, state.parent = event.slot, event.trace, event.parent
            state.context_types, state.max_steps = event.types, event.max_steps or {}
            state.starts_at, state.labels = event.starts_at, event.labels or {}
            state.accounts = tuple(event.accounts or ())
            state.user_state = state.first_user_state = event.state or {}
        case Signalled():
            waits.receive(state, event)
        case Claimed() | Recovered():
            _claim(builder, event)
        case Halted():
            if state.halt and (state.halt.status, event.status) != ("failed", "cancelled"):
                raise IllegalEvent(f"run {state.id!r} is already halted")
            state.halt = event
        case Extended():
            limits, node = dict(event.limits), builder.node(event.node)
            if state.last_stop and state.status == "exhausted":  # Stopping again will be news.
                state.last_stop = state.last_stop[0], state.last_stop[1]._replace(job_count=-1)
            state.byte_limit = limits.pop("bytes", state.byte_limit)
            if node.id == ROOT and "steps" in limits:
                state.step_floor, state.unlifted = limits["steps"], frozenset()
            node.limits = {name: limits.get(name, old) for name, old in node.limits.items()}
        case Limited():
            _lower(builder, event)
        case Stopped():
            _stop(state, event)
        case Retried() | Sealed() if state.status != "failed":
            raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
        case Retried():
            undo_failure(builder)
        case Sealed():
            state.sealed = event
        case Delivered() if state.is_over and state.owes_outcome:
            state.owes_outcome = False
        case Delivered():
            raise IllegalEvent(f"run {state.id!r} has no outcome to deliver")
        case _ if isinstance(event, GrantEvent):
            grants.reduce_grant(state, event)
        case _:
            reduce_node(builder, event)


def _may_follow_the_end(state: State, event: Event) -> bool:
    if state.may_retry and isinstance(event, Retried | Extended | Limited | Signalled):
        return True
    return isinstance(event, Late | Raised | Decided | Sealed | Delivered)


def _tick(state: State, tick: Tick) -> None:
    state.bytes += DECISION_BYTES
    state.now, state.decisions = tick.wall, state.decisions + 1
    if tick.steady is None:
        return
    if state.status != "running":
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it has no owner")
    state.owner_wall_ms = tick.wall
    if tick.steady > state.owner_steady_ms:
        if not state.is_resting:
            state.active_ms += tick.steady - state.owner_steady_ms
        state.owner_steady_ms = tick.steady


def _lower(builder: StateBuilder, event: Limited) -> None:
    state, node = builder.state, builder.node(event.node)
    if event.giver == "definition":
        node.declared = node.declared | event.limits
    elif event.giver == "caller":
        state.asked = state.asked | event.limits
    node.limits = lowest(node.limits, {k: v for k, v in event.limits.items() if k != "bytes"})
    state.byte_limit, node.width = event.byte_limit or state.byte_limit, event.width or node.width
    state.accounts += tuple(event.accounts or ())
    if event.max_steps is not None:
        node.max_steps = event.max_steps
        lower_max_steps(state, node)
    if event.deadline is not None:
        state.deadline = event.deadline
        if state.status not in ("running", "failed"):
            state.alarm = min(state.alarm or event.deadline, event.deadline)


def _claim(builder: StateBuilder, event: Claimed | Recovered) -> None:
    state = builder.state
    if isinstance(event, Recovered) != (state.status == "running"):
        raise IllegalEvent(f"run {state.id!r} is {state.status}, so it cannot accept {event}")
    if isinstance(event, Recovered):
        in_flight = [job.intent for job in state.jobs.values() if job.intent and not job.waiting]
        state.crashes += 1
        state.crashes_in_looking += [*map(type, in_flight)] == [ReconcileIntent]
        state.active_ms += event.lost_ms
    elif event.retry:
        _give_another_chance(builder)
    state.status, state.reason, state.detail, state.alarm = "running", None, "", None
    state.owner, state.owner_steady_ms, state.owner_wall_ms = event.owner, event.steady, state.now
    state.fence, state.changes = state.fence + 1, state.changes + 1
    grants.close_grant(state)
    if state.declined:
        state.declined = HashTrieMap({id: (why, 0) for id, (why, _) in state.declined.items()})
    if state.starts_at is not None and state.now >= state.starts_at:
        state.starts_at = None


def _give_another_chance(builder: StateBuilder) -> None:
    """Forget a crash loop, a provider's outage, a lack of progress and a divergence."""
    builder.state.crashes = builder.state.crashes_in_looking = 0
    for job in builder.state.all_jobs():
        if type(job.last) is Diverged and not job.done:
            forget_divergence(builder, builder.job(job.id))
        if isinstance(job.last, Unavailable):
            job = builder.job(job.id)
            job.last, job.failures = None, 0
            if isinstance(job, ModelJob):
                job.last_intent = None
        if isinstance(job, ModelJob) and builder.state.status == "needs_human":
            builder.agent(job.node).repeats = 0


def _stop(state: State, event: Stopped) -> None:
    if event.status == "running" or any(state.root.reserved):
        raise IllegalEvent(f"run {state.id!r} cannot stop as {event.status} now")
    if event.status == "succeeded" and (state.halt or state.root.status != "succeeded"):
        raise IllegalEvent(f"run {state.id!r} has not succeeded")
    state.status, state.reason, state.stopped_ms = event.status, event.reason, state.now
    state.detail, state.alarm, state.stopped_at = event.detail, event.alarm, event.node
    state.tallied = state.charges
    grants.close_grant(state)
    if event.status != "ready":
        is_looping = state.crashes >= MAX_CRASHES
        stop = Stop(event.status, event.reason, is_looping, state.job_count, state.retries)
        if state.last_stop is None or state.last_stop[1] != stop:
            state.last_stop = state.decisions, stop
