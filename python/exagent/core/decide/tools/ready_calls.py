"""The calls at the end of a batch that are cleared, and wait only to start.

With this, each of a thousand calls need not look at all the others again. It holds only while every
other unfinished call of the batch is in flight, which the node's counters show at a glance.
"""

from collections.abc import Callable, Container

from exagent.core.decide.draft import Draft
from exagent.core.rules.blocked import is_shared
from exagent.core.types.agenda import ReadyCalls
from exagent.core.types.state import Job, Node


def form(draft: Draft, node: Node, cleared: Container[int]) -> None:
    """After a look at the whole batch."""
    ahead = draft.state.batch(node)
    while ahead and ahead[-1].id in cleared and not (ahead[-1].attempts or ahead[-1].children):
        ahead.pop()
    flying = [job for job in ahead if job.intent]
    if not any(job.done or job.doubts for job in flying) and len(flying) == node.in_flight:
        _keep(draft, node, ReadyCalls(node.jobs[len(ahead) :], all(map(is_shared, flying))))


def move(draft: Draft, node: Node, offer: Callable[[Job], bool]) -> bool:
    """Offer a start to each call whose turn it is. False if the whole batch needs a look."""
    state, line = draft.state, draft.agenda.lines[node.id]
    draft.agenda = draft.agenda.with_line(node.id, None)
    if not _holds(node, line):
        return False
    for id in line.jobs:
        job = state.jobs[id]
        if node.in_flight and not (line.may_join and is_shared(job)):
            break
        if not offer(job):
            return False
        if not state.jobs[id].intent:  # It waits for budget.
            break
        node, line = state.nodes[node.id], ReadyCalls(line.jobs[1:], is_shared(job))
    _keep(draft, node, line)
    return True


def _keep(draft: Draft, node: Node, line: ReadyCalls) -> None:
    if node.unfinished > 1 and _holds(node, line):
        draft.agenda = draft.agenda.with_line(node.id, line)


def _holds(node: Node, line: ReadyCalls) -> bool:
    is_whole = line.jobs.stop == node.jobs.stop and not node.open_children
    return is_whole and node.unfinished == node.in_flight + len(line.jobs)
