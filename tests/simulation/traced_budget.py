"""Three paid calls, with what happens to them told as the steps of `budget.pml`."""

from functools import cache

from exagent import Agent, Budget, Price, ToolCall
from exagent.core.types import events, results
from exagent.specs.spin import Step
from exagent.testing import ScriptedModel
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.random_agents import DOLLAR
from tests.simulation.traced import TracedWorld

DUE, FLYING, OVER = range(3)
JOBS = (1, 2, 3)


@cache
def spender():
    model = ScriptedModel([[ToolCall("paid")] * 3, "done"], price=Price(0, 0))
    paid = bank_tool("paid", 0, effect="read", max_usd=2)
    return Agent("a", model, tools=[paid], on_tool_error="report")


def standing(state, id):
    job = state.jobs.get(id)
    if job is None:
        return OVER if state.job_count > id else DUE
    return OVER if job.done else FLYING if job.intent else DUE


class BudgetWorld(TracedWorld):
    charges = (0, 1, 2)

    def __init__(self, database, seed, dollars):
        super().__init__(database, seed)
        self.trace, self.dollars = [], dollars
        self.bank.behaviours = {"return": 3, "raise": 2, "refuse": 1}

    def begin(self, rt, version):
        dollars = max(1, self.dollars - version)
        return rt.run(spender(), "go", id="r", budget=Budget(usd=dollars))

    def less_budget(self):
        return Budget(usd=self.dice.randint(1, 4))

    def more_budget(self):
        return Budget(usd=self.state.root.limits["usd"] // DOLLAR + 2 if self.state.nodes else 0)

    def trace_step(self, what, process, event=None, before=None, **facts):
        match event:
            case events.Opened():
                self._step("Begin")
            case events.Extended():
                self._step("Extend")
            case events.Limited():
                self._step("Lower")
            case events.Halted():
                self._step("Halt")
            case events.Stopped(status="exhausted"):
                self._step("Exhaust")
            case events.Intent(job=job) if job in JOBS:
                self._step("Admit", job - 1)
            case events.Closed(job=job) if job in JOBS:
                self._step("Close", job - 1)
            case events.Outcome(job=job) if job in JOBS:
                action = "Lose" if results.inconclusive(event.result) else "Settle"
                self.trace.append(
                    Step(action, job - 1, self._view() * 10 + standing(self.state, job))
                )

    def _step(self, action, who=0):
        self.trace.append(Step(action, who, self._view()))

    def _view(self):
        root = self.state.root
        figures = root.limits["usd"], root.spent.picodollars, root.reserved.picodollars
        return int("".join(f"{figure // DOLLAR:02}" for figure in figures))
