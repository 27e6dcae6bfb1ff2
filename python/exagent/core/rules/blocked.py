"""What a node waits for, told from the state alone, with no policy."""

from collections.abc import Iterator

from exagent.core.types.events import Stopped
from exagent.core.types.state import Job, Node, State
from exagent.values.runs import RequestKind


def is_shared(job: Job) -> bool:
    return job.checked is not None and job.checked.shared


def in_turn(batch: list[Job]) -> Iterator[Job]:
    """The unfinished jobs that wait for no earlier one."""
    first = True
    for job in batch:
        if not job.done:
            shared = is_shared(job)
            if first or shared:
                yield job
            if not shared:
                return
            first = False


def requests_ahead(state: State, node: Node) -> set[RequestKind]:
    """The kinds of request that hold up every branch under this node. Empty if one could move."""
    kinds: set[RequestKind] = set()
    if node.status != "open":
        return {"uncertain"} if any(job.unknown for job in state.jobs.values()) else kinds
    for job in in_turn(state.batch(node)):
        if job.request:
            kinds.add(state.pending[job.request].raised.kind)
        elif not job.open_children:
            return set()
    for child in state.open_children(node):
        if not (below := requests_ahead(state, child)):
            return set()
        kinds |= below
    return kinds


def stop_for(kinds: set[RequestKind]) -> Stopped:
    if "uncertain" in kinds:
        return Stopped("uncertain", "unknown_outcome")
    return Stopped("needs_human", min(kinds))
