"""Each write of a random agent or tree, under each limit on effects, as the steps of `call.pml`."""

import json

from exagent.core import ToolJob
from exagent.core.types import events, results, verdicts
from exagent.specs.spin import ANY_VIEW, Step
from exagent.testing.simulation.bank import SETTLE
from tests.simulation.traced import TimedTrace

WAITING, FLYING, UNKNOWN, DONE = range(4)
NO_LIMIT = 100_000
ENDINGS = {"return": "Land", "land and raise": "Land", "in transit": "Send", "raise": "Raise"}
ENDINGS |= dict.fromkeys(["refuse", "retry", "ask", "impossible", "unsafe"], "Decline")


def standing(state, id):
    """A job that is closed and has no doubt is gone, though a retry may bring it back."""
    if (job := state.jobs.get(id)) is None:
        return WAITING
    return FLYING if type(job.intent) is events.Intent else UNKNOWN if job.unknown else WAITING


def taken(node):
    return node.spent.effects + node.reserved.effects


class Write(TimedTrace):
    def __init__(self, job, key, payer):
        """`payer` is the node whose budget is followed."""
        super().__init__(0)
        self._job, self._key, self._payer = job, key, payer
        self._digests, self._standing, self._worker = {}, WAITING, None
        self._request = self._shown = None
        self._is_gated = self._is_forced = False
        self.step(0, "Begin", SETTLE * 1000)

    def hear(self, ms, what, process, facts):
        if self._is_forced:
            return
        if what == "event" and self._standing != DONE:
            self._event(ms, process, **facts)
        elif what == "crashed" or facts.get("method") == "leave":
            if process is self._worker:
                self._end(ms, "Crash")
        elif facts.get("key") == self._key:
            self._outside(ms, what, **facts)

    def _outside(self, ms, what, contract=None, args=None, found=None, **_):
        if what == "started":
            self.step(ms, "Start", view=self._digest(contract, args) if contract else ANY_VIEW)
        elif what in ENDINGS:
            self._end(ms, ENDINGS[what])
        elif what in ("arrived", "vanished"):  # It did so while the time was passing.
            self.trace.append(Step("Arrive" if what == "arrived" else "Vanish"))
        elif found is not None and self._standing == UNKNOWN:
            self.step(ms, "Find", view=int(found))

    def _event(self, ms, process, event, before, after):
        if isinstance(event, events.Halted):
            self.step(ms, "Halt")
        if self._request and self._request not in after.pending:
            self._request = None
            if not isinstance(event, events.Decided):
                self.step(ms, "Retract")
        if getattr(event, "job", None) != self._job or isinstance(event, events.Opened):
            return
        self._authority(ms, event, after)
        for action in self._actions(event, before.jobs[self._job]):
            is_done = action in ("Confirm", "Answer")
            self._standing = DONE if is_done else standing(after, self._job)
            self._worker = process if action == "Admit" else self._worker
            self._worker = None if action == "Undo" else self._worker
            self._charge(ms, action, before.nodes[self._payer], after.nodes[self._payer])

    def _authority(self, ms, event, after):
        job = after.jobs.get(self._job)
        match event:
            case events.Checked(problem=None):
                self.step(ms, "Check", self._digest(event.contract, job.args))
                self._gate(ms, event.gated)
            case events.Raised(kind="approval"):
                self._gate(ms, True)
                self._request = event.request
                self._shown = job.checked.contract, after.pending[event.request].request.args
                self.step(ms, "Ask", view=self._digest(*self._shown))
            case events.Decided(verdict=verdicts.Approve(args=None)):
                self.step(ms, "Approve", view=self._digest(*self._shown))
            case events.Decided(verdict=verdicts.Approve()):
                contract, args = self._shown
                self.step(ms, "Edit", self._digest(contract, args | event.verdict.args))
            case events.Decided(verdict=verdicts.Deny()):
                self.step(ms, "Deny")

    def _actions(self, event, job):
        looks = isinstance(job.intent, events.ReconcileIntent) and type(event) is events.Outcome
        match event:
            case events.ReconcileIntent():
                return ["Consult"] * event.trusted
            case events.Intent():
                return ["Admit"]
            case events.Decided(verdict=verdicts.NotLanded(force=force)):
                self._is_forced = force
                return ["Resolve"] * (not force)
            case events.Decided(verdict=verdicts.Landed()):
                return ["Confirm"]
            case events.Decided(verdict=verdicts.Answer()):
                return ["Answer"]
            case events.Outcome(result=result) | events.Late(result=result):
                if isinstance(result, results.Success):
                    return ["Confirm"]
                if looks:
                    is_absent = job.intent.trusted and isinstance(result, results.NotFoundDone)
                    return ["Absent"] * (is_absent and self._standing == UNKNOWN)
                if not results.inconclusive(result):
                    return ["Undo"]
                is_new = isinstance(event, events.Outcome)
                return ["Doubt"] * is_new + ["NoteEnd"] * results.has_ended(result)
        return []

    def _charge(self, ms, action, before, after):
        """The model is first told of the limit, and of what other calls have taken."""
        self.step(ms, "Limit", before.limits.get("effects", NO_LIMIT))
        self.step(ms, "Spend", taken(before))
        self.step(ms, action, view=taken(after) * 10 + self._standing)

    def _gate(self, ms, is_gated):
        if is_gated and not self._is_gated:
            self._is_gated = True
            self.step(ms, "Gate")

    def _end(self, ms, action):
        self._worker = None
        self.step(ms, action)

    def _digest(self, contract, args):
        call = contract, json.dumps(args, sort_keys=True)
        return self._digests.setdefault(call, len(self._digests) + 1)


def call_traces(world):
    writes = {}
    for note in world.notes:
        if isinstance(event := note.facts.get("event"), events.Checked):
            state = note.facts["before"]
            job = state.jobs[event.job]
            if isinstance(job, ToolJob) and job.call.name.startswith("write"):
                for node in state.lineage(state.nodes[job.node]):
                    is_payer = node.parent is None or "effects" in node.limits
                    if is_payer and (job.id, node.id) not in writes:
                        writes[job.id, node.id] = write = Write(job.id, state.key(job), node.id)
        for write in writes.values():
            write.hear(*note)
    return [each.trace for each in writes.values()]
