"""An event loop on a thread of its own, which blocking code hands its coroutines to."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, ClassVar, TypeAlias, TypeVar

from exagent.values.errors import ExAgentError

T = TypeVar("T")
Close: TypeAlias = Callable[[], Awaitable[Awaitable[object] | None]]
Main: TypeAlias = Callable[[], Awaitable[None]]


class LoopThread:
    """One blocking runtime's use of an event loop on another thread."""

    def __init__(self, close: Close) -> None:
        """`close` ends the loop's work, and returns what must still be waited for, if anything."""
        self._pid, self._closing, self._closed = os.getpid(), asyncio.Event(), threading.Event()
        self._lock = threading.Lock()
        self._accepting = True
        shared = _Loop.serving(lambda: self._main(close), self._closed.set)
        self._loop, self._thread = shared.loop, shared.thread

    def start(self, start: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        self._check_caller()
        with self._lock:
            if not self._accepting:
                raise ExAgentError("This runtime is closed.")
            return asyncio.run_coroutine_threadsafe(start(), self._loop)

    def wait_for(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        future = self.start(start)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this makes the owner leave the run resumable.

    def iterate(self, batches: AsyncGenerator[list[T]]) -> Generator[T]:
        async def step() -> list[T] | None:
            return await anext(batches, None)

        # If the reader leaves, the loop finalises `batches`, as it does any async generator.
        while (batch := self.wait_for(step)) is not None:
            yield from batch

    def stop(self) -> None:
        with self._lock, suppress(RuntimeError):
            if self._accepting and os.getpid() == self._pid:
                self._accepting = False
                self._loop.call_soon_threadsafe(self._closing.set)

    def close(self) -> None:
        self._check_caller()
        self.stop()
        self._closed.wait()

    def _check_caller(self) -> None:
        if os.getpid() != self._pid:
            raise ExAgentError("A Runtime cannot be used after a fork. Open one in each process.")
        if threading.current_thread() is self._thread:
            raise ExAgentError("An async function of a run cannot wait for its own Runtime.")

    async def _main(self, close: Close) -> None:
        await self._closing.wait()
        if lingering := await close():  # This loop outlives the caller's wait.
            self._closed.set()
            await lingering


class _Loop:
    """A loop and its thread, which last until their last user has ended.

    Under gevent all threads are greenlets on one real thread, which can run only one loop. There
    the runtimes of a process share one. Elsewhere each has its own.
    """

    _shared: ClassVar[dict[int, "_Loop"]] = {}
    """The loop that runtimes share under gevent, by process id."""

    def __init__(self) -> None:
        self.loop, self._is_idle = asyncio.new_event_loop(), asyncio.Event()
        self._users: set[asyncio.Task[None]] = set()
        self._count, self._after_close = 0, list[Callable[[], None]]()
        self.thread = threading.Thread(target=self._serve, name="exagent-loop", daemon=True)

    @classmethod
    def serving(cls, main: Main, then: Callable[[], None]) -> "_Loop":
        """Run `main` on a loop, and then call `then`. The last user closes the loop first."""
        monkey, pid = sys.modules.get("gevent.monkey"), os.getpid()
        shares = monkey is not None and monkey.is_module_patched("threading")
        while shares and (shared := cls._shared.get(pid)):
            if shared._count:
                shared._add(main, then)
                return shared
            shared.thread.join()
        if shares and _is_a_loop_running():
            raise ExAgentError(
                "Under gevent, a Runtime cannot start beside another event loop. Use AsyncRuntime "
                "on that loop."
            )
        shared = cls()
        if shares:
            cls._shared[pid] = shared
        shared._add(main, then)
        shared.thread.start()
        return shared

    def _add(self, main: Main, then: Callable[[], None]) -> None:
        async def use() -> None:
            try:
                await main()
            finally:
                self._count -= 1
                if self._count:
                    then()
                else:
                    self._after_close.append(then)
                    self._is_idle.set()

        def start() -> None:
            self._users.add(task := self.loop.create_task(use()))
            task.add_done_callback(self._users.discard)

        self._count += 1
        self.loop.call_soon_threadsafe(start)

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                task = runner.get_loop().create_task(self._is_idle.wait())
                while not task.done():
                    # A task of a tool's own may exit, and that is not the end of every run.
                    with suppress(SystemExit, KeyboardInterrupt):
                        self.loop.run_until_complete(task)
        finally:
            if self._shared.get(os.getpid()) is self:
                del self._shared[os.getpid()]
            for then in self._after_close:
                then()


def _is_a_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
