"""Three writes under a cap, with what happens to them told as the steps of `repeat.pml`."""

import asyncio
from functools import cache

from exagent import Agent, Context, ModelResponse, ToolCall, current_context, tool, workflow
from exagent.adapters import ModelInfo, ModelSteps, ToolStep
from exagent.core.types import events, verdicts
from exagent.specs.spin import Step
from exagent.testing import ScriptedModel
from exagent.testing.simulation.bank import TIMEOUT
from tests.simulation.traced import TracedWorld

CAP = 1
WAITING, FLYING, UNKNOWN = range(3)


def is_over_the_cap(ctx):
    return ctx.deps.stage.bank.landed.total() >= CAP


@cache
def payer(second, third):
    @tool(approval=is_over_the_cap, timeout=TIMEOUT)
    async def pay(ctx: Context, cents: int):
        return await ctx.deps.stage.bank.attempt(ctx, "write")

    a, b, c = (ToolCall("pay", {"cents": cents}) for cents in (1, second, third))
    return Agent("a", ScriptedModel([[a, b], c, "done"]), tools=[pay])


@cache
def looping_payer(second, third):
    """The same, under a loop that is not an agent's."""
    schema = {"properties": {"cents": {}}}
    step = ToolStep("pay", schema=schema, approval=is_over_the_cap, timeout=TIMEOUT)

    async def pay(args):
        return await (ctx := current_context()).deps.stage.bank.attempt(ctx, "write")

    async def send(request):
        return ModelResponse()

    @workflow
    async def loop(ctx: Context, prompt: str):
        for response in ([1, second], [third]):
            await ModelSteps(ctx).request("a", ModelInfo("model"), [prompt], send)
            await asyncio.gather(*(step.call(ctx, pay, {"cents": each}) for each in response))
        return ctx.deps.stage.bank.value()

    return loop


class RepeatWorld(TracedWorld):
    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.args = (1, 1 + seed % 2, 1 + seed // 2 % 2)
        self._payer, self._jobs = (
            (looping_payer, (3, 4, 7)) if seed // 4 % 2 else (payer, (1, 2, 4))
        )
        self.trace = [Step("Begin", 0, self.args[1] * 10 + self.args[2])]
        self.bank.behaviours = {"return": 4, "raise": 1, "land and raise": 1}
        self._turn, self._standing, self._previous = 0, WAITING, 0
        self._approved, self._latest = {}, None

    def begin(self, rt, version):
        return rt.run(self._payer(*self.args[1:]), "go", id="r")

    def decide(self, how="approve"):
        super().decide("stop" if how in ("deny", "stop") else "approve")

    def trace_step(self, what, process, event=None, before=None, key=None, **facts):
        if what in ("return", "land and raise"):
            self._land(int(key.rpartition("-")[2]))
        if self._turn == len(self._jobs):
            return
        if what in ("return", "land and raise"):
            self.trace.append(Step("Land", 0, self.bank.landed.total() + 1))
        elif isinstance(event, events.Halted) or getattr(event, "problem", None):
            self._turn = len(self._jobs)
            self.trace.append(Step("End"))
        elif isinstance(event, events.Claimed | events.Recovered):
            self._step("Stop")
        elif getattr(event, "job", None) in self._jobs:
            self._of_call(event, before.jobs[event.job], self.state.jobs.get(event.job))

    def _land(self, job):
        """The same properties as the model's, judged from outside."""
        args, approved = self.args[self._jobs.index(job)], self._approved.get(job)
        self.witness.require(approved or self.bank.landed.total() < CAP, "judged")
        self.witness.require(args != self._latest or approved == 2, "unrepeated")
        self._latest = args

    def _of_call(self, event, was, now):
        call = self._jobs.index(event.job)
        match event:
            case events.Checked():
                self.trace.append(Step("Weigh", call, int(now.gated)))
            case events.Raised(repeats=True):
                self._step("Insist")
            case events.Decided(verdict=verdicts.Approve()):
                self._approved[event.job] = 1 + now.approvals[-1].repeats
                self.trace.append(Step("Approve", call, self._approved[event.job]))
            case events.Decided(verdict=verdicts.Deny()):
                pass  # The halt follows.
            case events.Closed():
                self._turn += 1
                self._step("Skip")
            case _ if not was.done and (now is None or now.done):
                self._turn, self._standing, self._previous = call + 1, WAITING, self.args[call]
                self._step("Succeed")
            case _ if call == self._turn:
                standing = FLYING if now.intent else UNKNOWN if now.unknown else WAITING
                if standing != self._standing:
                    self._standing = standing
                    self._step(("Undo", "Admit", "Doubt")[standing])

    def _step(self, action):
        self.trace.append(Step(action, 0, int(f"{self._turn}{self._standing}{self._previous}")))
