"""A workflow that races a signal against a sleep, told as the steps of `waits.pml`."""

import asyncio

from exagent import Context, workflow
from exagent.core.types import events, results
from exagent.specs.spin import Step
from exagent.testing.simulation.process import LEASE
from tests.simulation.traced import TracedWorld

READY, RUNNING, WAITING, OVER = range(4)
SIGNAL, SLEEP = RACER, SLEEPER = 1, 2
NEXT = 3


@workflow
async def race(ctx: Context):
    tasks = [asyncio.create_task(each) for each in (ctx.wait_for("go"), ctx.sleep(2 * LEASE))]
    (won,), (lost,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    lost.cancel()
    ctx.deps.stage.note("told", ctx.deps, winner=tasks.index(won) + 1, saw=ctx.now())
    ctx.deps.stage.read = [won.result(), await ctx.wait_for("go")]
    return ctx.deps.stage.bank.value()


class WaitsWorld(TracedWorld):
    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.read, self._arrivals, self._told = None, [], set()
        self._status, self._owner, self._is_due = READY, None, False

    def begin(self, rt, version):
        return rt.run(race, None, id="r")

    def work(self, number):
        self.serve(number, race)

    def signal(self):
        id = self.dice.choice("01")
        self.operate(lambda rt: rt.signal("r", "go", id, id=id))

    def settle(self):
        super().settle()
        sleep = self.state.nodes.get(SLEEPER)
        for place, id, at in self._arrivals:  # Only now is it known which came early.
            is_early = sleep is None or at <= sleep.until
            self.trace[place] = self.trace[place]._replace(argument=id + 2 * is_early)
        if self.state.status == "succeeded":
            read = [int(each) for each in self.read if each]
            assert read == [id for _, id, _ in self._arrivals][: len(read)], "delivered-once"

    def trace_step(self, what, process, event=None, winner=None, saw=None, **facts):
        if what == "told":
            self._told.add((winner, saw))
            self.witness.require(len(self._told) == 1, "same-winner")
            if process is self._owner and self._status == RUNNING and self.state.jobs[0].intent:
                self.trace.append(Step("Tell", 0, winner))
        elif event and self._status != OVER:
            self._event(process, event)

    def _event(self, process, event):
        match event:
            case events.Halted() | events.Outcome(result=results.Returned()):
                self._status = OVER
                self.trace.append(Step("End", 0, OVER))
            case events.Signalled():
                self._pass_if(lambda until: self.state.now > until)
                self._arrivals.append((len(self.trace), int(event.id), self.state.now))
                self._step("Send")
            case events.Stopped("ready") if self._status == WAITING:
                self._status = READY
                self.trace[-1] = self.trace[-1]._replace(view=self._view())
            case events.Claimed() | events.Recovered():
                if self._status == RUNNING:
                    self._step("Leave", READY)
                self._owner = process
                self._step("Claim", RUNNING)
            case events.Stopped(status) if self._status == RUNNING:
                self._step(*("Stop", WAITING) if status == "waiting" else ("Leave", READY))
            case events.Outcome(result=results.NotStarted()) if self._status == RUNNING:
                self._step("Leave", READY)
                self._step("Claim", RUNNING)
            case events.Intent():
                self._step("Enter")
            case events.Opened(node=node) if node > RACER:
                self._step("Await" if node == NEXT else "Race")
                for signal in self._arrivals if node == SLEEPER else ():
                    self._pass_if(lambda until, at=signal[2]: at > until)
            case events.Succeeded(node=node):
                self._pass_if(lambda until: node == SLEEPER and self.state.now >= until)
                self._step({RACER: "Take", SLEEPER: "Ring", NEXT: "TakeNext"}[node])
            case events.Failed() | events.PutBack():
                self._step("GiveUp")

    def _pass_if(self, has_passed):
        sleep = self.state.nodes.get(SLEEPER)
        if sleep and not self._is_due and has_passed(sleep.until):
            self._is_due = True
            self.trace.append(Step("Pass"))

    def _step(self, action, run=None):
        self._status = self._status if run is None else run
        self.trace.append(Step(action, 0, self._view()))

    def _view(self):
        view = self._status
        for node in map(self.state.nodes.get, (RACER, SLEEPER, NEXT)):
            view = 10 * view + (
                ["open", "succeeded", "failed"].index(node.status) + 1 if node else 0
            )
        return 10 * view + len(self.state.signals.get("go", ()))
