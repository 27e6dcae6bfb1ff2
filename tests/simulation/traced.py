"""What the modules that tell a simulation as the steps of a model have in common."""

from exagent.specs.spin import Step
from exagent.testing.simulation.bank_world import BankWorld


class TracedWorld(BankWorld):
    """A fixed program, with what happens to it told as the steps of one model."""

    def __init__(self, database, seed, funds=()):
        self.trace = []
        super().__init__(database, seed, funds)

    def note(self, what, process=None, **facts):
        super().note(what, process, **facts)
        self.trace_step(what, process, **facts)


class TimedTrace:
    """The trace of a model that has a clock. A `Tick` goes before each step that comes later."""

    def __init__(self, ms):
        self.trace, self._ms = [], ms

    def step(self, ms, action, argument=0, view=0):
        if ms > self._ms:
            self.trace.append(Step("Tick", ms - self._ms))
            self._ms = ms
        self.trace.append(Step(action, argument, view))
