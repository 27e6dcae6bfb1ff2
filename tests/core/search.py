"""Visits every state that the real `transition` can reach within small bounds.

Two states count as one if they differ only in times, byte counts and requests that are over.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import attrs
from rpds import HashTrieMap, HashTrieSet

from exagent import ExAgentError, ModelResponse, ToolCall
from exagent.core import (
    Amount,
    Auditor,
    CallModel,
    CallReconciler,
    CallTool,
    ModelPolicy,
    NodePolicy,
    ToolPolicy,
    transition,
)
from exagent.core.audit.auditor import check_live
from exagent.core.audit.pairs import check_pairs
from exagent.core.types import observations as told
from exagent.core.types import results as came
from exagent.core.types import verdicts
from exagent.values.errors import IllegalEvent, InvariantViolated
from exagent.values.log import Log
from exagent.values.runs import FINAL, Question

IGNORED = {
    *("now", "owner_wall_ms", "owner_steady_ms", "active_ms", "failed_at", "alarm"),
    *("bytes", "reserved_bytes", "detail"),
    *("decided", "created_ms", "changes", "judged_at"),
    *("decisions", "stopped_ms", "found_at"),
}
TIMES = ("ended_at", "overdue_since")
TOOLS = {
    "read": {"effect": "read", "retries": 1},
    "idempotent": {"effect": "idempotent", "retries": 1, "concurrent": True},
    "write": {"concurrent": True},
    "reconciled": {"settle_ms": 0},
    "gated": {"gated": True},
}


class Case(NamedTuple):
    tools: tuple[str, ...]
    faults: int
    limits: tuple[tuple[str, int], ...] = ()
    verifies: bool = False
    twins: bool = False
    """Whether calls of one tool have the same arguments."""

    @property
    def calls(self):
        numbers = range(len(self.tools))
        return tuple(ToolCall(self.tools[n], {"call": 0 if self.twins else n}) for n in numbers)


class Running(NamedTuple):
    """An attempt in the outside world."""

    owner: str
    kind: type
    job: int
    attempt: int
    effect: str
    step: int = 0
    found: bool = False
    """For a reconciler: what it saw, which it may report much later."""


class Point(NamedTuple):
    auditor: Auditor
    running: frozenset[Running] = frozenset()
    landed: frozenset[int] = frozenset()
    faults: int = 0
    version: int = 0
    approved: bool = False

    @property
    def state(self):
        return self.auditor.state


def key(value):
    if isinstance(value, Auditor):
        value = value.state
    if attrs.has(type(value)):
        names = (field.name for field in attrs.fields(type(value)) if field.name not in IGNORED)
        parts = (getattr(value, n) is None if n in TIMES else getattr(value, n) for n in names)
        return (type(value).__name__, *map(key, parts))
    if isinstance(value, dict | HashTrieMap):
        return frozenset((name, key(item)) for name, item in value.items())
    if isinstance(value, list | tuple | Log):
        return tuple(map(key, value))
    return frozenset(value) if isinstance(value, HashTrieSet) else value


class Search:
    def __init__(self, case):
        self.case, self.transitions = case, 0
        self.status_changes = set()
        self.policies = [self._policy(version) for version in (0, 1)]

    def run(self):
        """Gives the number of states."""
        start = told.Start(told.Time(0, 0), "0", "r", "0" * 24, "agent", "a", "go")
        start = attrs.evolve(start, limits=dict(self.case.limits))
        first = self._observe(Point(Auditor(), faults=self.case.faults), start)
        numbers, queue = {key(first): 0}, deque([(0, first)])
        calm_sources, settled = defaultdict(list), []
        while queue:
            number, point = queue.popleft()
            if point.state.status in FINAL and not point.state.pending:
                settled.append(number)
            for after in filter(None, self._successors(point)):
                known = len(numbers)
                target = numbers.setdefault(key(after), known)
                if target == known:
                    queue.append((target, after))
                if after.faults == point.faults:
                    calm_sources[target].append(number)
        can_settle = set(settled)
        while settled:
            fresh = set(calm_sources[settled.pop()]) - can_settle
            can_settle |= fresh
            settled += fresh
        assert len(can_settle) == len(numbers), "live: some state cannot settle without a fault"
        return len(numbers)

    def _successors(self, point):
        state, at = point.state, told.Time(point.state.now + 60_000, 0)
        faulty = point._replace(faults=point.faults - 1) if point.faults else None
        for attempt in sorted(point.running, key=repr):
            yield from self._endings(point, faulty, attempt, at)
        for id in sorted(state.pending):
            yield from self._decisions(point, faulty, state.pending[id], at)
        claim = told.Claim(at, str(state.fence))
        if state.status in ("ready", "needs_human"):
            yield self._observe(point, claim)
        if state.status == "running":
            yield self._observe(point, told.Wake(at))
        if state.status == "exhausted":
            more = {field: limit + 1 for field, limit in state.root.limits.items()}
            yield self._observe(point, told.Extend(at, more, "ops"))
        if faulty and state.may_retry:
            yield self._observe(faulty, told.Retry(at, "ops"))
        if faulty and state.status not in FINAL:
            yield self._observe(faulty, told.Cancel(at, "ops"))
            yield self._observe(faulty, claim)  # A takeover from a live owner, or a poll.
            yield self._observe(faulty, told.Release(at, state.owner))
            dead = attrs.evolve(claim, dead=frozenset(map(str, range(state.fence))))
            writes = {each.job for each in point.running if each.effect != "read"}
            for landed in sorted({(), *((job,) for job in writes)}):
                crashed = faulty._replace(running=frozenset())
                yield self._observe(self._land(crashed, *landed), dead)
            if "gated" in self.case.tools and state.status != "running":
                yield faulty._replace(version=1 - point.version)

    def _endings(self, point, faulty, attempt, at):
        def end(start, result, *, lands=False, stays=False):
            if start is None:
                return None
            if not stays:
                start = start._replace(running=start.running - {attempt})
            start = self._land(start, attempt.job) if lands and attempt.effect != "read" else start
            used = Amount(steps=1) if isinstance(result, came.Responded) else None
            finished = told.Finished(at, attempt.job, attempt.attempt, result, used)
            is_owner = (start.state.status, start.state.owner) == ("running", attempt.owner)
            report = finished if is_owner else told.Report(at, attempt.owner, finished)
            return self._observe(start, report)

        if attempt.kind is CallModel:
            calls = () if attempt.step else self.case.calls
            yield end(point, came.Responded(ModelResponse("done", calls)))
            yield end(faulty, came.Unavailable("down", False, 0, False))
        elif attempt.kind is CallReconciler:
            yield end(point, came.Returned(1) if attempt.found else came.NotFoundDone())
        else:
            yield end(point, came.Returned(1), lands=True)
            for why in ("retry", "failed", "unsafe"):
                yield end(faulty, came.Refused(why, "no"))
            yield end(faulty, came.Asked(Question("?")))
            yield end(faulty, came.Crashed("no", True), lands=True)
        yield end(faulty, came.Crashed("no", True))
        if attempt.kind is CallTool:
            yield end(faulty, came.Crashed("slow", False), stays=True)

    def _decisions(self, point, faulty, pending, at):
        def decide(start, verdict):
            return start and self._observe(
                start, told.Decide(at, pending.request.id, verdict, "ops")
            )

        if pending.raised.kind == "approval":
            yield decide(point._replace(approved=self.case.twins), verdicts.Approve())
            yield decide(point, verdicts.Deny())
            edits = faulty and faulty._replace(approved=self.case.twins)
            yield decide(edits, verdicts.Approve({"n": 1}))
        elif pending.raised.kind == "question":
            yield decide(point, verdicts.Answer(1))
        else:
            landed = pending.raised.job in point.landed
            yield decide(point, verdicts.Landed(1) if landed else verdicts.NotLanded())

    def _land(self, point, *jobs):
        for job in jobs:
            repeated = job in point.landed and TOOLS[self.case.tools[job - 1]].get("effect") is None
            assert not repeated, f"at-most-once: job {job} landed twice"
            is_twin = self.case.twins and point.landed - {job}
            assert not is_twin or point.approved, f"unrepeated: job {job} landed after its twin"
        return point._replace(landed=point.landed | set(jobs))

    def _observe(self, point, observation):
        before = point.state
        try:
            decision = transition(before, observation, self.policies[point.version])
        except (IllegalEvent, InvariantViolated):
            raise
        except ExAgentError:
            return None
        self.transitions += 1
        if isinstance(observation, told.OwnerObservation):
            check_live(decision.state, computes=False, alarm=decision.alarm)
        auditor = point.auditor.copy()
        for event in decision.events:
            earlier = auditor.state
            auditor.event(event)
            if earlier.nodes and earlier.status != auditor.state.status:
                self.status_changes.add((earlier.status, auditor.state.status))
        auditor.commit([])
        state = auditor.state
        assert state == decision.state, "replay"
        started = set()
        for work in decision.work:
            step = work.step if isinstance(work, CallModel) else 0
            if isinstance(work, CallModel):
                check_pairs(work.messages)
            assert state.jobs[work.job].intent.attempt == work.attempt, "intent-first"
            found = isinstance(work, CallReconciler) and work.job in point.landed
            started.add(
                Running(state.owner, type(work), work.job, work.attempt, work.effect, step, found)
            )
        return point._replace(auditor=auditor, running=point.running | started)

    def _policy(self, version):
        tools = {name: ToolPolicy(contract=f"v{version}", **more) for name, more in TOOLS.items()}
        node = NodePolicy(tools=tools, model=ModelPolicy(name="m"), verifies=self.case.verifies)
        return {("agent", "a"): node}
