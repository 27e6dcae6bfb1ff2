"""One write, with what happens to it told as the steps of `write.pml`.

Nothing here knows the protocol. It names each thing that is seen at the store or at the tool, and
says what the real state looks like afterwards, in the model's terms.
"""

from functools import cache, reduce

from exagent.core import ToolJob, fold
from exagent.core.types import events, results
from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.story import events_of
from exagent.values.messages import ToolCall
from tests.simulation.traced import TracedWorld

NOBODY = 7
STATUSES = {"ready": 1, "running": 2, "uncertain": 3, "succeeded": 4, "failed": 4, "cancelled": 4}
THREAD = {
    "started": ["Start"],
    "return": ["Land", "Return"],
    "land and raise": ["Land", "Raise"],
    "raise": ["Raise"],
    "in transit": ["Send"],
    "refuse": ["Decline"],
}


@cache
def write(reconciled):
    return bank_tool("write", 0, reconciled=reconciled)


def view(state, holder):
    """The digits of the model's VIEW. A finished job leaves the state with its last doubt."""
    job = state.jobs.get(0) or ToolJob(id=0, node=0, call=ToolCall("write"), done=True)
    doubt, looks = next(iter(job.doubts), None), isinstance(job.intent, events.ReconcileIntent)
    succeeded = state.root.status == "succeeded" or (
        job.result and job.result.status == "succeeded"
    )
    digits = [
        holder,
        STATUSES[state.status],
        bool(state.halt or state.sealed),
        2 if looks else job.intent is not None,
        1 if succeeded else 3 if job.done else 2 * isinstance(job.last, results.Refused),
        doubt is not None and (1 if doubt.resolution == "open" else 2),
        doubt is not None and doubt.ended_at is not None,
        state.pending[job.request].after_end + 1 if job.request else 0,
    ]
    return reduce(lambda number, digit: number * 8 + digit, digits) * 2 + (
        looks and job.intent.trusted
    )


def decisions(batch):
    starts = [n for n, event in enumerate(batch) if isinstance(event, events.Tick)]
    return [batch[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]


def action_of(decision, before, guest):
    tick, event = decision[:2]
    match event:
        case events.Created() | events.Claimed() | events.Recovered():
            return "Claim"
        case events.Halted() | events.Sealed():
            return "Cancel"
        case events.Retried():
            return "Retry"
        case events.Succeeded():
            return "Wake"
        case events.Decided():
            return "Resolve"
        case events.Late(result=results.Lost()):
            return "OwnersDied"
        case _ if guest and tick.steady is not None:
            return "Release"
        case events.Outcome() if isinstance(before.jobs[0].intent, events.ReconcileIntent):
            return "ReportLook" if guest else "FinishLook"
        case events.Outcome(result=results.Crashed(ended=False)):
            return "ReportTimeOut" if guest else "TimeOut"
        case events.Outcome() | events.Late():
            return "Report" if guest else "Finish"
    raise AssertionError(f"no step of the model begins with {event}")


class WriteWorld(TracedWorld):
    retries = 2

    def __init__(self, database, seed, reconciled):
        super().__init__(database, seed)
        self.tool, self.trace = write(reconciled), []
        self.bank.behaviours = {name: 1 for name in THREAD if name != "started"}
        self._posted, self._awaited, self._tickets, self._holders = {}, {}, {}, {}

    def begin(self, rt, version):
        return rt.call(self.tool, id="r")

    def trace_step(self, what, process, **facts):
        number = process.number if process else 0
        if append := facts.get("append"):
            self._at_store(what, number, append, facts.get("reply"))
        elif what in THREAD:
            self.trace += [Step(action, number) for action in THREAD[what]]
        elif what in ("left", "crashed"):
            self._awaited.pop(number, None)
            self.trace.append(Step("Leave" if what == "left" else "Crash", number))
        elif what in ("arrived", "vanished"):
            self.trace.append(Step("Arrive" if what == "arrived" else "Vanish"))
        elif what == "looked":
            self.trace.append(Step("Look", 0, int(facts["finding"])))
        elif what == "started looking":
            self._tickets[number] = facts["ticket"]
            self.trace.append(Step("StartLook", number))
        elif what == "found" and facts["ticket"] is self._tickets.get(number):
            found = facts["found"]
            self.trace += [] if found is None else [Step("Find", number, int(found))]

    def _at_store(self, what, number, append, reply):
        commit, states = append.commit, self.witness.states
        if not append.lease_ms:
            if what == "stored" and reply == "committed":
                self._decide(number, append, states[append.revision - 1], guest=True)
        elif what == "sent":
            # A decision on an outdated state is left out. If it were committed all the same, the
            # model would have no draft to commit, and would reject the trace.
            if commit not in self._posted and append.revision == len(states):
                self._posted[commit] = self._decide(number, append, states[-1], guest=False)
                self._awaited[number] = commit
            self._posted.setdefault(commit, None)
        elif what == "stored" and reply == "committed":
            if any(isinstance(each, events.ReconcileIntent) for each in events_of(append)):
                self._tickets.pop(number, None)
            self.trace.append(Step("Commit", number, self._posted[commit]))
        elif self._posted[commit] is not None:
            self._answer(what, number, append, reply)

    def _answer(self, what, number, append, reply):
        awaited = self._awaited.get(number) == append.commit
        is_stored = append.commit in self.witness.commits
        if what == "stored" and reply == "replayed":
            self.trace.append(Step("Replay", number))
        elif what == "lost_request" or (what == "stored" and reply == "yield"):
            self.trace.append(Step("LoseRequest", number))
        elif what == "stored":
            # A takeover that loses to a renewal of the lease is one that was never sent.
            gone = [Step("Leave", number), Step("LoseRequest", number)]
            self.trace += gone if reply == "owned" else [Step("Refuse", number)]
            self._posted[append.commit] = None
        elif awaited and is_stored and what == "lost_ack":
            self.trace.append(Step("LoseAck", number))
        elif awaited and reply in ("committed", "replayed"):
            self.trace.append(Step("Acknowledge", number))

    def _decide(self, number, append, state, guest):
        self._holders[self.processes[number].name] = number
        for decision in decisions(events_of(append)):
            action = action_of(decision, state, guest)
            state = fold(state, decision)
            shown = view(state, self._holders.get(state.owner.partition("/")[0], NOBODY))
            who = 0 if action in ("Cancel", "Retry", "Resolve", "OwnersDied") else number
            self.trace.append(Step(action, who, shown))
        return shown
