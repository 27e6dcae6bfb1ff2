"""Checks a journal event by event, and the folded state against the audit's own books."""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from typing import Self

from exagent.core.audit.attempts import Attempts
from exagent.core.audit.budgets import NOTHING, Budgets
from exagent.core.audit.consents import Consent, Quorum, about_to_run
from exagent.core.audit.grants import Grants
from exagent.core.audit.pairs import check_pairs
from exagent.core.audit.signals import Signals
from exagent.core.audit.violations import require
from exagent.core.reduce import reduce
from exagent.core.types import events
from exagent.core.types.events import Event, Intent
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.ledger import Amount
from exagent.core.types.node import AgentNode
from exagent.core.types.state import EMPTY, State
from exagent.core.types.verdicts import Answer, Approve, Deny, Landed, NotLanded

ENDINGS = ("succeeded", "failed", "cancelled")
NODE_BYTES = 2256
"""What the event with which a node fails may take."""
GRANT_BYTES = 256
"""What the event that relinquishes a grant may take."""
CLOSING_BYTES = 2048
"""What an open run must still have free, beside its reserves, to be cancelled."""


class Auditor:
    """Folds a journal, a commit at a time, and checks every step."""

    def __init__(self) -> None:
        self.state = EMPTY
        self._budgets = Budgets()
        self._signals, self._grants = Signals(), Grants()
        self._attempts: dict[int, Attempts] = {}
        self._consents: dict[int, tuple[Consent, ...]] = {}
        """For each job that needs approval: the approvals that it has."""
        self._quorums: dict[int, Quorum] = {}
        self._shown: dict[str, Consent] = {}
        self._expiries: dict[str, int] = {}
        self._paired: dict[int, int] = {}
        """For each agent: how much of its history has been checked."""
        self._ending: str | None = None
        self._is_halted = self._is_sealed = False
        self._now = self._steady = 0
        self._deadline: int | None = None
        self._starts_at = 0

    def copy(self) -> Self:
        """An auditor that can go on with another continuation of the journal."""
        other = copy(self)
        other._budgets, other._attempts = self._budgets.copy(), dict(self._attempts)
        other._consents, other._shown = dict(self._consents), dict(self._shown)
        other._paired, other._signals = dict(self._paired), self._signals.copy()
        other._quorums, other._expiries = dict(self._quorums), dict(self._expiries)
        other._grants = self._grants.copy()
        return other

    def commit(self, batch: Iterable[Event]) -> None:
        for event in batch:
            self.event(event)
        _check_room(
            self.state,
            self._budgets.open_nodes,
            has_grant=self._grants.present is not None,
            is_over=self._ending is not None,
        )
        self._signals.compare(sum(map(len, self.state.signals.values())))
        if self._ending:
            asked = {each.raised.job for each in self.state.pending.values()}
            for id, attempts in self._attempts.items():
                require(not attempts.unknown or id in asked, "final", f"job {id} is not shown")

    def event(self, event: Event) -> None:
        before, self.state = self.state, reduce(self.state, event)
        node: int | None = getattr(event, "node", None)
        if isinstance(event, events.JobEvent):
            node = before.jobs[event.job].node
            self._job_event(before, before.jobs[event.job], event)
        else:
            self._other_event(before, event)
        for book in self._budgets.lineage(node):
            self._budgets.compare(self.state.nodes[book.opened.node])
        if before.lifetime and not isinstance(event, events.Extended):
            require(self.state.byte_limit <= before.byte_limit, "narrowing", "the bytes have risen")
        require(self.state.active_ms == self._budgets.active_ms, "counted-once", "time is wrong")
        require(self._ending in (None, self.state.status), "final", "the run has changed its end")

    def finish(self) -> None:
        """Make the checks that look at every node, which are too slow to make at each commit."""
        nodes = list(self.state.nodes.values())
        open_below = Counter(node.parent for node in nodes if node.status == "open")
        for node in nodes:
            self._budgets.compare(node)
            is_counted = node.open_children == open_below[node.id]
            require(is_counted, "counted-once", f"node {node.id} miscounts its children")

    def _other_event(self, before: State, event: Event) -> None:
        budgets, grants = self._budgets, self._grants
        if isinstance(event, events.GrantEvent | events.Stopped | events.Recovered):
            grants.present = event if isinstance(event, events.Granted) else None
        elif isinstance(event, events.Created | events.Limited):
            grants.accounts |= {*(event.accounts or ())}
        match event:
            case events.Tick(wall, steady):
                self._now = wall
                if steady is not None and steady > self._steady:
                    budgets.pass_time(steady - self._steady)
                    self._steady = steady
            case events.Created():
                budgets.create(event)
                self._deadline, self._starts_at = event.deadline, event.starts_at or 0
            case events.Signalled():
                self._signals.arrive(event, self._now)
            case events.PutBack():
                self._signals.put_back(event.node)
            case events.Claimed() | events.Recovered():
                self._steady = event.steady
                if self._now >= self._starts_at:  # A clock may later be set back.
                    self._starts_at = 0
                budgets.active_ms += getattr(event, "lost_ms", 0)
            case events.Opened():
                budgets.open(event)
                if event.kind == "wait":
                    self._signals.open(event, self._now)
                if event.job is not None and event.source == "argument":
                    self._check_authority(before.jobs[event.job])
            case events.Succeeded() | events.Failed():
                budgets.set_open(event.node, False)
                if (node := self.state.nodes[event.node]).kind == "wait":
                    self._signals.end(node, self._now)
            case events.HandedOff():
                budgets.hand_off(event)
            case events.Extended():
                budgets.extend(event)
            case events.Limited():
                budgets.lower(event)
                if event.deadline is not None:
                    is_later = self._deadline is not None and event.deadline > self._deadline
                    require(not is_later, "narrowing", "the deadline was put off")
                    self._deadline = event.deadline
            case events.Halted():
                self._is_halted = True
            case events.Sealed():
                self._is_sealed = True
            case events.Stopped(status) if status in ENDINGS:
                self._ending = status
            case events.Retried():
                self._retry(before)
            case _:
                pass

    def _job_event(self, before: State, job: Job, event: events.JobEvent) -> None:
        attempts = self._attempts.get(job.id, Attempts())
        match event:
            case Intent():
                is_late = self._deadline is not None and self._now >= self._deadline
                require(not is_late, "final", "an effect was admitted after the deadline")
                self._admit(before, job, event.hold)
                self._grants.admit(event, self._now)
                attempts = attempts.after_intent(event)
                if type(event) is Intent:
                    self._check_authority(job)
                elif isinstance(node := before.nodes[job.node], AgentNode) and job.kind == "model":
                    check_pairs(node.history[self._paired.get(node.id, 0) :])
                    self._paired[node.id] = len(node.history)
            case events.Waited():
                self._budgets.book(job.node, Amount(slots=-1), NOTHING)
                attempts = attempts._replace(is_waiting=True)
            case events.Resumed():
                self._admit(before, job, Amount(slots=1))
                attempts = attempts._replace(is_waiting=False)
            case events.Outcome() if intent := attempts.flying:
                hold = intent.hold._replace(slots=int(not attempts.is_waiting))
                self._charge(job, Amount._make(-each for each in hold), event.cost)
                self._grants.end(job.id, event.cost, self.state.grants)
                attempts = attempts.after_outcome(intent, event)
            case events.Late():
                self._charge(job, NOTHING, event.cost)
                attempts = attempts.after_news(event)
            case events.Checked():
                if event.gated:
                    self._consents.setdefault(job.id, ())
                if event.terms:
                    self._quorums[job.id] = self._quorums.get(job.id, Quorum()).raised_to(
                        event.terms
                    )
            case events.Served():
                require(attempts == Attempts(), "at-most-once", f"job {job.id} was also attempted")
                attempts = attempts._replace(has_landed=True)
            case events.Replaced():
                is_new = attempts == Attempts() and not self._consents.get(job.id)
                require(is_new, "approved", f"job {job.id} was replaced after it was approved")
            case events.Voted():
                self._check_time(event.request)
                self._consents[job.id] += (self._shown[event.request]._replace(by=event.by),)
            case events.Raised(kind="approval") if isinstance(job, ToolJob):
                self._consents.setdefault(job.id, ())
                shown = self.state.pending[event.request].request.args
                self._shown[event.request] = Consent(about_to_run(job)[0], shown)
                if event.expires_at is not None:
                    self._expiries[event.request] = event.expires_at
            case events.Decided() if not (raised := before.pending[event.request].raised).disputed:
                attempts = self._decide(job, attempts, event, raised.kind)
            case _:
                pass
        self._attempts[job.id] = attempts

    def _decide(self, job: Job, attempts: Attempts, event: events.Decided, kind: str) -> Attempts:
        match event.verdict:
            case Approve(edit) if isinstance(job, ToolJob):
                self._check_time(event.request)
                consent = self._shown[event.request]
                if edit is not None and not event.deep:  # Format 1 edits the call as it is now.
                    consent = Consent(*about_to_run(job))
                self._consents[job.id] += (
                    consent._replace(edit=edit, is_deep=bool(event.deep), by=event.by),
                )
            case Deny():
                is_due = self._now >= self._expiries.get(event.request, self._now + 1)
                require(is_due or not event.expired, "not-early", "a request expired too soon")
                self._consents[job.id] = ()
            case Answer() if kind == "question" and isinstance(job, ToolJob):
                return attempts.after_ruling(Landed(None))
            case Landed() | NotLanded():
                return attempts.after_ruling(event.verdict)
            case _:
                pass
        return attempts

    def _check_time(self, request: str) -> None:
        is_open = self._now < self._expiries.get(request, self._now + 1)
        require(is_open, "approved", "a request was approved after it had expired")

    def _admit(self, before: State, job: Job, hold: Amount) -> None:
        require(not (self._is_halted or self._ending), "final", "an effect came after a halt")
        require(not self._starts_at, "not-early", "an effect came before the run's start")
        for book in self._budgets.lineage(before.nodes[job.node].parent):
            id = book.opened.node
            require(not before.nodes[id].draining, "final", f"node {id} admitted while it drained")
        self._budgets.admit(job.node, hold)

    def _charge(self, job: Job, held: Amount, cost: Amount) -> None:
        require(min(cost) >= 0, "no-invention", f"job {job.id} has had a refund")
        self._budgets.book(job.node, held, cost)

    def _check_authority(self, job: Job) -> None:
        if not isinstance(job, ToolJob):
            return
        rulings = self._budgets.rulings(job.node, tool := job.call.name)
        require("deny" not in rulings, "narrowing", f"{tool} ran though it is denied")
        if "ask" in rulings or job.id in self._consents:
            call = about_to_run(job)
            consents = [each for each in self._consents.get(job.id, ()) if each.covers(*call)]
            is_covered = self._quorums.get(job.id, Quorum()).is_met_by(consents)
            require(is_covered, "approved", f"{tool} ran unapproved")

    def _retry(self, before: State) -> None:
        is_allowed = self._ending == "failed" and not (self._is_halted or self._is_sealed)
        require(is_allowed, "final", "a retry reopened a run that had ended for good")
        self._ending = None
        self._paired.clear()  # Histories have been rewound.
        for id, node in before.nodes.items():
            later = self.state.nodes[id]
            self._budgets.set_open(id, later.status == "open")
            self._budgets.compare(later)
            if (node.kind, node.reason, later.status) == ("wait", "timeout", "open"):
                self._signals.begin_again(id, self._now)
            is_kept = (later.status, later.output) == (node.status, node.output)
            require(is_kept or node.status == "failed", "final", f"a retry reopened node {id}")
        for id, attempts in self._attempts.items():
            doubts = self.state.jobs[id].doubts if id in self.state.jobs else ()
            is_kept = {each.attempt for each in attempts.unknown} <= {d.attempt for d in doubts}
            require(is_kept, "no-invention", f"a retry forgot that job {id} is unknown")


def check_live(state: State, *, computes: bool, alarm: int | None) -> None:
    """Check `live` of an owner that has made its decisions, and now waits."""
    sleeps = alarm is not None and (
        alarm != state.deadline or (state.agenda and state.agenda.sleepers)
    )
    is_moving = state.nodes[0].reserved.slots or computes or sleeps
    require(is_moving or state.status != "running", "live", "nothing is in flight, due or awaited")


def _check_room(state: State, open_nodes: int, *, has_grant: bool, is_over: bool) -> None:
    """Check `closable`, between two commits."""
    jobs = list(state.jobs.values())
    for job in jobs:
        has_slot = job.waiting or not job.intent or job.reserved_bytes > state.slot
        require(has_slot, "closable", f"job {job.id} has no room for its result")
    for_nodes = state.reserved_bytes - sum(job.reserved_bytes for job in jobs)
    for_nodes -= GRANT_BYTES * has_grant
    require(for_nodes == NODE_BYTES * open_nodes, "closable", "the reserves are wrong")
    needed = state.bytes + state.reserved_bytes + (0 if is_over else CLOSING_BYTES)
    require(needed <= state.byte_limit, "closable", f"closing needs {needed} bytes")
