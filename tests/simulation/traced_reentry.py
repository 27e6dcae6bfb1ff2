"""A tool whose child's input keeps changing, told as the steps of `reentry.pml`."""

from exagent import Context, Pipeline, tool
from exagent.core.types import events, results
from exagent.specs.spin import Step
from exagent.testing.simulation.bank import TIMEOUT
from exagent.testing.simulation.random_trees import step_tool
from tests.simulation.traced import TracedWorld

IDLE, INSIDE, DIVERGED, OVER = range(4)
CHILD = Pipeline("child", [step_tool(name, 0, False) for name in ("write", "idempotent_gated")])


@tool(effect="read", timeout=TIMEOUT, version=0)
async def parent(ctx: Context):
    world = ctx.deps.stage
    world.stamp += not world.is_calm and world.dice.random() < 0.5
    return await ctx.run(CHILD, world.stamp)


class ReentryWorld(TracedWorld):
    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.trace, self.stamp, self.bank.behaviours = [], 0, {"return": 1}
        self._tool, self._child, self._written = IDLE, None, False
        self._allowed, self._writes = 1, set()

    def begin(self, rt, version):
        return rt.call(parent, id="r")

    def trace_step(self, what, process, event=None, key=None, **facts):
        if what == "started" and not facts:  # Only the gated step says what it was called with.
            self._writes.add(key)
            self.witness.require(len(self._writes) <= self._allowed, "unrepeated")
        if event and self._tool != OVER:
            self._event(event)

    def _event(self, event):
        match event:
            case events.Halted() | events.Succeeded(node=0) | events.Failed(node=0):
                self._tool = OVER
                self.trace.append(Step("End", 0, OVER))
                return
            case events.Intent(job=0):
                self._step("Enter", INSIDE)
            case events.Opened(job=0):
                self._child, self._written = event.node, False
                self._step("Open", INSIDE)
            case events.Outcome(job=0, result=results.Diverged()):
                self._step("Diverge", DIVERGED)
            case events.Outcome(job=0):
                self._step("Leave", IDLE)
            case events.Claimed(retry=True) if self._tool == DIVERGED:
                self._step("Forget", IDLE)
            case events.Decided(job=0) if event.verdict.value == "same":
                self._step("Same", IDLE)
            case events.Decided(job=0):
                self._child, self._written, self._allowed = None, False, self._allowed + 1
                self._step("New", IDLE)
        if self._child and not self._written and self.state.nodes[self._child].has_written:
            self._written = True
            self.trace.append(Step("Write", 0, 1))

    def _step(self, action, tool):
        self._tool = tool
        self.trace.append(Step(action, 0, tool * 10 + self._written))
