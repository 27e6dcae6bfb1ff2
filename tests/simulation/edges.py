"""One write, held up on its way to its call or its reconciler until a threshold, give or take."""

from contextlib import closing
from datetime import timedelta
from itertools import product

from exagent.testing.simulation.bank import SETTLE, TIMEOUT
from exagent.testing.simulation.bank_world import BankWorld, bank_tool
from exagent.testing.simulation.machines import with_story
from exagent.testing.simulation.process import LEASE
from exagent.testing.simulation.stage import IN_MEMORY, THRESHOLDS_MS

TOOLS = {
    kind: bank_tool("write", 0, reconciled=True, is_sync=kind == "sync")
    for kind in ("async", "sync")
}
PLACES = ["before the answer", "after a lost answer", "within a second look", 0, 1, 2]
"""A number is how many passes the event loop makes after the answer."""
NEWS = ["none", "cancel", "cancel and a jam", "takeover", "deadline"]
DEADLINE_MS = 50


class OneWrite(BankWorld):
    def __init__(self, kind, deadline_ms=None):
        super().__init__(IN_MEMORY, 0)
        self._tool, self.bank.behaviours = TOOLS[kind], {"return": 1}
        self._deadline = deadline_ms and timedelta(milliseconds=deadline_ms)

    def begin(self, rt, version):
        return rt.call(self._tool, id="r", deadline=self._deadline)

    def commit_the_intent(self):
        """Its answer is then the only call that waits."""
        self.drive(0)
        while not self.witness.commits or not self.state.jobs[0].intent:
            self.step(0, whole=False)

    def times_of(self, what):
        return [note.ms for note in self.notes if note.what == what]


def held_up(kind, place, ms, news, how="frozen", threads_first=False):
    """The owner halts for `ms` somewhere between its intent and its call, and the news comes."""
    world = OneWrite(kind, DEADLINE_MS if news == "deadline" else None)
    with closing(world), with_story(world):
        world.commit_the_intent()
        if place == "after a lost answer":
            world.step(0, "lost_ack")
        if place == "within a second look":
            world.wait(0.2)
            world.step(0)
            world.step(0, whole=False)
        if place in (0, 1, 2):
            world.stall(0, place, how)
        else:
            world.freeze(0, how)
        if news.startswith("cancel"):
            world.cancel()
            world.flush()
        world.wait(ms / 1000)
        if news == "takeover":
            world.drive(1)
            world.flush()
        if news.endswith("jam"):
            world.jam(0)
        world.thaw(0, threads_first)
        world.run_dry()
        world.settle()
    return world


def all_held_up(kind, place):
    orders = (False, True) if (kind, place) == ("sync", 2) else (False,)  # Its thread is waiting.
    for news, offset, *how in product(NEWS, (-1, 0, 1), ("frozen", "asleep"), orders):
        for threshold in [DEADLINE_MS] if news == "deadline" else THRESHOLDS_MS:
            yield held_up(kind, place, threshold + offset, news, *how)


def in_transit(runs_for, offset_ms):
    """The write lands as late as it may, and an owner comes when `settle` has about passed."""
    with closing(world := OneWrite("async")), with_story(world):
        world.bank.behaviours = {"in transit": 1}
        world.dice.choice, world.dice.random = lambda each: each[-1], lambda: 0.5
        world.commit_the_intent()
        world.flush()
        for seconds in runs_for:  # So its timeout is recorded while it still runs.
            world.wait(seconds)
            world.flush()
        while world.calls():
            world.step(0)
        world.bank.behaviours = {"return": 1}
        for ms in (SETTLE * 1000 + offset_ms, LEASE * 1000):
            world.wait(ms / 1000)
            world.drive(1)
            world.run_dry()
        world.settle()
    return world


def all_in_transit():
    lengths = [0], [TIMEOUT + 1], [TIMEOUT + SETTLE + 2], [TIMEOUT + 1, SETTLE + 1]
    for runs_for, offset_ms in product(lengths, (-500, -1, 0, 1)):
        yield in_transit(runs_for, offset_ms)
