"""A fail-fast fan, with what happens to it told as the steps of `tree.pml`."""

from functools import cache

from exagent import Budget, Parallel
from exagent.core.types import events, results
from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.random_agents import DOLLAR
from tests.simulation.traced_budget import BudgetWorld

UNOPENED, DUE, FLYING, RETURNED, SUCCEEDED, FAILED, CANCELLED = range(7)


@cache
def fan():
    paid = bank_tool("paid", 0, as_step=True, effect="read", max_usd=2)
    return Parallel("fan", dict.fromkeys("123", paid), concurrency=2)


def standing(state, id):
    node = state.nodes.get(id)
    if node is None:
        return UNOPENED
    if node.status != "open":
        return (
            SUCCEEDED
            if node.status == "succeeded"
            else CANCELLED
            if node.reason == "cancelled"
            else FAILED
        )
    (job,) = state.batch(node)
    return (
        FLYING
        if job.intent
        else RETURNED
        if job.result and job.result.status == "succeeded"
        else DUE
    )


class FanWorld(BudgetWorld):
    retries = 2

    def less_budget(self):
        """Lowering is in the model of the budget."""

    def begin(self, rt, version):
        return rt.run(fan(), "go", id="r", budget=Budget(usd=self.dollars))

    def trace_step(self, what, process, event=None, before=None, **facts):
        match event:
            case events.Opened(node=0):
                self._step("Begin")
            case events.Opened(node=node):
                self._step("Open", node - 1)
            case events.Intent(job=job):
                self._step("Admit", before.jobs[job].node - 1)
            case events.Outcome(job=job, result=result):
                self._step(
                    "Lose" if results.inconclusive(result) else "Settle", before.jobs[job].node - 1
                )
            case events.Succeeded(node=0):
                self.trace.append(Step("End", 0, 0))
            case events.Failed(node=0):
                self.trace.append(Step("End", 0, int(event.detail[len("paid[")])))
            case events.Succeeded(node=node):
                self._step("Succeed", node - 1)
            case events.Failed(node=node):
                self._step("Cancel" if event.reason == "cancelled" else "Fail", node - 1)
            case events.Retried():
                self._step("Retry")
            case events.Draining():
                self._step("Drain")
            case events.Extended() | events.Halted() | events.Stopped(status="exhausted"):
                super().trace_step(what, process, event, before)

    def _view(self):
        state = self.state
        root, branches = state.root, "".join(str(standing(state, id)) for id in (1, 2, 3))
        limit, spent, held = (
            n // DOLLAR
            for n in (root.limits["usd"], root.spent.picodollars, root.reserved.picodollars)
        )
        return int(f"{limit}{spent:02}{held}{branches}")
