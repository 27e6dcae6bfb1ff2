"""Whether a node waits for a person, as far as the state alone can tell without a policy."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from exagent.core.types.job import Job, ToolJob
from exagent.core.types.node import Node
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
    """The most urgent request, if requests hold up every branch under the node. Otherwise None.

    A node that has ended is held up only by a write, anywhere in the run, that is still unknown.
    """
    if node.status != "open":
        is_unknown = any(job.unknown for job in state.jobs.values())
        return WaitReason.UNKNOWN_OUTCOME if is_unknown else None
    reasons = set()
    for job in in_turn(state.batch(node)):
        if job.request:
            reasons.add(BY_REQUEST[state.pending[job.request].raised.kind])
        elif not (isinstance(job, ToolJob) and job.open_children):
            return None
    for child in state.open_children(node):
        if not (reason := blocked_by(state, child)):
            return None
        reasons.add(reason)
    return most_urgent(reasons)
