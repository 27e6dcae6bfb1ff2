"""Simulated processes. The runtime in them is the real one; only its `Host` is replaced.

Nothing happens by itself. Each call that would go to a thread waits as a `Call` until the test
runs it, and then until the test delivers its answer. Time moves when the test moves it.
"""

import asyncio
import contextvars
import heapq
from dataclasses import dataclass
from typing import Any

from exagent import AsyncRuntime, StoreUnavailable
from exagent.core import Time
from exagent.runtime.host.machine import CURRENT_HOST, Host

EPOCH = 1_800_000_000_000
LEASE = 30


class Clock:
    def __init__(self):
        self.ms = 0

    def __call__(self):
        return EPOCH + self.ms


@dataclass(eq=False)
class Call:
    process: "Process"
    kind: str
    function: Any
    then: Any
    ending: tuple | None = None

    @property
    def appends(self):
        is_append = getattr(getattr(self.function, "func", None), "__name__", "") == "append"
        return self.function.args[0] if is_append else []

    def replies(self):
        answered = self.appends and self.ending[1] is None
        return zip(self.appends, self.ending[0], strict=True) if answered else ()

    def run(self):
        try:
            self.ending = self.function(), None
        except Exception as error:
            self.ending = None, error

    def lose(self):
        """Before `run` this loses the request, and after it the acknowledgement."""
        self.ending = None, StoreUnavailable("lost")

    def answer(self):
        self.process.calls.remove(self)
        self.process.loop.call_soon(self.then, self.ending, context=self.process.context.copy())
        self.process.work()


class Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self.clock, self.timers, self.stirred = clock, [], False
        super().__init__()

    def time(self):
        return self.clock.ms / 1000 + 1e-6

    def call_soon(self, *args, **options):
        self.stirred = True
        return super().call_soon(*args, **options)

    def call_at(self, *args, **options):
        heapq.heappush(self.timers, timer := super().call_at(*args, **options))
        return timer

    def next_timer(self):
        """In milliseconds of the clock."""
        while self.timers and self.timers[0].cancelled():
            heapq.heappop(self.timers)
        return round(self.timers[0].when() * 1000 + 0.49) if self.timers else None

    def run_until_idle(self):
        for _ in range(10_000):
            while self.timers and self.timers[0].when() <= self.time():
                heapq.heappop(self.timers)
            self.call_soon(self.stop)
            self.stirred = False
            self.run_forever()
            if not self.stirred and not (self.timers and self.timers[0].when() <= self.time()):
                return
        raise AssertionError("live: the event loop spins")


class Connection:
    """A process's way to the store. Every call blocks, and a dead process makes none."""

    blocking = True

    def __init__(self, process, store):
        self._process, self._store = process, store

    def enter(self):
        self._process.name = self._store.enter()
        return self._process.name

    def __getattr__(self, name):
        return getattr(self._store, name)


class Process(Host):
    def __init__(self, number, world, **options):
        self.number, self.world, self.name = number, world, None
        self.loop, self.calls, self.beats, self.errors = Loop(world.clock), [], [], []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.frozen = self.dead = False
        self.context = contextvars.Context()
        self.context.run(CURRENT_HOST.set, self)
        connection = Connection(self, world.store)
        self.rt = self.context.run(AsyncRuntime, connection, lease=LEASE, deps=self, **options)

    def time(self):
        # Each process has a monotonic clock of its own.
        return Time(self.world.clock(), self.world.clock.ms + 7_000_000 * (3 - self.number))

    def random(self, size):
        return self.world.ids.randbytes(size)

    def user_thread(self, function, then):
        self._submit(Call(self, "user", function, then))

    def store_thread(self, function, then, seconds=None):
        self._submit(Call(self, "store", function, then))

    def repeat(self, seconds, function):
        self.beats.append(function)

    def start(self, coroutine):
        task = self.loop.create_task(coroutine, context=self.context.copy())
        self.work()
        return task

    def work(self):
        self.loop.run_until_idle()
        assert not self.errors, self.errors

    def beat(self):
        self.beats = [beat for beat in self.beats if beat()]
        self.work()

    def kill(self, with_proof=True):
        """Its threads stop where they are. Python needs its tasks unwound, but none can act.

        A process on another machine leaves no proof of its death.
        """
        self.dead = True
        self.calls.clear()
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_idle()
        self.loop.close()
        if self.name and with_proof:
            self.world.store.leave(self.name)

    def _submit(self, call):
        if not self.dead:
            self.calls.append(call)
            self.world.submitted(call)
