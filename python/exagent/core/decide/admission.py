"""Admission: nothing starts, and nothing optional is stored, that the budget cannot cover.

Work that does not fit leaves a stall in the draft. A stall stops the run only when nothing is in
flight, so until then the work simply waits for open reservations to settle.
"""

from exagent.core.decide.draft import Draft
from exagent.core.rules import byte_budget
from exagent.core.rules.limits import MAX_CRASHES
from exagent.core.types.events import Event, Intent, Resumed
from exagent.core.types.ledger import DIMENSIONS, ONE_IN_FLIGHT, in_units
from exagent.core.types.node import ROOT, Node
from exagent.core.types.state import State
from exagent.core.types.waits import WaitReason
from exagent.core.types.work import Computation


def admit(draft: Draft, node: Node, event: Intent | Resumed, more_bytes: int = 0) -> bool:
    """Whether this effect fits every limit of the node and of its ancestors. If not, it stalls."""
    state, child = draft.state, None
    wanted = event.hold if isinstance(event, Intent) else ONE_IN_FLIGHT
    for each in state.lineage(state.nodes[node.id]):
        for name, limit in each.limits.items():
            taken, more = taken_of(state, each, name), DIMENSIONS[name].read(wanted)
            # Every effect takes some time, so it needs at least a millisecond.
            if taken + more + (name == "seconds") > limit:
                detail = _shortage(state, each, name, taken, more)
                exhaust(draft, each.id, DIMENSIONS[name].shortage, detail)
                return False
        if child and not child.in_flight and 0 < each.width <= each.busy_children:
            exhaust(draft, each.id, WaitReason.CAPACITY, "Its fan has no free place.")
            return False
        child = each
    return _admit_bytes(draft, byte_budget.needed_to_start(state, event) + more_bytes)


def emit_or_stall(draft: Draft, *events: Event) -> bool:
    """Emit events that the node cannot go on without, or else stall until they fit."""
    if not _admit_bytes(draft, byte_budget.needed_for(draft.state, *events)):
        return False
    for event in events:
        draft.emit(event)
    return True


def emit_if_fits(draft: Draft, *events: Event) -> bool:
    """Emit events that can be dropped, such as a result that can be computed again later."""
    if not byte_budget.fits(draft.state, *events):
        return False
    for event in events:
        draft.emit(event)
    return True


def compute(draft: Draft, computation: Computation) -> None:
    """Ask for a computation, if its result would fit now. It reserves nothing."""
    if _admit_bytes(draft, byte_budget.for_result(draft.state.slot)):
        draft.work.append(computation)
        draft.agenda = draft.agenda.with_computation(computation.node)


def queue_for_turn(draft: Draft) -> None:
    """Have the node that is being visited wait for a call that runs alone."""
    exhaust(draft, ROOT, WaitReason.CAPACITY, "Another call that runs alone has its turn.")


def taken_of(state: State, node: Node, dimension: str) -> int:
    """How much of a dimension the node has spent or reserved."""
    if dimension == "seconds":
        return state.elapsed(node)
    read = DIMENSIONS[dimension].read
    return read(node.spent) + read(node.reserved)


def _admit_bytes(draft: Draft, wanted: int) -> bool:
    """All that a node starts comes through here, so a drain or a crash loop stops it here too."""
    state = draft.state
    if draft.draining:
        return False
    if state.crashes >= MAX_CRASHES:
        draft.stall(WaitReason.CRASH_LOOP, f"Its last {state.crashes} owners died in a row.")
        return False
    if byte_budget.has_free(state, wanted):
        return True
    needed = byte_budget.least_limit(state, wanted)
    detail = f"The next step needs a budget of {needed} bytes, and the limit is {state.byte_limit}."
    exhaust(draft, ROOT, WaitReason.BYTES, detail)
    return False


def exhaust(draft: Draft, limiter: int, why: WaitReason, detail: str) -> None:
    draft.stall(why, detail, limiter)
    draft.agenda = draft.agenda.with_queued(draft.visited, limiter)


def _shortage(state: State, node: Node, dimension: str, taken: int, wanted: int) -> str:
    limit = in_units(dimension, node.limits[dimension])
    more = f", and the next step needs {in_units(dimension, wanted)}" if wanted else ""
    share = ""
    if state.parent and node.id == ROOT:
        share = f" That is its share of {state.parent!r}: extend that one's budget or turn_budget."
    if state.owes_outcome and node.id == ROOT:
        share = f" That is its share of {state.parent!r}: extend this run to give it more of that."
    used = in_units(dimension, taken)
    return f"{state.path(node)} has {dimension}={limit} and has used {used}{more}.{share}"
