"""`transition`: what to commit and what to start, given one observation.

An observation is first recorded as events. Then the owner advances the tree as far as it can go,
from the state alone, so a run carries on the same way after a crash or an operator's commit.
Last, the terminal order says whether the run stops.
"""

from typing import assert_never, cast

from attrs import evolve

from exagent._native import measure
from exagent.core.decide import attempts, grants, guests, hooks, limits, outcomes, schedule
from exagent.core.decide.admission import emit_if_fits
from exagent.core.decide.agent import handoffs, model_request
from exagent.core.decide.agent.advance import record_agent_evaluation
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.approval import expire_requests
from exagent.core.decide.tools.validation import record_validation
from exagent.core.decide.tree import ctx_run, flows, waits
from exagent.core.decide.tree.open_node import opening
from exagent.core.rules import byte_budget
from exagent.core.rules.byte_budget import DEFAULT_BYTES, DEFAULT_SLOT
from exagent.core.rules.compatibility import check_definitions
from exagent.core.rules.limits import lowest
from exagent.core.terminal import stop_after_guest, stop_reason
from exagent.core.types.events import (
    Claimed,
    Created,
    Imported,
    Opened,
    Recovered,
    Referred,
    Relinquished,
    Stopped,
    Tick,
    Voted,
)
from exagent.core.types.job import ToolJob
from exagent.core.types.node import ROOT, AgentNode
from exagent.core.types.observations import (
    Cancel,
    Claim,
    Decide,
    Deliver,
    Drawn,
    Evaluated,
    Extend,
    Finished,
    GuestObservation,
    Inspected,
    Instructed,
    Limit,
    Observation,
    OwnersDied,
    Reconsider,
    Release,
    Report,
    Retry,
    Seal,
    Signal,
    Spawn,
    Start,
    Steer,
    Validated,
    Wake,
)
from exagent.core.types.policy import Policy
from exagent.core.types.state import State
from exagent.core.types.work import Decision
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.runs import FINAL

_FROM_THE_OWNER = (Finished, Validated, Instructed, Inspected, Evaluated, Drawn, Spawn, Wake)


def transition(state: State, observation: Observation, policy: Policy) -> Decision:
    """Decide what follows from an observation. One that is refused raises an `ExAgentError`."""
    wall, steady = observation.at
    tick = Tick(wall, steady if isinstance(observation, _FROM_THE_OWNER) else None)
    draft = Draft(state, tick, policy)
    match observation:
        case Finished():
            return _proceed(draft, outcomes.record_outcome(draft, observation, state.owner))
        case Spawn():
            job = state.jobs.get(observation.job)
            ctx_run.record_spawn(draft, observation)
            # Another wait may be able to take a signal that is put back.
            is_for_all = observation.given_up and draft.state.signals
            return _proceed(draft, None if is_for_all else job.node if job else ROOT)
        case Validated():
            for validation in observation.calls:
                record_validation(draft, validation, observation.token)
            return _proceed(draft, observation.node)
        case Instructed():
            model_request.record_instructions(draft, observation)
            return _proceed(draft, observation.node)
        case Inspected():
            hooks.record_inspection(draft, observation)
            return _proceed(draft, observation.node)
        case Evaluated():
            if isinstance(node := state.nodes[observation.node], AgentNode):
                record_agent_evaluation(draft, node, observation)
            else:
                flows.record_flow_evaluation(draft, observation)
            return _proceed(draft, observation.node)
        case Drawn():
            grants.record_drawn(draft, observation)
            return _proceed(draft, observation.node)
        case Wake():
            return _proceed(draft, ROOT)
        case Start():
            _start(draft, observation)
            if observation.owner is None:
                if at := observation.starts_at:
                    alarm = min(at, observation.deadline or at)
                    draft.emit(Stopped("waiting", "scheduled", waits.about_start(at), alarm))
                return draft.decision(as_owner=False)
            return _proceed(draft, ROOT)
        case Claim():
            return _claim(draft, observation)
        case _:
            return _record_guest(draft, observation)


def _proceed(draft: Draft, node: int | None) -> Decision:
    """Advance the tree, and stop the run if it must stop.

    `node` is the node that the observation was about, or None if any may be able to move.
    """
    state = draft.state
    if state.deadline is not None:
        _check_deadline(draft)
    if state.grant and state.now >= state.lapses_at:
        draft.emit(Relinquished())
    if not state.halt:
        if state.next_expiry is not None and state.now >= state.next_expiry:
            expire_requests(draft)
            node = None
        if node is not None and draft.before.agenda:
            schedule.follow_up(draft, node)
            if _goes_on(draft):
                return draft.decision(as_owner=True)
        schedule.visit_all(draft)
    if stop := stop_reason(state, draft.stalls, busy=not state.halt and _goes_on(draft)):
        ctx_run.suspend_all(draft)
        if state.halt:
            attempts.abandon(draft, state.all_jobs(), "Not run, because the run was stopped.")
        draft.emit(stop if stop.status in FINAL else evolve(stop, alarm=draft.alarm))
    return draft.decision(as_owner=True)


def _goes_on(draft: Draft) -> bool:
    """Whether the owner has more to hear, so that the run cannot stop yet."""
    is_busy = draft.state.nodes[ROOT].in_flight or draft.agenda.is_busy
    return bool(is_busy) or ctx_run.must_hear_tools(draft)


def _check_deadline(draft: Draft) -> None:
    if draft.state.deadline is not None and draft.state.now >= draft.state.deadline:
        guests.halt(draft, "deadline", "The run passed its deadline.")


def _start(draft: Draft, start: Start) -> None:
    state, root = draft.state, draft.policy.get((start.kind, start.name))
    if root is None:
        raise DefinitionError(f"The policy has no {start.kind} named {start.name!r}.")
    own = lowest(root.limits, start.limits)
    byte_limit = own.pop("bytes", DEFAULT_BYTES)
    slot = own.pop("slot", DEFAULT_SLOT)
    if (size := measure([start.input, start.input_types, start.context, start.history])) > MAX_SLOT:
        raise InvalidInput(
            f"The input, its history and the context take {size} bytes; the limit is {MAX_SLOT}."
        )
    below = (key for key in draft.policy if key[0] == "agent" and key != (start.kind, start.name))
    created = Created(
        id=start.id,
        lifetime=start.lifetime,
        context=start.context,
        deadline=start.deadline,
        byte_limit=byte_limit,
        slot=slot,
        trace=start.trace,
        parent=start.parent,
        types=start.context_types,
        starts_at=start.starts_at,
        accounts=[*start.accounts] or None,
        labels=start.labels or None,
        state=start.state or None,
        max_steps={key[1]: draft.policy[key].max_steps for key in below} or None,
    )
    *shapes, opened = opening(
        draft, (start.kind, start.name), input=start.input, types=start.input_types
    )
    if root.limits or start.limits:
        opened = evolve(cast(Opened, opened), limits=own, given=[root.limits, start.limits])
    for event in (created, *shapes, opened, *start.recalls):
        draft.emit(event)
    if start.history:
        draft.emit(Imported(ROOT, start.history))
    if start.holder or start.then:
        _go_on_with_conversation(draft, start)
    if start.owner is not None:
        draft.emit(Claimed(owner=start.owner, steady=start.at.steady, retry=False))
    if not byte_budget.has_free(state):
        least = byte_budget.least_limit(state)
        raise InvalidInput(f"Storing and closing this run takes {least} bytes, not {byte_limit}.")
    check_definitions(state, draft.policy)


def _go_on_with_conversation(draft: Draft, start: Start) -> None:
    """If no handoff leads to an agent any more, the first agent has the conversation again."""
    if start.holder and start.holder != start.name and ("agent", start.holder) in draft.policy:
        for event in handoffs.events_for(draft, draft.state.agent(ROOT), start.holder, None):
            draft.emit(event)
    for event in start.then:
        to = event.to if isinstance(event, Referred) else None
        if to is None or (to != draft.state.root.holder and ("agent", to) in draft.policy):
            draft.emit(event)


def _claim(draft: Draft, claim: Claim) -> Decision:
    before = draft.before
    if before.status in FINAL:
        return _no_change(before)
    _check_deadline(draft)
    if not draft.state.halt:
        check_definitions(before, draft.policy)
    if before.status == "running":
        lost = max(0, min(claim.at.wall, claim.lease_end) - before.owner_wall_ms)
        if before.is_resting:
            lost = 0
        draft.emit(Recovered(owner=claim.owner, steady=claim.at.steady, lost_ms=lost))
        outcomes.record_lost_attempts(draft, claim.dead)
    else:
        draft.emit(Claimed(owner=claim.owner, steady=claim.at.steady, retry=claim.retry))
    outcomes.record_dead_owners(draft, claim.dead)
    decision = _proceed(draft, None)
    after = decision.state
    match decision.events:
        case [Tick(), Claimed(), Stopped()] if after.status == before.status:
            is_same = (after.reason, after.alarm) == (before.reason, before.alarm)
            if is_same or not byte_budget.has_free(after):
                return _no_change(before)  # Polling a stopped run stores nothing.
    return decision


def _release(state: State, release: Release) -> Decision:
    if (state.status, state.owner) != ("running", release.owner):
        return _no_change(state)
    draft = Draft(state, Tick(*release.at), {})
    outcomes.record_lost_attempts(draft, dead=frozenset())
    if state.halt:
        return _proceed(draft, None)
    draft.emit(Stopped("ready", alarm=state.deadline))
    return draft.decision(as_owner=False)


def _record_guest(draft: Draft, observation: GuestObservation) -> Decision:
    """Record what somebody other than the owner has to say. This starts no work."""
    state = draft.state
    match observation:
        case Decide():
            guests.decide(draft, observation)
        case Cancel():
            guests.cancel(draft, observation)
        case Retry():
            guests.retry(draft, observation)
        case Seal():
            guests.seal(draft)
        case Deliver():
            guests.deliver(draft)
        case Extend():
            limits.extend(draft, observation)
        case Limit():
            limits.limit(draft, observation)
        case Reconsider():
            grants.reconsider(draft)
        case Steer():
            guests.steer(draft, observation)
        case Signal():
            guests.signal(draft, observation)
        case Report():
            outcomes.record_outcome(draft, observation.finished, observation.owner)
        case OwnersDied():
            outcomes.record_dead_owners(draft, observation.dead)
        case Release():
            return _release(draft.before, observation)
        case _:
            assert_never(observation)
    if len(draft.events) > 1 and state.status not in (*FINAL, "running"):
        _check_deadline(draft)
        if state.halt:  # There is no owner to close the run, so the guest does.
            draft.emit(Claimed(owner="", steady=0, retry=False))
            return _proceed(draft, None)
        may_free = not (isinstance(observation, Limit) or isinstance(draft.events[-1], Voted))
        if state.status != "ready" and may_free:
            stop = stop_after_guest(state)
            if (stop.status, stop.reason) != (state.status, state.reason):
                draft.emit(stop)
            elif isinstance(observation, Report | OwnersDied) and _has_reconciler_to_ask(state):
                emit_if_fits(draft, evolve(stop, detail=state.detail, alarm=state.now))
    return draft.decision(as_owner=False)


def _has_reconciler_to_ask(state: State) -> bool:
    """Whether an attempt that a reconciler has looked for has just ended, so `settle` has begun."""
    calls = (job for id in state.doubted if isinstance(job := state.jobs[id], ToolJob))
    return any(
        job.consulted and not job.done and job.unknown_ended_at == state.now for job in calls
    )


def _no_change(state: State) -> Decision:
    return Decision(events=[], work=[], alarm=None, state=state)
