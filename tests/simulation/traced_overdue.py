"""A call that may time out and a write after it, told as the steps of `overdue.pml`."""

from collections import Counter
from functools import cache

from exagent import Agent, ToolCall
from exagent.core.types import events, results
from exagent.specs.spin import Step
from exagent.testing import ScriptedModel
from exagent.testing.simulation.bank import TIMEOUT
from exagent.testing.simulation.bank_world import bank_tool
from tests.simulation.traced import TracedWorld

FIRST, SECOND, OVER = range(3)
OPEN = 1
"""The job of the idempotent call. That of the write is 2."""


@cache
def porter():
    tools = [bank_tool("open", 0, effect="idempotent"), bank_tool("lock", 0)]
    return Agent("a", ScriptedModel([[ToolCall("open"), ToolCall("lock")], "done"]), tools=tools)


class OverdueWorld(TracedWorld):
    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.trace, self.bank.behaviours = [], {"return": 1}
        self._turn, self._overdue, self._running = FIRST, {}, Counter()

    def begin(self, rt, version):
        return rt.run(porter(), "go", id="r")

    def calls(self):
        """Until the faults are over, the first thread to start is stuck."""
        calls = super().calls()
        threads = [call for call in calls if call.kind != "store"]
        stuck = threads[:1] if self._running.total() and not self.is_calm else []
        return [call for call in calls if call not in stuck]

    @property
    def more_moves(self):
        return [(10, (self.wait, TIMEOUT + 1))]

    def trace_step(self, what, process, event=None, before=None, key="", **facts):
        if what in ("started", "return") and key.endswith(f"-{OPEN}"):
            self._running[process] += 1 if what == "started" else -1
        elif what == "crashed":
            del self._running[process]
        elif event and self._turn != OVER:
            self._event(process, event, before)

    def _event(self, process, event, before):
        match event:
            case events.Outcome(job=1, result=results.Crashed(ended=False)):
                self._overdue[event.attempt] = process
                self._step("TimeOut")
            case events.Intent(job=1):
                self._step("Try")
            case events.Outcome(job=1):
                self._step("Settle")
            case events.Late(job=1) if self._overdue.pop(event.attempt, None):
                self.trace.append(Step("Finish"))
                self._step("Hear")
            case events.Decided(job=1):
                one = before.pending[event.request].raised.disputed
                for attempt in [each for each in self._overdue if one in (None, each)]:
                    del self._overdue[attempt]
                    self._step("Waive")
            case events.Intent(job=2):
                is_overtaking = any(self._running[each] for each in self._overdue.values())
                self.witness.require(not is_overtaking, "ordered")
                self._end("Admit")
            case events.Halted():
                self._end("End")
        job = self.state.jobs.get(OPEN)
        if self._turn == FIRST and job and job.done:
            self._turn = SECOND
            self._step("Succeed")

    def _step(self, action):
        job = self.state.jobs.get(OPEN)
        is_flying = bool(job and job.intent)
        self.trace.append(Step(action, 0, int(f"{self._turn}{len(self._overdue)}{is_flying:d}")))

    def _end(self, action):
        self._turn = OVER
        self.trace.append(Step(action, 0, OVER))
