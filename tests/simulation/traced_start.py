"""Each attempt at a tool or a reconciler in any world, told as the steps of `start.pml`."""

from exagent.core.types import events
from exagent.testing.simulation.process import EPOCH, LEASE
from tests.simulation.traced import TimedTrace

REPLIES = {
    "stored": {"replayed": "Replay"},
    "acknowledged": {"committed": "Hear", "replayed": "Hear"},
}


class Attempt(TimedTrace):
    def __init__(self, note):
        super().__init__(note.ms)
        self._process, self._intent = note.process, note.facts["event"]
        state = note.facts["after"]
        self._owner, self._commit, self._looking = state.owner, None, None
        self._is_open, self._is_deposed = True, False
        self.step(note.ms, "Commit", LEASE * 1000)
        if state.deadline:
            self.step(note.ms, "Deadline", max(0, state.deadline - EPOCH - note.ms))

    def start(self, ms):
        self.step(ms, "Start")
        self._is_open = False

    def hear(self, note):
        """Returns whether more can happen to the attempt."""
        ms, what, process, facts = note
        is_own = process is self._process
        if not self._is_open:
            return False
        if what == "event":
            self._event(ms, facts["event"], is_own)
        elif is_own and (what == "crashed" or facts.get("method") == "leave"):
            self._withdraw(ms)
        elif facts.get("method") == "declare_dead" and facts["args"][0] == self._process.name:
            if facts["result"] and facts["result"].dead_at:
                self._withdraw(ms)
        elif is_own and facts.get("method") == "renew" and facts["call"]:
            self._look(ms, **facts)
        elif is_own and what == "answered" and facts["call"] is self._looking:
            self.step(ms, "Hear")
        elif is_own and "reply" in facts:
            self._commit = self._commit or facts["append"].commit
            if facts["append"].commit == self._commit and facts["reply"] in REPLIES[what]:
                self.step(ms, REPLIES[what][facts["reply"]])
        return True

    def _event(self, ms, event, is_own):
        match event:
            case events.Halted():
                self.step(ms, "Cancel")
            case events.Recovered() if not self._is_deposed:
                self._is_deposed = True
                self.step(ms, "TakeOver")
            case events.Outcome() | events.Late() if is_own:
                if (event.job, event.attempt) == (self._intent.job, self._intent.attempt):
                    self._withdraw(ms)

    def _look(self, ms, args, result, call, **_):
        for lease, revision in zip(args[0], result, strict=True):
            if lease.owner == self._owner and call.kind == "user":
                self.step(ms, "LookOnThread", view=int(revision is None))
            elif lease.owner == self._owner:
                self._looking = call
                self.step(ms, "Look", view=int(revision is None))

    def _withdraw(self, ms):
        self.step(ms, "Withdraw")
        self._is_open = False


def start_traces(world):
    """A call belongs to the latest intent that its process has committed under its key."""
    attempts, latest, waiting = [], {}, []
    for note in world.notes:
        waiting = [each for each in waiting if each.hear(note)]
        if isinstance(event := note.facts.get("event"), events.Intent):
            state = note.facts["after"]
            if (job := state.jobs[event.job]).kind != "model":
                latest[note.process, state.key(job)] = attempt = Attempt(note)
                attempts.append(attempt)
                waiting.append(attempt)
        elif note.what == "called" and note.facts["key"]:
            latest[note.process, note.facts["key"]].start(note.ms)
    return [each.trace for each in attempts]
