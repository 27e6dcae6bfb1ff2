"""One gated call, with what happens to it told as the steps of `approval.pml`."""

from functools import cache

from exagent.core.types import events, verdicts
from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.world import OPERATOR
from tests.simulation.traced import TracedWorld

WAITING, ADMITTED, OVER = range(3)


@cache
def gated(version):
    return bank_tool("gated", version, reconciled=True, approval=True)


def version_of(contract):
    return {gated(version).policy.contract: version + 1 for version in (0, 1)}[contract]


def digest(contract, args):
    return version_of(contract) * 2 + (args == {"cents": 1})


def standing(state):
    job = state.jobs.get(0)
    if job is None or job.done:
        return OVER if state.nodes else WAITING
    attempting = job.intent and not isinstance(job.intent, events.ReconcileIntent)
    return ADMITTED if attempting or job.unknown else WAITING


class ApprovalWorld(TracedWorld):
    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.trace, self._digests = [], {}
        self.bank.behaviours = {"return": 1, "raise": 4}

    def begin(self, rt, version):
        return rt.call(gated(version), id="r")

    def trace_step(self, what, process, **facts):
        if what == "crashed" and process.number != OPERATOR:
            version = (
                self.versions[process.number] if facts["version"] is None else facts["version"]
            )
            self.trace.append(Step("Deploy", process.number, version + 1))
        elif what == "started":
            self.trace.append(
                Step("Invoke", process.number, digest(facts["contract"], facts["args"]))
            )
        elif what == "looked" and (request := facts["request"]).kind == "approval":
            self.trace.append(
                Step("Look", 0, digest(self.starts.contracts[request.id], request.args))
            )
        elif what == "event":
            self._event(process.number, facts["event"], facts["before"])

    def _event(self, number, event, before):
        was, now = standing(before), standing(self.state)
        match event:
            case events.Checked():
                self.trace.append(Step("Check", number, self._view()))
            case events.Raised(kind="approval"):
                job = self.state.jobs[0]
                self._digests[event.digest] = digest(job.checked.contract, job.args)
                self.trace.append(Step("Ask", number, self._view()))
            case events.Retracted():
                self.trace.append(Step("Retract", number, self._view()))
            case events.Decided(verdict=verdicts.Approve()):
                edits = before.jobs[0].args != self.state.jobs[0].args
                self.trace.append(Step("Edit" if edits else "Approve", 0, self._view()))
            case events.Decided(verdict=verdicts.Deny()):
                self.trace.append(Step("Deny", 0, now))
            case _ if was != now == ADMITTED:
                self.trace.append(Step("Admit", number, self._view()))
            case _ if was != now:
                self.trace.append(
                    Step("End", 0, now) if now == OVER else Step("Undo", 0, self._view())
                )

    def _view(self):
        state = self.state
        job = state.jobs[0]
        raised = state.pending[job.request].raised if job.request else None
        request = self._digests[raised.digest] if raised and raised.digest else 0
        approvals = {self._digests[each.digest] + bool(each.edited) for each in job.approvals}
        checked = version_of(job.checked.contract) if job.checked else 0
        edited = job.args == {"cents": 1}
        return int(f"{standing(state)}{checked}{edited:d}{request}", 8) * 64 + sum(
            1 << n for n in approvals
        )
