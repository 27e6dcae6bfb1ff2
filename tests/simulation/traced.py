from exagent.testing.simulation.bank_world import BankWorld


class TracedWorld(BankWorld):
    """A fixed program, with what happens to it told as the steps of one model."""

    def __init__(self, database, seed):
        self.trace = []
        super().__init__(database, seed)

    def note(self, what, process=None, **facts):
        super().note(what, process, **facts)
        self.trace_step(what, process, **facts)
