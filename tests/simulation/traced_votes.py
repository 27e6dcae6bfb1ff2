"""One call under an approval policy, with what happens told as the steps of `votes.pml`."""

from functools import cache

from exagent.core.rules.authority import approvers_of
from exagent.core.types import events, verdicts
from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import POLICY, bank_tool
from tests.simulation.traced import TracedWorld

UNCHECKED, IDLE, ASKING, OVER = range(4)
CENTS = [5, 1, 9]
PEOPLE = ["annlee", "bob", "cy", "zed"]


@cache
def gated():
    return bank_tool("gated", 0, approval=POLICY)


class VotesWorld(TracedWorld):
    def __init__(self, database, seed):
        super().__init__(database, seed)
        self._is_over = False

    def begin(self, rt, version):
        return rt.call(gated(), id="r")

    def approve(self, request, by, edit):
        super().approve(request, by, edit and {"cents": self.dice.choice(CENTS)})

    def trace_step(self, what, process, **facts):
        if what != "event" or self._is_over:
            return
        event, before = facts["event"], facts["before"]
        if isinstance(event, events.Voted | events.Decided):
            self._decided(event, before)
        elif isinstance(event, events.Halted) or getattr(event, "problem", None):
            self._end("Cancel", 0, OVER)  # A policy that has run out of time ends the call too.
        elif isinstance(event, events.Checked | events.Raised):
            self._step("Check" if isinstance(event, events.Checked) else "Ask", 0, self._view())
        elif isinstance(event, events.Intent):
            self._end("Admit", 0, len(approvers_of(self.state, self.state.jobs[0])))

    def _decided(self, event, before):
        """Each person looks at the request just before deciding it."""
        if self.state.now >= before.pending[event.request].raised.expires_at:
            self._step("Pass", 0, 0)
        if getattr(event, "expired", False):
            self._end("Expire", 0, OVER)
            return
        name = event.by.lower().replace(" ", "")
        person = PEOPLE.index(name) if name in PEOPLE else 3
        self._step("Look", person, self._view(before))
        if isinstance(event, events.Voted):
            self._step("Vote", person, self._view())
        elif isinstance(event.verdict, verdicts.Deny):
            self._end("Deny", person, OVER)
        elif (job := self.state.jobs[0]).checked:
            self._step("Approve", person, self._view())
        else:
            self._step("Edit", 10 * person + CENTS.index(job.args["cents"]), self._view())

    def _view(self, state=None):
        job = (state := state or self.state).jobs[0]
        phase = ASKING if job.request else IDLE if job.checked else UNCHECKED
        votes = len(approvers_of(state, job) if job.checked else job.approvals)
        return int(f"{phase}{CENTS.index(job.args['cents'])}{job.terms.approvers}{votes}")

    def _step(self, *step):
        self.trace.append(Step(*step))

    def _end(self, *step):
        self._step(*step)
        self._is_over = True
