"""Checks the invariants from outside the runtime: at the store, and at the tools."""

from collections import Counter

from exagent import _native
from exagent.core import MOVES, Auditor, view
from exagent.core.encoding import codec
from exagent.core.read.invariants import check_pairs
from exagent.core.types import events, results
from exagent.journal.audit import audit_record
from exagent.primitives import CLAIM, OWNER
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.registry import DefinitionRegistry
from exagent.values.errors import InvariantViolated
from exagent.values.stream import ModelReplied, ToolFinished


def label(event):
    """A name for the branch that an event went down."""
    match event:
        case events.Outcome() | events.Late():
            ended = getattr(event.result, "ended", None)
            suffix = {None: "", True: " ended", False: " running"}[ended]
            return f"{type(event).__name__} {type(event.result).__name__}{suffix}"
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


def role_of(append):
    return append.commit[4]


def events_of(append):
    return codec.decode(append.commit[37:-32])


class Witness:
    def __init__(self, world, key):
        self.world, self.key = world, key
        self._auditor, self.commits = Auditor(), []
        self.states = [self._auditor.state]
        self._owner = None
        self._intents, self._invocations = Counter(), Counter()
        self.approved, self._contracts = [], {}
        self._violations = []
        self._emitter = StreamEmitter()

    @property
    def state(self):
        return self._auditor.state

    def executed(self, call):
        assert not (call.appends and call.ending[1]), call.ending
        for append, reply in call.replies():
            self.world.reached[f"reply {reply}"] += 1
            if reply == "committed":
                self._committed(call.process, append)
            elif reply == "replayed":
                assert self.commits[append.revision - 1] == append.commit, "sequence"
            else:
                assert append.commit not in self.commits, "sequence: a stored commit was refused"
            self.world.note("stored", call.process, append=append, reply=reply)

    def require(self, holds, violation):
        """For code that the runtime calls, where a failed `assert` passes for a tool's error."""
        if not holds:
            self._violations.append(violation)

    def invoked(self, ctx, contract=None, args=None):
        """A tool or a reconciler has been called. Gated tools say what with."""
        self._count_invocation(ctx.deps, ctx.idempotency_key)
        self.require(ctx.deps.name not in self.world.declared, "silent: it was declared dead")
        self.require(
            not contract or (ctx.idempotency_key, contract, args) in self.approved, "approved"
        )

    def model_invoked(self, process, request):
        self._count_invocation(process, "model")
        try:
            check_pairs(self.state, request.messages)
        except InvariantViolated as violation:
            self.require(False, str(violation))

    def _count_invocation(self, *identity):
        self._invocations[identity] += 1
        self.require(self._invocations[identity] <= self._intents[identity], "intent-first")

    def contract_shown(self, request):
        return self._contracts.get(request.id)

    def was_returned(self, run):
        shown = map(DefinitionRegistry(()).view, reversed(self.states[1:]))
        assert run in shown, "replay"

    def check(self):
        assert not self._violations, self._violations[0]
        (head,) = self.world.store.heads([self.key])
        assert (head.revision if head else 0) == len(self.commits), "sequence"
        self.world.check_for_dead_ends(filter(None, [head]))
        for process in self.world.processes:
            for lease in process.rt._engine._leases.held_leases.values():
                record = lease.notify.__self__.record
                assert record.state == self.states[record.revision], "replay"

    def finish(self):
        head, commits = self.world.store.read(self.key)
        assert commits == self.commits, "sequence"
        assert _native.verify(_native.origin(head.listing.lifetime), commits)[0] == head.tip
        assert audit_record(self.world.store, self.key) == self.state, "replay"
        self._emitter.feed.end()
        told = list(self._emitter.feed)
        for node in view(self.state).nodes:
            check_pairs(self.state, node.messages)
            own = [each for each in told if each.path == node.path]
            said = [e.response for e in own if isinstance(e, ModelReplied)]
            finished = [e.result for e in own if isinstance(e, ToolFinished)]
            if node.parent is None and node.kind == "agent":
                assert said == [each for each in node.messages if each.role == "assistant"]
                # A retry takes back the results that a failure gave to calls.
                kept = [
                    each
                    for each in finished
                    if not self.state.retries or each.status == "succeeded"
                ]
                assert all(finished.count(each) == node.messages.count(each) for each in kept)

    def _committed(self, process, append):
        assert append.revision == len(self.commits) + 1, "sequence"
        writer = process, append.commit[25:33]
        if role_of(append) == CLAIM:
            self._owner = writer
        batch = events_of(append)
        if role_of(append) == OWNER or any(isinstance(each, events.Intent) for each in batch):
            assert writer == self._owner, "one-owner"
        self.commits.append(append.commit)
        for event in batch:
            self.world.reached[label(event)] += 1
            self._account(process, event)
            before = self.state
            self._auditor.event(event)
            self._check_move(before, event)
            self.world.note("event", process, event=event, before=before)
        self._auditor.commit([])
        self._emitter.committed(self.states[-1], batch, self.state)
        self.states.append(self.state)
        assert sum(map(len, self.commits)) <= self.state.bytes <= self.state.byte_limit, "closable"

    def _check_move(self, before, event):
        """An event takes its job only where the table of phases says that it can."""
        id = getattr(event, "job", None)
        if isinstance(event, events.Succeeded | events.Failed):
            node = before.nodes[event.node]
            id = node.job if node.key is None else None
        if id not in before.jobs:
            return
        was = before.jobs[id].phase
        now = self.state.jobs[id].phase if id in self.state.jobs else "done"
        request = before.pending.get(event.request) if type(event) is events.Decided else None
        is_dispute = getattr(request.raised if request else event, "disputed", None)
        if type(event) in MOVES[was] and not is_dispute:
            assert now in MOVES[was][type(event)], f"phases: {was} went to {now} on {event}"
            self.world.reached[f"phase {was} {type(event).__name__} {now}"] += 1

    def _account(self, process, event):
        state, bank = self.state, self.world.bank
        if isinstance(event, events.Raised) and event.kind == "approval":
            self._contracts[event.request] = state.jobs[event.job].checked.contract
        elif isinstance(event, events.Intent):
            job = state.jobs[event.job]
            self._intents[process, "model" if job.kind == "model" else state.key(job)] += 1
        elif isinstance(event, events.Outcome | events.Late):
            job, result = state.jobs[event.job], event.result
            if isinstance(result, results.Returned):
                assert result.value.partition(":")[0] in bank.values, "no-invention"
            if isinstance(result, results.Lost) and result.ended:
                owner = (
                    job.started_by
                    if isinstance(event, events.Outcome)
                    else job.doubt(event.attempt).owner
                )
                alive = [each.name for each in self.world.processes]
                assert owner.partition("/")[0] not in alive, (
                    "no-invention: a living owner was taken for dead"
                )
            if isinstance(event, events.Outcome) and isinstance(result, results.Lost):
                held = job.intent.hold._replace(slots=0, unknown=event.cost.unknown)
                assert event.cost == held, "no-invention: a lost attempt was refunded"
