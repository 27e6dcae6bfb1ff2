"""A write beside a branch that fails, told as the steps of `retry.pml`."""

from functools import cache

from exagent import Context, Parallel, ToolFailed, tool
from exagent.core.types import events
from exagent.runtime.host.machine import invoke
from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import bank_tool
from tests.simulation.traced import TracedWorld

DUE, FLYING, UNKNOWN, DONE = range(4)
RUN = {"failed": 1, "succeeded": 2, "cancelled": 2}
ENDINGS = {"failed": "Fail", "succeeded": "Succeed", "cancelled": "Cancel"}


@tool(effect="read", version=0)
async def other(ctx: Context, input: object):
    world = ctx.deps.stage
    world.starts.invoked(ctx)
    if await invoke(world.dice.random) < 0.7 and not world.is_calm:
        raise ToolFailed("no")
    return world.bank.value()


@cache
def fan(reconciled):
    return Parallel("fan", [bank_tool("write", 0, reconciled=reconciled, as_step=True), other])


def standing(state):
    """Of the write, which is the first job and the first child."""
    if (node := state.nodes.get(1)) is None:
        return DUE
    job = state.jobs.get(0) or (node.rewind and node.rewind.jobs.get(0))
    if node.status == "succeeded" or job.found or (job.result and job.result.status == "succeeded"):
        return DONE
    return UNKNOWN if job.unknown else FLYING if type(job.intent) is events.Intent else DUE


class RetryWorld(TracedWorld):
    retries = 3

    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.trace, self.root = [], fan(reconciled=seed % 2)
        self.bank.behaviours = {"return": 2, "land and raise": 3, "raise": 3, "refuse": 1}

    def begin(self, rt, version):
        return rt.run(self.root, "go", id="r")

    def trace_step(self, what, process, event=None, before=None, **facts):
        if what in ("return", "land and raise"):
            self.trace.append(Step("Land"))
        elif isinstance(event, events.Retried):
            self._step("Retry")
        elif isinstance(event, events.Sealed):
            self._step("Seal")
        elif isinstance(event, events.Stopped) and event.status in ENDINGS:
            self._step(ENDINGS[event.status])
        elif event and (was := standing(before)) != standing(self.state):
            self._step({DUE: "Admit", FLYING: "Record", UNKNOWN: "Learn"}[was])

    def _step(self, action):
        state = self.state
        view = f"{RUN.get(state.status, 0)}{state.sealed is not None:d}{standing(state)}"
        self.trace.append(Step(action, 0, int(view)))
