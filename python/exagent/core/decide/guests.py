"""What an operator may do to a run, and when. A refusal raises, and then nothing is committed."""

import re

from exagent._native import canonical, measure
from exagent.core.decide.admission import emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.rules import byte_budget
from exagent.core.rules.byte_budget import DECISION_BYTES, DETAIL_TEXT
from exagent.core.rules.limits import limits_on, raised_limits, refuse_lower
from exagent.core.types.events import Decided, Extended, Halted, Steered
from exagent.core.types.ledger import Limits
from exagent.core.types.node import ROOT, Node
from exagent.core.types.observations import Cancel, Decide, Extend, Steer
from exagent.core.types.state import Pending, State
from exagent.core.types.verdicts import Answer, Approve, Deny, Landed, NotLanded, Verdict
from exagent.values.errors import (
    AlreadyDecided,
    InvalidInput,
    MayStillLand,
    NotFound,
)
from exagent.values.runs import FINAL
from exagent.values.text import clip

VERDICTS = {
    "approval": ((Approve, Deny), "approve or deny"),
    "question": ((Answer,), "answer"),
    "uncertain": ((Landed, NotLanded), "resolve"),
}
PAST = {
    Approve: "approved",
    Deny: "denied",
    Answer: "answered",
    Landed: "resolved as done",
    NotLanded: "resolved as NOT_DONE",
}


def decide(draft: Draft, observation: Decide) -> None:
    state, id, verdict = draft.state, observation.request, observation.verdict
    pending = state.pending.get(id)
    if pending is None:
        _check_repeat(state, id, verdict)
        return
    allowed, verb = VERDICTS[pending.raised.kind]
    if not isinstance(verdict, allowed):
        raise InvalidInput(f"Request {id} is of kind {pending.raised.kind}: {verb} it.")
    if isinstance(verdict, NotLanded) and not (pending.after_end or verdict.force):
        _refuse_not_done(pending)
    decided = Decided(job=pending.raised.job, request=id, verdict=verdict, by=observation.by)
    size = measure(verdict)
    is_reserved_for = size <= byte_budget.for_verdict(state.slot)
    if size > state.slot or not (is_reserved_for or byte_budget.fits(state, decided)):
        raise InvalidInput(
            f"The decision takes {size} bytes, more than run {state.id!r} can store."
        )
    draft.emit(decided)
    if isinstance(verdict, Deny) and verdict.stop:
        halt(draft, "denied", f"{observation.by} denied a call. {verdict.reason}", observation.by)


def cancel(draft: Draft, observation: Cancel) -> None:
    halt(draft, "cancelled", f"Cancelled by {observation.by}. {observation.reason}", observation.by)


def steer(draft: Draft, observation: Steer) -> None:
    """Pass a message to the root, or drop it if it is too late or too large.

    A conversation keeps a dropped message queued, and starts its next turn with it.
    """
    state, root = draft.state, draft.state.agent(ROOT)
    is_known = observation.id in (*root.heard, *(message.id for message in root.inbox))
    is_open = root.status == "open" and state.status not in FINAL and not state.halt
    if is_open and not is_known:
        emit_if_fits(draft, Steered(node=ROOT, id=observation.id, content=observation.content))


def halt(draft: Draft, reason: str, detail: str, by: str | None = None) -> None:
    state = draft.state
    if state.status not in FINAL and not (state.halt and state.halt.status == "cancelled"):
        detail = clip(detail.strip(), DETAIL_TEXT)
        draft.emit(Halted(status="cancelled", reason=reason, detail=detail, by=by))


def extend(draft: Draft, observation: Extend) -> None:
    state, limits = draft.state, dict(observation.limits)
    if not limits or limits.pop("slot", state.slot) != state.slot:
        raise InvalidInput("Give at least one new total. The slot is fixed when a run starts.")
    changes = _changes(state, limits, observation.path)
    if changes and state.status in FINAL:
        raise InvalidInput(f"Run {state.id!r} is {state.status}, so it cannot be extended.")
    for id, totals in changes.items():
        draft.emit(Extended(limits=totals, by=observation.by, node=id))
    if changes and not byte_budget.has_free(state):
        least = byte_budget.least_limit(state, DECISION_BYTES)
        raise InvalidInput(f"Run {state.id!r} is out of bytes: extend them to {least} or more.")


def _changes(state: State, limits: Limits, path: str | None) -> dict[int, Limits]:
    """The new totals for each node.

    With no path, a total goes to the node whose limit stopped the run, or else to the root, and to
    any ancestors whose limits would still be in the way.
    """
    chosen = [state.root] if path is None else _open_nodes_at(state, path)
    stopper = state.nodes[state.stopped_at]
    changes: dict[int, Limits] = {}
    for field, total in limits.items():
        at_stopper = path is None and state.status == "exhausted" and field in stopper.limits
        for node in [state.root] if field == "bytes" else [stopper] if at_stopper else chosen:
            if field == "steps" and field not in node.limits:
                node = state.root  # There the total lifts every agent's `max_steps`.
            if _is_new(state, node, field, total):
                changes.setdefault(node.id, {})[field] = total
            for above in state.lineage(node)[1:] if path is None else ():
                if raised_limits(above.limits, {field: total}):
                    changes.setdefault(above.id, {})[field] = total
    return changes


def _open_nodes_at(state: State, path: str) -> list[Node]:
    pattern = re.compile(".*".join(map(re.escape, path.split("*"))))
    nodes = [n for n in state.open_subtree(state.root) if pattern.fullmatch(state.path(n))]
    if not nodes:
        raise NotFound(f"Run {state.id!r} has no open node at {path!r}.")
    return nodes


def _is_new(state: State, node: Node, field: str, total: int) -> bool:
    limits, totals = limits_on(state, node), {field: total}
    refuse_lower(limits, totals, holder=f"{state.path(node)} in run {state.id!r}")
    lifts_max_steps = field == "steps" and node.id == ROOT and total > state.step_floor
    return lifts_max_steps or bool(raised_limits(limits, totals))


def _check_repeat(state: State, id: str, verdict: Verdict) -> None:
    """Sending a decision again is harmless. Contradicting one is an error."""
    if id not in state.decided:
        raise NotFound(f"There is no request {id}.")
    earlier = state.decided[id]
    if earlier is None:
        raise AlreadyDecided(
            f"Request {id} no longer applies: run {state.id!r} has moved on. "
            "List the pending requests to see whether another has replaced it."
        )
    if type(earlier.verdict) is not type(verdict) or _gist(earlier.verdict) != _gist(verdict):
        differently = ", differently" if type(earlier.verdict) is type(verdict) else ""
        past = PAST[type(earlier.verdict)]
        raise AlreadyDecided(f"Request {id} was already {past} by {earlier.by}{differently}.")


def _gist(verdict: Verdict) -> bytes:
    """The part of a verdict that must be the same for it to count as sent again."""
    match verdict:
        case Approve(value) | Answer(value) | Landed(value) | Deny(stop=value):
            return canonical(value)
        case NotLanded():
            return b""


def _refuse_not_done(pending: Pending) -> None:
    if pending.raised.disputed is None:
        request = pending.request
        raise MayStillLand(
            f"The attempt behind request {request.id} of run {request.run_id!r} may still be "
            "running, so finding nothing proves nothing. When it has ended, a new request replaces "
            "this one: look again then. If you know that it cannot land, resolve with force."
        )
