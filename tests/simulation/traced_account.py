"""Paid calls beside rival runs, with what happens told as the steps of `account.pml`."""

from functools import cache
from itertools import count

from exagent.core.multi_run import account
from exagent.core.types import events
from exagent.definitions.flows import Parallel
from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.funds import DOLLAR, Fund
from tests.simulation.traced import TracedWorld

NAME = "first"
"""The account that is followed. A grant of it is undone when the second refuses."""


@cache
def branches():
    paid = bank_tool("paid", 0, as_step=True, effect="read", max_usd=2)
    return Parallel("fan", dict.fromkeys("abcd", paid), concurrency=2, on_error="collect")


class AccountWorld(TracedWorld):
    charges = (0, 1, 2)

    def __init__(self, database, seed):
        self._account = account.AccountState()
        self._places, self._open, self._runs = {}, {}, {}
        first = Fund(NAME, {"usd": [3, 7, 60][seed % 3]}, "minute" if seed % 2 else None)
        super().__init__(database, seed, [first, Fund("second", {"usd": 5 + 50 * (seed % 5)})])

    def begin(self, rt, version):
        return rt.run(branches(), "go", id="r", accounts=self.funds.of_runs)

    def trace_step(self, what, process, **facts):
        if what == "account" and facts["name"] == NAME:
            self._account = account.fold(self._account, [facts["change"]])
            self._of_account(facts["change"])
        elif what == "drawing":
            self._runs[facts["after"].lifetime] = facts["after"]
            self._of_run(facts["change"], facts["before"], facts["after"])

    def _of_account(self, event):
        state = self._account
        # The model has whole dollars, and nothing can use the odd cents of a share.
        odd = sum(each.held.get("usd", 0) % DOLLAR for each in state.all_holdings())
        taken = (state.spent.get("usd", 0) + state.reserved.get("usd", 0) - odd) // DOLLAR
        match event:
            case account.AccountSet():
                self.trace.append(Step("Set", event.limits["usd"] // DOLLAR, taken))
            case account.PeriodBegan():
                self.trace.append(Step("Period", 0, taken))
            case account.Reserved():
                self._reserved(event, taken)
            case account.Settled(grant, _, spent, held) if held:
                self._step("Shrink", grant, (spent.get("usd", 0) + held["usd"]) // DOLLAR, taken)
            case account.Settled(grant):
                self._step("Undo" if self._open.pop(grant, None) else "Close", grant, 0, taken)

    def _reserved(self, event, taken):
        """A grant's place is free again when neither the account nor its run has a use for it."""
        held = {each.grant for each in self._account.all_holdings()} | self._open.keys()
        held |= {
            job.drawn[0] for run in self._runs.values() for job in run.jobs.values() if job.drawn
        }
        self._places = {grant: place for grant, place in self._places.items() if grant in held}
        self._places[event.grant] = next(n for n in count() if n not in self._places.values())
        self._step("Reserve", event.grant, event.share["usd"] // DOLLAR, taken)
        run = self._runs[event.lifetime]
        if (run.fence, run.status) == (event.fence, "running"):
            self._open[event.grant] = event.lifetime
        else:
            self._step("Leave", event.grant, 0, 0)

    def _of_run(self, event, before, after):
        def close(action, grants):
            for grant in grants:
                del self._open[grant]
                self._step(action, grant, 0, taken(grant))

        def taken(grant):
            return (
                sum(each.picodollars for each in after.grants.get(grant, {}).get(NAME, ()))
                // DOLLAR
            )

        match event:
            case events.Granted() | events.Relinquished() | events.Declined():
                close("Relinquish", [before.grant.id] if before.grant else [])
                if after.grant:
                    self._step("Record", event.id, 0, event.shares[NAME]["usd"] // DOLLAR)
            case events.Stopped() | events.Recovered():
                own = [grant for grant, run in self._open.items() if run == after.lifetime]
                close("Leave" if isinstance(event, events.Stopped) else "TakeOver", own)
            case events.Intent():
                self._step("Admit", after.grant.id, 0, taken(after.grant.id))
            case events.Outcome():
                grant = before.jobs[event.job].drawn[0]
                self._step("End", grant, event.cost.picodollars // DOLLAR, taken(grant))

    def _step(self, action, grant, amount, view):
        self.trace.append(Step(action, 1000 * self._places[grant] + amount, view))
