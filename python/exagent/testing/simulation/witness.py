"""Checks the invariants from outside the runtime: at the store, and in each owner's memory."""

from collections.abc import Sequence
from typing import Any

from exagent import _native
from exagent.core import MOVES, Auditor, Event, State, view
from exagent.core.audit.auditor import check_live
from exagent.core.audit.pairs import check_pairs
from exagent.core.types import events, results
from exagent.journal.audit import audit_record
from exagent.journal.store import Append, Head, Key, Lease, Reply
from exagent.primitives import CLAIM, OWNER
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.registry import DefinitionRegistry
from exagent.testing.simulation.process import Process
from exagent.testing.simulation.stage import Stage
from exagent.testing.simulation.story import events_of
from exagent.values.runs import Run, process_of
from exagent.values.stream import ModelReplied, ToolFinished


def label(event: Event) -> str:
    """A name for the branch that an event went down."""
    match event:
        case events.Outcome(result=results.Suspended(overtaken=True)):
            return "Outcome overtaken"
        case events.HandedOff(messages=list()):
            return "HandedOff filtered"
        case events.Guarding():
            return f"Guarding {event.subject}"
        case events.Failed(reason="exhausted"):
            return "Failed exhausted"
        case events.Outcome() | events.Late():
            ended = getattr(event.result, "ended", None)
            suffix = {None: "", True: " ended", False: " running"}[ended]
            return f"{type(event).__name__} {type(event.result).__name__}{suffix}"
        case events.Decided(expired=True):
            return "Expired"
        case events.Decided():
            return f"Decided {type(event.verdict).__name__}"
        case events.Stopped():
            return f"Stopped {event.status} {event.reason or ''}".strip()
        case events.Raised():
            return "Raised disputed" if event.disputed else f"Raised {event.kind}"
        case events.Closed():
            return f"Closed {event.status}"
        case events.ReconcileIntent():
            return f"Reconcile {'trusted' if event.trusted else 'untrusted'}"
        case _:
            return type(event).__name__


class Witness:
    """Keeps its own copy of one run's commits and lease, and holds the store to them."""

    def __init__(self, stage: Stage, key: Key) -> None:
        self._stage, self._key = stage, key
        self._auditor, self._emitter = Auditor(), StreamEmitter()
        self.commits: list[bytes] = []
        self.states = [self._auditor.state]
        """The state at each revision."""
        self._claimant: tuple[Process, bytes] | None = None
        self.lease_end = 0
        """Until when the store has promised the run to its owner, on the stage's clock."""
        self._left: set[str] = set()
        self._violations: list[str] = []

    @property
    def state(self) -> State:
        return self._auditor.state

    def require(self, holds: object, violation: str) -> None:
        """For code that the runtime calls, where a failed `assert` would pass for an error."""
        if not holds:
            self._violations.append(violation)

    def stored(self, process: Process, append: Append, reply: Reply) -> None:
        if reply == "committed":
            self._committed(process, append)
        elif reply == "replayed":
            assert append.commit in self.commits, "sequence: a new commit was taken for a replay"
        else:
            assert append.commit not in self.commits, "sequence: a stored commit was refused"

    def asked(self, method: str, args: Sequence[Any], result: Any) -> None:
        """A process has had this answer from the store."""
        if method == "renew":
            for lease, revision in zip(args[0], result, strict=True):
                if lease.key == self._key:
                    self._renewed(lease, revision)
        elif method == "read" and args[0] == self._key:
            wanted = self.commits[args[1] :] if self.commits else None
            self.require((result and result[1]) == wanted, "sequence: a read was not up to date")
        elif method == "leave":
            self._left.add(args[0])

    def was_returned(self, run: Run[Any]) -> None:
        shown = map(DefinitionRegistry(()).view, reversed(self.states[1:]))
        assert any(each.nodes == run.nodes and each.pending == run.pending for each in shown), (
            "replay"
        )

    def check(self) -> Head | None:
        assert not self._violations, self._violations[0]
        (head,) = self._stage.store.heads([self._key])
        assert (head.revision if head else 0) == len(self.commits), "sequence: the head is wrong"
        if head and self.state.status == "running":
            lease_end = head.lease_until - self._stage.store_clock() + self._stage.ms
            assert lease_end == self.lease_end, "one-owner: the stored lease is not the one given"
        self._stage.check_for_dead_ends(filter(None, [head]))
        for owner in (each for process in self._stage.processes for each in process.owners):
            if owner.record.key != self._key:
                continue
            state = owner.record.state
            assert state == self.states[owner.record.revision], "replay"
            if owner.phase == "idle":
                computes = bool(owner._computing) or owner._child_waits.owes_an_answer
                check_live(state, computes=computes, alarm=owner._alarm)
        return head

    def finish(self) -> None:
        found = self._stage.store.read(self._key)
        assert found, "sequence: the run is gone"
        head, commits = found
        assert commits == self.commits, "sequence: the commits have changed"
        assert _native.verify(_native.origin(head.listing.lifetime), commits)[0] == head.tip
        assert audit_record(self._stage.store, self._key) == self.state, "replay"
        for node in view(self.state).nodes if self.state.is_over else ():
            check_pairs(node.messages)
        self._check_stream()

    def _check_stream(self) -> None:
        """A stream of the whole run says what the root's history does."""
        self._emitter.feed.end()
        root = view(self.state).nodes[0]
        told = [each for each in self._emitter.feed if getattr(each, "path", None) == root.path]
        if root.kind == "agent" and self.state.status in ("succeeded", "failed", "cancelled"):
            said = [each.response for each in told if isinstance(each, ModelReplied)]
            node = self.state.agent(0)
            replies = [each for each in root.messages[node.imported :] if each.role == "assistant"]
            if node.hooked.answers:  # It leaves out the answers that were not accepted.
                remaining = iter(replies)
                assert all(each in remaining for each in said), "replay"
                return
            assert said == replies, "replay"
            finished = [each.result for each in told if isinstance(each, ToolFinished)]
            # A retry takes back the results that a failure gave to calls.
            kept = [r for r in finished if not self.state.retries or r.status == "succeeded"]
            assert all(finished.count(r) == root.messages.count(r) for r in kept), "replay"

    def _renewed(self, lease: Lease, revision: int | None) -> None:
        is_owner = (self.state.status, self.state.owner) == ("running", lease.owner)
        expected = len(self.commits) if is_owner else None
        self.require(revision == expected, f"one-owner: renew gave {revision}, not {expected}")
        self.lease_end = self._stage.ms + lease.lease_ms if is_owner else self.lease_end

    def _committed(self, process: Process, append: Append) -> None:
        assert append.revision == len(self.commits) + 1, "sequence: a revision was used twice"
        role, writer, batch = append.commit[4], (process, append.commit[25:33]), events_of(append)
        if role == CLAIM:
            is_free = self.state.status != "running" or self._stage.ms >= self.lease_end
            assert is_free or not self._is_alive(self.state.owner), "one-owner: a lease was broken"
            self._claimant = writer
        if role == OWNER or any(isinstance(each, events.Intent) for each in batch):
            assert writer == self._claimant, "one-owner: a deposed owner has committed"
        if append.lease_ms:
            self.lease_end = self._stage.ms + append.lease_ms
        self.commits.append(append.commit)
        for event in batch:
            self._stage.reached[label(event)] += 1
            before = self.state
            self._auditor.event(event)
            self._check_move(before, event)
            self._check_death(before, event)
            self._stage.note("event", process, event=event, before=before, after=self.state)
        self._auditor.commit([])
        self._emitter.committed(self.states[-1], batch, self.state)
        self.states.append(self.state)
        assert sum(map(len, self.commits)) <= self.state.bytes <= self.state.byte_limit, "closable"

    def _is_alive(self, owner: str) -> bool:
        alive = {each.name for each in self._stage.processes if not each.is_dead} - self._left
        return process_of(owner) in alive

    def _check_death(self, before: State, event: Event) -> None:
        if isinstance(event, events.Outcome | events.Late) and event.result == results.Lost(True):
            job = before.jobs[event.job]
            owner = doubt.owner if (doubt := job.doubt(event.attempt)) else job.started_by
            assert not self._is_alive(owner), "no-invention: a living owner was taken for dead"

    def _check_move(self, before: State, event: Event) -> None:
        """An event takes its job only where the table of phases says that it can."""
        id = getattr(event, "job", None)
        if isinstance(event, events.Succeeded | events.Failed):
            node = before.nodes[event.node]
            id = node.job if node.key is None else None
        if id is None or id not in before.jobs:
            return
        was = before.jobs[id].phase
        now = self.state.jobs[id].phase if id in self.state.jobs else "done"
        request = before.pending.get(event.request) if type(event) is events.Decided else None
        is_dispute = getattr(request.raised if request else event, "disputed", None)
        if type(event) in MOVES[was] and not is_dispute:
            assert now in MOVES[was][type(event)], f"phases: {was} went to {now} on {event}"
            self._stage.reached[f"phase {was} {type(event).__name__} {now}"] += 1
