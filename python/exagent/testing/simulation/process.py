"""Simulated processes. The runtime in them is the real one; only its `Host` is replaced.

Nothing happens by itself. Each call that would go to a thread waits as a `Call` until the test
runs it, and then until the test delivers its answer. Time moves when the test moves it.
"""

import asyncio
import contextvars
import heapq
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from attrs import define

from exagent.async_runtime import AsyncRuntime
from exagent.core import Time
from exagent.journal.store import Append, Reply, Store
from exagent.runtime.host.machine import CURRENT_HOST, Host, on_thread
from exagent.runtime.host.threads import Ending, Then
from exagent.runtime.ownership.owner import Owner
from exagent.values.errors import StoreBusy, StoreError, StoreUnavailable

if TYPE_CHECKING:
    from exagent.testing.simulation.stage import Stage

EPOCH = 1_800_000_000_000
LEASE = 30

Halt: TypeAlias = Literal["frozen", "asleep"]
"""Nothing runs in a process that is halted. While it is asleep, its monotonic clock stands too."""


@define(eq=False)
class Call:
    """A function that a process has given to a thread."""

    process: "Process"
    kind: Literal["store", "user"]
    function: Callable[[], Any]
    then: Then
    submitted_at: int
    ending: Ending | None = None
    is_stuck: bool = False

    @property
    def appends(self) -> list[Append]:
        function = self.function
        if isinstance(function, partial) and getattr(function.func, "__name__", "") == "append":
            return list(function.args[0])
        return []

    @property
    def error(self) -> BaseException | None:
        return self.ending[1] if self.ending else None

    def replies(self) -> Iterable[tuple[Append, Reply]]:
        if self.appends and self.ending and not self.error:
            return zip(self.appends, self.ending[0], strict=True)
        return ()

    def run(self) -> None:
        self.process.doing = self
        try:
            self.ending = self.function(), None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            self.ending = None, error
        finally:
            self.process.doing = None

    def lose(self) -> None:
        """Before `run` this loses the request, and after it the acknowledgement."""
        self.ending = None, StoreUnavailable("lost")

    def answer(self) -> None:
        """The process sees the answer when its loop next runs."""
        self.process.calls.remove(self)
        context = self.process.context.copy()
        self.process.loop.call_soon(self.then, cast(Ending, self.ending), context=context)


class Loop(asyncio.SelectorEventLoop):
    """An event loop on a process's simulated clock, which runs only when it is told to."""

    def __init__(self, process: "Process") -> None:
        self._process, self._is_stirred = process, False
        self._timers: list[asyncio.TimerHandle] = []
        super().__init__()

    def time(self) -> float:
        return self._process.awake_ms / 1000 + 1e-6

    def call_soon(self, *args: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self._is_stirred = True
        return super().call_soon(*args, **options)

    def call_at(self, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        heapq.heappush(self._timers, timer := super().call_at(*args, **options))
        return timer

    def run_in_executor(self, _: Any, function: Any, *args: Any) -> Any:  # type: ignore[override]
        return self.create_task(on_thread(self._process.user_thread, partial(function, *args)))

    def ms_to_next_timer(self) -> int | None:
        while self._timers and self._timers[0].cancelled():
            heapq.heappop(self._timers)
        if not self._timers:
            return None
        return max(1, round(self._timers[0].when() * 1000 + 0.49) - self._process.awake_ms)

    def run_one_pass(self) -> bool:
        """Returns whether there is more to run."""
        while self._has_due_timer():
            heapq.heappop(self._timers)
        self.call_soon(self.stop)
        self._is_stirred = False
        self.run_forever()
        return self._is_stirred or self._has_due_timer()

    def run_until_idle(self) -> None:
        if all(self.run_one_pass() for _ in range(10_000)):
            raise AssertionError("live: the event loop spins")

    def _has_due_timer(self) -> bool:
        return bool(self._timers) and self._timers[0].when() <= self.time()


class Connection:
    """A process's way to the store. Every call blocks, and the stage hears of each."""

    blocking = True

    def __init__(self, process: "Process", store: Store) -> None:
        self._process, self._store, self.pubsub = process, store, store.pubsub

    def __getattr__(self, name: str) -> Any:
        process, method = self._process, getattr(self._store, name)

        def call(*args: Any, **options: Any) -> Any:
            if process.is_dead:
                raise StoreError("This process has been killed.")
            if process.jammed and name in ("renew", "announce"):
                process.jammed -= 1
                raise StoreBusy("locked")
            result = method(*args, **options)
            process.name = result if name == "enter" else process.name
            facts = {"method": name, "args": args, "result": result, "call": process.doing}
            process.stage.note("asked", process, **facts)
            return result

        return call


class Process(Host):
    """One runtime, with an event loop, a monotonic clock and a connection of its own."""

    def __init__(self, number: int, stage: "Stage", **options: Any) -> None:
        """The options are those of the runtime. By default, tools get this process as `deps`."""
        self.number, self.stage, self.store = number, stage, stage.connect()
        self.name: str | None = None
        self.calls: list[Call] = []
        self.doing: Call | None = None
        self.halt: Halt | None = None
        self.is_dead = False
        self.slept_ms = 0
        self.jammed = 0
        """How many of its next renewals and signs of life fail."""
        self._beats: list[Callable[[], bool]] = []
        self._errors: list[object] = []
        self.loop = Loop(self)
        self.loop.set_exception_handler(lambda _, context: self._errors.append(context))
        self.context = contextvars.Context()
        self.context.run(CURRENT_HOST.set, self)
        connection, options = cast(Store, Connection(self, self.store)), {"deps": self} | options
        self.rt = self.context.run(lambda: AsyncRuntime(connection, lease=LEASE, **options))

    @property
    def awake_ms(self) -> int:
        return self.stage.ms - self.slept_ms

    @property
    def owners(self) -> list[Owner]:
        return list(self.rt._engine._options)

    def time(self) -> Time:
        return Time(EPOCH + self.stage.ms, self.awake_ms + 7_000_000 * (3 - self.number))

    def random(self, size: int) -> bytes:
        return self.stage.ids.randbytes(size)

    def user_thread(self, function: Callable[[], Any], then: Then) -> None:
        self._submit(Call(self, "user", function, then, self.awake_ms))

    def store_thread(
        self, function: Callable[[], Any], then: Then, seconds: float | None = None
    ) -> None:
        self._submit(Call(self, "store", function, then, self.awake_ms))

    def repeat(self, seconds: float, function: Callable[[], bool]) -> None:
        self._beats.append(function)

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self.loop.create_task(coroutine, context=self.context.copy())
        self.work()
        return task

    def work(self) -> None:
        self.loop.run_until_idle()
        assert self.is_dead or not self._errors, self._errors

    def beat(self) -> None:
        """Let the threads that renew leases and give signs of life have a turn."""
        self._beats = [beat for beat in self._beats if beat()]

    def kill(self) -> None:
        """Its threads stop where they are. Python needs its tasks unwound, but none can act."""
        self.is_dead = True
        self.calls.clear()
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_idle()
        self.loop.close()

    def _submit(self, call: Call) -> None:
        if not self.is_dead:
            self.calls.append(call)
            for append in call.appends:
                self.stage.note("sent", self, append=append)
