"""A cache of the calls at the end of a batch that are authorised, and wait only for their turn.

With it, the start of each of a thousand calls need not look at all the others again. It is valid
only while every other unfinished call of the batch is in flight, which the node's counters show.
"""

from collections.abc import Callable, Container

from exagent.core.decide.draft import Draft
from exagent.core.types.agenda import ReadyCalls
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node


def remember(draft: Draft, node: Node, authorised: Container[int]) -> None:
    """Fill the cache, after a look at the whole batch."""
    ahead = draft.state.calls(node)
    while ahead and ahead[-1].id in authorised and not (ahead[-1].attempts or ahead[-1].children):
        ahead.pop()
    started = [job for job in ahead if job.intent]
    if not any(job.done or job.doubts for job in started) and len(started) == node.in_flight:
        may_join = all(job.is_shared for job in started)
        _keep(draft, node, ReadyCalls(jobs=node.jobs[len(ahead) :], may_join=may_join))


def start_next(draft: Draft, node: Node, offer: Callable[[ToolJob], bool]) -> bool:
    """Offer a start to each call whose turn it is. False if the whole batch needs a look."""
    state, ready = draft.state, draft.agenda.ready_calls[node.id]
    draft.agenda = draft.agenda.with_ready_calls(node.id, None)
    if not _is_valid(node, ready):
        return False
    for id in ready.jobs:
        job = state.tool_job(id)
        if node.in_flight and not (ready.may_join and job.is_shared):
            break
        if not offer(job):
            return False
        if not state.jobs[id].intent:  # It waits for budget.
            break
        node, ready = state.nodes[node.id], ReadyCalls(jobs=ready.jobs[1:], may_join=job.is_shared)
    _keep(draft, node, ready)
    return True


def _keep(draft: Draft, node: Node, ready: ReadyCalls) -> None:
    if node.unfinished > 1 and _is_valid(node, ready):
        draft.agenda = draft.agenda.with_ready_calls(node.id, ready)


def _is_valid(node: Node, ready: ReadyCalls) -> bool:
    is_same_batch = ready.jobs.stop == node.jobs.stop and not node.open_children
    return is_same_batch and node.unfinished == node.in_flight + len(ready.jobs)
