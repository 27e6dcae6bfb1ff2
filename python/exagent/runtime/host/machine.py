"""The machine that a runtime runs on: its clocks, its randomness and its threads.

Everything else in the runtime is deterministic, so a simulation replaces only this.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar, cast

from exagent.core import Time
from exagent.runtime.host.threads import Ending, Then, Threads, keep_trying_to
from exagent.values.errors import StoreUnavailable

T = TypeVar("T")

STORE_SECONDS = 30
"""The deadline of a call to any store. The built-in ones give up sooner by themselves."""

# Two pools, so that stuck tools cannot keep their own outcomes from being stored.
_USER_THREADS = Threads("exagent-tool", limit=1024)
_STORE_THREADS = Threads("exagent-store", limit=32)


class Host:
    """The real clocks, randomness and threads."""

    def time(self) -> Time:
        clocks = time.time_ns() // 1_000_000, time.monotonic_ns() // 1_000_000
        return tuple.__new__(Time, clocks)  # This is read often, and `Time(...)` is twice as slow.

    def since(self, then: Time) -> int:
        """The milliseconds since then, by whichever clock says more.

        The monotonic clock stands still while the machine sleeps.
        """
        wall, steady = self.time()
        return max(wall - then.wall, steady - then.steady)

    def random(self, size: int) -> bytes:
        return os.urandom(size)

    def new_lifetime(self) -> str:
        """A unique name that begins with the time, so that lifetimes sort by age.

        On the real clock the microseconds come next, so that even runs of one millisecond do.
        """
        wall, name = self.time().wall, self.random(6).hex()
        milliseconds, microseconds = divmod(time.time_ns() // 1000, 1000)
        if milliseconds == wall:
            name = f"{4 * microseconds + int(name[0], 16) % 4:03x}{name[3:]}"
        return f"{wall:012x}{name}"

    def user_thread(self, function: Callable[[], Any], then: Then) -> None:
        _USER_THREADS.submit(function, then)

    def store_thread(
        self, function: Callable[[], Any], then: Then, seconds: float | None = None
    ) -> None:
        """A call that has not ended in time is given up, although it may yet take effect."""

        def end(ending: Ending) -> None:
            if not timer.cancelled():
                timer.cancel()
                then(ending)

        def give_up() -> None:
            end((None, StoreUnavailable(f"The store has not answered for {patience:g} s.")))

        patience = seconds or STORE_SECONDS
        timer = asyncio.get_running_loop().call_later(patience, give_up)
        _STORE_THREADS.submit(function, end)

    def repeat(self, seconds: float, function: Callable[[], bool]) -> None:
        """Call `function` at intervals until it returns False, even while the loop is blocked."""

        def keep_calling() -> None:
            time.sleep(seconds)
            while function():
                time.sleep(seconds)

        thread = partial(threading.Thread, target=keep_calling, name="exagent-leases", daemon=True)
        keep_trying_to(lambda: thread().start())


CURRENT_HOST = ContextVar("CURRENT_HOST", default=Host())  # noqa: B039
"""A runtime keeps the host that was current when it was made."""


def is_async(function: Callable[..., Any]) -> bool:
    code = getattr(function.func if type(function) is partial else function, "__code__", None)
    return code is not None and bool(code.co_flags & inspect.CO_COROUTINE)


async def invoke(function: Callable[..., Any], *args: object) -> Any:
    """Await an async function here, and run any other on a thread."""
    if is_async(function):
        return await function(*args)
    value = await on_thread(
        CURRENT_HOST.get().user_thread, partial(copy_context().run, function, *args)
    )
    return await value if inspect.isawaitable(value) else value


def waits_for_thread(task: asyncio.Task[Any]) -> bool:
    """Whether the task waits for a thread, which cancelling the task would not stop."""
    awaiting: object = task.get_coro()
    while inspect.iscoroutine(awaiting):
        if awaiting.cr_code in (on_thread.__code__, asyncio.to_thread.__code__):
            return True
        awaiting = awaiting.cr_await
    return False


async def on_thread(start: Callable[[Callable[[], T], Then], None], function: Callable[[], T]) -> T:
    """Call `function` on a thread. `start` is a host's `user_thread` or `store_thread`."""
    future: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
    start(function, lambda ending: None if future.cancelled() else future.set_result(ending))
    value, error = await future
    if isinstance(error, KeyboardInterrupt):  # No Ctrl-C reaches such a thread.
        raise RuntimeError("KeyboardInterrupt") from error
    if error is not None:
        raise error
    return cast(T, value)
