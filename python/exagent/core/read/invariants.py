"""The invariants that can be read off a journal, checked apart from the code that upholds them.

An `Auditor` folds the events and compares each state with the one before it. The others
(sequence, one-owner, intent-first, at-most-once, no-invention, replay) are about the store or the
outside world: `docs/verification.md` says where they are checked.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise

from exagent.core.reduce import reduce
from exagent.core.rules.authority import STRICTNESS, is_approved, ruling
from exagent.core.rules.byte_budget import NODE_RESERVE
from exagent.core.types.events import (
    Event,
    Extended,
    Intent,
    JobEvent,
    Late,
    Limited,
    ModelIntent,
    Opened,
    Outcome,
    Resumed,
    Retried,
    Waited,
)
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.ledger import DIMENSIONS, ONE_IN_FLIGHT, ZERO, Amount
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.state import EMPTY, State
from exagent.core.types.work import Decision
from exagent.values.errors import InvariantViolated
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.runs import FINAL

CLOSING_BYTES = 2048
"""What an open run must still have free, beside its reserves, to be cancelled."""


def require(holds: object, name: str, state: State, statement: str) -> None:
    if not holds:
        raise InvariantViolated(f"{name}: in run {state.id!r}, {statement}")


def check_event(before: State, event: Event, after: State) -> None:
    """Check the invariants final, narrowing, ceiling, approved and counted-once over one event."""
    if isinstance(event, Retried):
        _check_retry(before, after)
    elif before.status in FINAL:
        unchanged = after.status == before.status and not isinstance(event, Intent)
        require(unchanged, "final", after, f"{event} came after the end")
    for node in _touched(before, event):
        _check_node(before, node, event, after.nodes[node.id])
    if before.lifetime and not isinstance(event, Extended):
        kept = after.byte_limit <= before.byte_limit and after.step_floor <= before.step_floor
        require(kept, "narrowing", after, "a limit rose without an extend")
    if isinstance(event, Intent | Outcome | Late):
        _check_books(before, event, after)
    if isinstance(event, Intent | Resumed):
        job = before.jobs[event.job]
        require(before.halt is None, "final", after, "an effect was admitted after a halt")
        hold = event.hold if isinstance(event, Intent) else ONE_IN_FLIGHT
        _check_ceiling(before, before.nodes[job.node], hold)
    if type(event) is Intent or (isinstance(event, Opened) and event.source == "argument"):
        _check_authority(before, before.jobs[event.job or 0])


def check_state(state: State) -> None:
    """Check, between two commits, that the run can close and that its reservations add up."""
    jobs = list(state.jobs.values())
    open_nodes = len(state.open_subtree(state.root))
    reserved = sum(job.reserved_bytes for job in jobs) + open_nodes * NODE_RESERVE
    require(reserved == state.reserved_bytes, "closable", state, "the reserved bytes do not add up")
    needed = state.bytes + state.reserved_bytes + (0 if state.status in FINAL else CLOSING_BYTES)
    require(needed <= state.byte_limit, "closable", state, f"closing needs {needed} bytes")
    in_flight = ZERO
    for job in jobs:
        if job.intent:
            in_flight = in_flight.plus(job.intent.hold._replace(slots=int(not job.waiting)))
            require(
                job.waiting or job.reserved_bytes > state.slot,
                "closable",
                state,
                f"job {job.id} has no slot",
            )
        if job.unknown and state.status in FINAL:
            require(job.request, "final", state, f"the unknown job {job.id} is not shown")
    require(
        in_flight == state.root.reserved, "counted-once", state, "the reservations do not add up"
    )


def check_totals(state: State, own: Mapping[int, Amount]) -> None:
    """Check counted-once over the whole tree. `own` is what each node's own effects have cost."""
    below: dict[int | None, list[Node]] = {}
    for node in state.nodes.values():
        below.setdefault(node.parent, []).append(node)
    for node in state.nodes.values():
        total, children = own.get(node.id, ZERO), below.get(node.id, [])
        for child in children:
            total = total.plus(child.spent)
        counts = (
            sum(c.status == "open" for c in children),
            sum(c.in_flight > 0 for c in children),
        )
        sound = total == node.spent and counts == (node.open_children, node.busy_children)
        require(sound, "counted-once", state, f"the totals of node {node.id} do not add up")


def check_decision(decision: Decision) -> None:
    """Check `live`: a running run has an effect in flight, work to start or an alarm."""
    state = decision.state
    if state.status == "running":
        moving = state.root.in_flight or decision.work or decision.alarm != state.deadline
        require(moving, "live", state, "nothing is in flight, due or awaited")


def check_pairs(state: State, messages: Iterable[Message]) -> None:
    """Check `paired`: every call has exactly one result, right after it and in order."""
    awaited: list[str] = []
    for message in messages:
        if isinstance(message, ToolResult):
            expected = awaited[:1] == [message.call_id]
            require(expected, "paired", state, f"the result {message.call_id} has no call")
            del awaited[0]
        else:
            require(not awaited, "paired", state, f"the calls {awaited} have no result")
            if isinstance(message, ModelResponse):
                awaited = [call.id for call in message.calls]
                distinct = all(awaited) and len(set(awaited)) == len(awaited)
                require(distinct, "paired", state, f"the ids {awaited} are not distinct")
    require(not awaited, "paired", state, f"the calls {awaited} have no result")


class Auditor:
    """Folds a journal, a commit at a time, and checks every step."""

    def __init__(self) -> None:
        self.state = EMPTY
        self._paired: dict[int, int] = {}
        self._own: dict[int, Amount] = {}

    def finish(self) -> None:
        """Make the checks that look at every node, which are too slow to make at each commit."""
        check_totals(self.state, self._own)

    def commit(self, events: Iterable[Event]) -> None:
        for event in events:
            self.event(event)
        check_state(self.state)

    def event(self, event: Event) -> None:
        before, self.state = self.state, reduce(self.state, event)
        check_event(before, event, self.state)
        if isinstance(event, Retried):  # Histories have been rewound.
            self._paired.clear()
        if isinstance(event, Outcome | Late):
            id = before.jobs[event.job].node
            self._own[id] = self._own.get(id, ZERO).plus(event.cost)
        if isinstance(event, ModelIntent):
            node = before.agent(before.jobs[event.job].node)
            check_pairs(before, node.history[self._paired.get(node.id, 0) :])
            self._paired[node.id] = len(node.history)


def _touched(state: State, event: Event) -> list[Node]:
    if isinstance(event, Opened):
        id = event.parent
    elif isinstance(event, JobEvent):
        id = state.jobs[event.job].node
    else:
        id = getattr(event, "node", None)
    return [] if id is None else state.lineage(state.nodes[id])


def _check_node(state: State, node: Node, event: Event, later: Node) -> None:
    if isinstance(event, Limited):
        steps = [each.max_steps or math.inf for each in (later, node)]
        is_kept = all(later.limits[name] <= limit for name, limit in node.limits.items())
        is_kept = is_kept and steps[0] <= steps[1]
    else:
        is_kept = later.limits == node.limits or isinstance(event, Extended)
        is_kept = is_kept and later.max_steps == node.max_steps
    same = is_kept and later.rules == node.rules
    require(same, "narrowing", state, f"the authority of node {node.id} widened")
    if not isinstance(event, Intent | Outcome | Late | Waited | Resumed):
        kept = (later.spent, later.reserved) == (node.spent, node.reserved)
        require(kept, "counted-once", state, f"{event} changed the totals of node {node.id}")
    if node.status != "open":
        require(later.status == node.status, "final", state, f"node {node.id} was reopened")


def _check_retry(before: State, after: State) -> None:
    is_allowed = before.status == "failed" and before.halt is None and before.sealed is None
    require(is_allowed, "final", after, "a retry reopened a run that had ended for good")
    for id, node in before.nodes.items():
        later = after.nodes[id]
        require(later.spent == node.spent, "counted-once", after, f"a retry refunded node {id}")
        is_kept = node.status == "failed" or (later.status, later.output) == (
            node.status,
            node.output,
        )
        require(is_kept, "final", after, f"a retry reopened node {id}, which had not failed")
    for job in before.jobs.values():
        is_kept = not job.unknown or after.jobs[job.id].unknown == job.unknown
        require(is_kept, "no-invention", after, f"a retry forgot that job {job.id} is unknown")


def _check_books(before: State, event: Intent | Outcome | Late, after: State) -> None:
    cost = ZERO if isinstance(event, Intent) else event.cost
    require(min(cost) >= 0, "no-invention", after, f"{event} is a refund")
    for node in _touched(before, event):
        counted = after.nodes[node.id].spent == node.spent.plus(cost)
        require(counted, "counted-once", after, f"node {node.id} did not count {cost} once")


def _check_ceiling(state: State, node: Node, hold: Amount) -> None:
    if hold.steps and node.max_steps is not None and isinstance(node, AgentNode):
        is_lifted = node.definition[1] not in state.unlifted and node.steps < state.step_floor
        allowed = node.steps < node.max_steps or is_lifted
        require(allowed, "ceiling", state, f"node {node.id} went past max_steps")
    for child, parent in pairwise(state.lineage(node)):
        require(not parent.draining, "final", state, f"node {parent.id} admitted while it drained")
        busy = parent.busy_children + (not child.in_flight)
        require(busy <= (parent.width or busy), "ceiling", state, f"node {parent.id} is too wide")
    for each in state.lineage(node):
        total = each.spent.plus(each.reserved).plus(hold)
        for field, limit in each.limits.items():
            elapsed = state.elapsed(each)
            taken = elapsed if field == "seconds" else DIMENSIONS[field].read(total)
            require(taken <= limit, "ceiling", state, f"{field} came to {taken} of {limit}")


def _check_authority(state: State, job: Job) -> None:
    if not isinstance(job, ToolJob):
        return
    tool, nodes = job.call.name, state.lineage(state.nodes[job.node])
    strictest = max((ruling(node.rules, tool) for node in nodes), key=STRICTNESS.__getitem__)
    require(strictest != "deny", "narrowing", state, f"{tool} ran though it is denied")
    if strictest == "ask" or job.gated:
        require(is_approved(state, job), "approved", state, f"{tool} ran unapproved")
