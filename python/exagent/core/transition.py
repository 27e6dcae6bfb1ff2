"""`transition`: what to commit and what to start, given one observation.

An observation is first recorded as events. Then the owner advances the tree as far as it can go,
from the state alone, so a run carries on the same way after a crash or an operator's commit.
Last, the terminal order says whether the run stops.
"""

from attrs import evolve

from exagent._native import measure
from exagent.core import attempts, nodes, operators, outcomes, room
from exagent.core.calls import in_turn
from exagent.core.checks import record_validation
from exagent.core.draft import Draft
from exagent.core.events import Claimed, Created, Opened, Recovered, Stopped, Tick
from exagent.core.observations import (
    Bury,
    Cancel,
    Claim,
    Decide,
    Extend,
    Finished,
    Instructed,
    Observation,
    Release,
    Report,
    Start,
    Validated,
    Wake,
)
from exagent.core.policy import Policy
from exagent.core.state import ROOT, State
from exagent.core.terminal import verdict
from exagent.core.work import Decision
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import DefinitionChanged, InvalidInput, UnknownPrice
from exagent.values.runs import FINAL


def transition(state: State, observation: Observation, policy: Policy) -> Decision:
    """An observation that is refused raises an `ExAgentError`, and changes nothing."""
    wall, steady = observation.at
    owned = isinstance(observation, (Finished, Validated, Instructed, Wake))
    draft = Draft(state, Tick(wall, steady if owned else None), policy)
    match observation:
        case Finished():
            outcomes.record(draft, observation, state.owner)
        case Validated():
            for validation in observation.calls:
                record_validation(draft, validation)
        case Instructed():
            nodes.record_instructions(draft, observation)
        case Wake():
            pass
        case Start():
            _start(draft, observation)
        case Claim():
            return _claim(draft, observation)
        case Release():
            return _release(state, observation)
        case Decide() | Cancel() | Extend() | Report() | Bury():
            return _visit(draft, observation)
    return _proceed(draft)


def _proceed(draft: Draft) -> Decision:
    _check_deadline(draft)
    root = draft.state.root
    if not draft.state.halt:
        nodes.advance(draft, root)
    elif not root.held.slots:
        attempts.abandon(draft, draft.state.all_jobs(), "Not run, because the run was stopped.")
    if stop := verdict(draft.state, draft.stalls, busy=draft.busy):
        draft.emit(stop if stop.status in FINAL else evolve(stop, alarm=draft.alarm))
    if draft.state.halt or stop:
        draft.alarm = None
    return draft.decision()


def _check_deadline(draft: Draft) -> None:
    if draft.state.deadline is not None and draft.state.now >= draft.state.deadline:
        operators.halt(draft, "deadline", "The run passed its deadline.")


def _start(draft: Draft, start: Start) -> None:
    limits = dict(start.limits)
    byte_limit = limits.pop("bytes", room.DEFAULT_BYTES)
    slot = limits.pop("slot", room.DEFAULT_SLOT)
    if (size := measure(start.input) + measure(start.context)) > MAX_SLOT:
        raise InvalidInput(f"The input and context take {size} bytes; the limit is {MAX_SLOT}.")
    draft.emit(Created(start.id, start.lifetime, start.context, start.deadline, byte_limit, slot))
    draft.emit(
        Opened(
            ROOT, None, start.kind, start.name, start.input, limits, start.max_steps, start.rules
        )
    )
    draft.emit(Claimed(start.owner, start.at.steady, retry=False))
    draft.alarm = start.deadline
    if not room.has(draft.state, 0):
        least = draft.state.bytes + draft.state.room + room.FLOOR + room.DECISION
        raise InvalidInput(f"Storing and closing this run takes {least} bytes, not {byte_limit}.")
    _check_definitions(draft.state, draft.policy)


def _claim(draft: Draft, claim: Claim) -> Decision:
    before = draft.before
    if before.status in FINAL:
        return Decision([], [], None, before)
    _check_deadline(draft)
    if not draft.state.halt:
        _check_definitions(before, draft.policy)
    if before.status == "running":
        lost = max(0, min(claim.at.wall, claim.lease_end) - before.seen)
        draft.emit(Recovered(claim.owner, claim.at.steady, lost))
        outcomes.lose_flights(draft, claim.dead)
    else:
        draft.emit(Claimed(claim.owner, claim.at.steady, claim.retry))
    outcomes.bury(draft, claim.dead)
    decision = _proceed(draft)
    after = decision.state
    match decision.events:
        case [Tick(), Claimed(), Stopped()] if after.status == before.status:
            if after.reason == before.reason or not room.has(after, 0):
                return Decision([], [], None, before)  # Polling a stopped run stores nothing.
    return decision


def _check_definitions(state: State, policy: Policy) -> None:
    for job in state.all_jobs():
        if job.done:
            continue
        node = state.nodes[job.node]
        known = policy.get((node.kind, node.name))
        if known is None:
            lack = f"the {node.kind} {node.name!r}, which this runtime was not given"
        elif job.call and job.checked and job.checked.contract and job.call.name not in known.tools:
            lack = f"the tool {job.call.name!r} for a pending call, and {node.name!r} has none"
        elif job.kind == "verify" and job.attempts and not known.verifies:
            lack = f"the verifier of {node.name!r}, which has not yet accepted the answer"
        else:
            capped = any("usd" in each.limits for each in state.lineage(node))
            if capped and known.model and known.model.rates is None:
                raise UnknownPrice(
                    f"Run {state.id!r} has a usd budget, but the price of {known.model.name!r} is "
                    "not known. Give the model a price=Price(input=..., output=...)."
                )
            continue
        raise DefinitionChanged(f"Run {state.id!r} needs {lack}. Restore it, or cancel the run.")


def _release(state: State, release: Release) -> Decision:
    if (state.status, state.owner) != ("running", release.owner):
        return Decision([], [], None, state)
    draft = Draft(state, Tick(*release.at), {})
    outcomes.lose_flights(draft, dead=frozenset())
    if state.halt:
        return _proceed(draft)
    draft.emit(Stopped("ready", alarm=state.deadline))
    draft.alarm = None
    return draft.decision()


def _visit(draft: Draft, observation: Decide | Cancel | Extend | Report | Bury) -> Decision:
    """Record what somebody other than the owner has to say. This starts no work."""
    match observation:
        case Decide():
            operators.decide(draft, observation)
        case Cancel():
            operators.cancel(draft, observation)
        case Extend():
            operators.extend(draft, observation)
        case Report():
            outcomes.record(draft, observation.finished, observation.owner)
        case Bury():
            outcomes.bury(draft, observation.dead)
    if len(draft.events) > 1 and draft.state.status not in (*FINAL, "running"):
        _check_deadline(draft)
        if draft.state.halt:
            draft.emit(Claimed("", 0, retry=False))
            return _proceed(draft)
        _restate(draft)
    draft.alarm = None
    return draft.decision()


def _restate(draft: Draft) -> None:
    """Make an ownerless run ready if it can now move, or else say what it still waits for."""
    state = draft.state
    open_nodes = {job.node for job in state.jobs.values() if not job.done}
    ahead = [job for id in open_nodes for job in in_turn(state.batch(state.nodes[id]))]
    kinds = {state.pending[job.request].raised.kind for job in state.jobs.values() if job.request}
    if not ahead or not all(job.request for job in ahead):
        stop = Stopped("ready", alarm=state.deadline)
    elif "uncertain" in kinds:
        stop = Stopped("uncertain", "unknown_outcome", "", state.alarm)
    else:
        stop = Stopped("needs_human", min(kinds), "", state.alarm)
    if (stop.status, stop.reason) != (state.status, state.reason):
        draft.emit(stop)
