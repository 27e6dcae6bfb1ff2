"""Whether a node waits for a person, a signal or a time, as far as the state alone can tell."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from exagent.core.rules import waits
from exagent.core.rules.model_calls import waits_its_turn
from exagent.core.types.job import Job, ParentJob, ToolJob
from exagent.core.types.node import Node, WaitNode
from exagent.core.types.state import State
from exagent.core.types.waits import BY_REQUEST, WaitReason, most_urgent

J = TypeVar("J", bound=Job)


def in_turn(batch: Iterable[J]) -> Iterator[J]:
    """The unfinished jobs that need not wait for an earlier one of the batch."""
    is_first = True
    for job in batch:
        if not job.done:
            is_shared = isinstance(job, ToolJob) and job.is_shared
            if is_first or is_shared:
                yield job
            if not is_shared:
                return
            is_first = False


def blocked_by(state: State, node: Node) -> WaitReason | None:
    """The most urgent reason, if requests and waits hold up every branch under the node.

    A node that has ended is held up only by a write, anywhere in the run, that is still unknown.
    """
    if node.status != "open":
        is_unknown = any(job.unknown for job in state.jobs.values())
        return WaitReason.UNKNOWN_OUTCOME if is_unknown else None
    if isinstance(node, WaitNode):
        return None if node.in_place or waits.is_over(state, node) else waits.reason_of(node)
    if state.starts_at is not None and state.now < state.starts_at:
        return WaitReason.SCHEDULED
    reasons = set()
    for job in in_turn(state.batch(node)):
        if job.request:
            reasons.add(BY_REQUEST[state.pending[job.request].raised.kind])
        elif not (isinstance(job, ParentJob) and job.open_children):
            return None
        elif not (job.is_parked or job.phase in ("delegated", "awaiting_children")):
            return None  # It has yet to hear of a child, or to say what it makes of that.
    below = blocking_all(state, state.open_children(node))
    return None if below is None else most_urgent([*reasons, *below])


def blocking_all(state: State, nodes: Iterable[Node]) -> list[WaitReason] | None:
    """What holds up these siblings, or None if one of them can move."""
    reasons = []
    for node in nodes:
        if node.response is None or not waits_its_turn(state, node):
            if not (reason := blocked_by(state, node)):
                return None
            reasons.append(reason)
    return reasons
