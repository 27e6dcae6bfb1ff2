"""Ends a node, once whatever is in flight below it has been recorded."""

from exagent._native import measure
from exagent.core.decide.admission import emit_if_fits
from exagent.core.decide.attempts import UNFINISHED, abandon
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe
from exagent.core.rules import byte_budget
from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.core.types.events import Computed, Draining, Failed, Source, Succeeded
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.node import Node
from exagent.core.types.results import Refused, error_of, is_refused, is_unexpected
from exagent.values.text import clip


def succeed(draft: Draft, node: Node, source: Source | None = None) -> None:
    if not node.open_children or wind_down(draft, node):
        draft.emit(Succeeded(node.id, source))


def fail(draft: Draft, node: Node, reason: str, detail: str, unexpected: bool = False) -> None:
    """Fail the node. If its children are still at work, a later visit does so again."""
    if wind_down(draft, node):
        abandon(draft, draft.state.batch(node), "Not run, because something else failed.")
        draft.emit(Failed(node.id, reason, clip(detail, ERROR_TEXT), unexpected=unexpected or None))
        draft.agenda = draft.agenda.visiting(node.id)  # It waits for no computation or time now.


def fail_for_job(draft: Draft, node: Node, job: Job, reason: str) -> None:
    """Fail the node because of what one of its jobs came to."""
    error = error_of(job.last)
    if isinstance(job, ToolJob):
        error = error or f"It failed {job.times_not_landed} times without landing."
        error = f"{job.call.name}: {error}"
    reason = "impossible" if is_refused(job.last, "impossible") else reason
    fail(draft, node, reason, error, is_unexpected(job.last))


def fail_for_computation(draft: Draft, node: Node, refusal: Refused, reason: str) -> None:
    """Fail the node because of what a hook or another pure function has raised."""
    halt_if_unsafe(draft, refusal)
    reason = "impossible" if refusal.why == "impossible" else reason
    fail(draft, node, reason, refusal.error, is_unexpected(refusal))


def wind_down(draft: Draft, node: Node) -> bool:
    """Admit nothing more below the node. True once all that was open there has been cancelled."""
    node = draft.state.nodes[node.id]
    if node.open_children and node.in_flight:
        if not node.draining:
            draft.emit(Draining(node.id))
        return False
    for child in draft.state.open_children(node):
        fail(draft, child, "cancelled", UNFINISHED)
    return True


def store_computed(draft: Draft, node: Node, computed: Computed) -> None:
    """Store what was computed for a node, or fail the node if there is no room for it."""
    size = sum(map(measure, filter(None, (computed.value, computed.recipe, computed.types))))
    if size > (room := byte_budget.largest_value(draft.state)):
        detail = f"A computed value takes {size} bytes, and the run has room for {room}."
        fail(draft, node, "result_omitted", detail)
    else:
        emit_if_fits(draft, computed)
