"""An event loop on a thread of its own, which blocking code hands its coroutines to."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from exagent.values.errors import ExAgentError

T = TypeVar("T")
Close: TypeAlias = Callable[[], Awaitable[Awaitable[object] | None]]

_SHARING = threading.Lock()
_SHARED: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}


class LoopThread:
    def __init__(self, close: Close) -> None:
        """`close` ends the loop's work, and gives what must still be waited for, if anything."""
        self._pid, self._closing, self._closed = os.getpid(), asyncio.Event(), threading.Event()
        self._lock = threading.Lock()
        self._accepting = True
        if _threads_are_greenlets():
            self._loop, self._thread = _shared_loop(self._pid)
            self._loop.call_soon_threadsafe(self._join, close)
        else:
            self._loop, self._thread = _start(lambda: self._main(close), self._closed.set)

    def wait_for(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._check_caller()
        with self._lock:
            if not self._accepting:
                raise ExAgentError("This runtime is closed.")
            future = asyncio.run_coroutine_threadsafe(start(), self._loop)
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

    def _join(self, close: Close) -> None:
        self._task = self._loop.create_task(self._main(close))
        self._task.add_done_callback(lambda _: self._closed.set())

    async def _main(self, close: Close) -> None:
        await self._closing.wait()
        if lingering := await close():  # This loop outlives the caller's wait.
            self._closed.set()
            await lingering


def _start(
    main: Callable[[], Coroutine[Any, Any, object]], then: Callable[[], None]
) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Run a new loop until `main` has ended, and `then` call that."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                task = runner.get_loop().create_task(main())
                while not task.done():
                    # A task of a tool's own may exit, and that is not the end of every run.
                    with suppress(SystemExit, KeyboardInterrupt):
                        loop.run_until_complete(task)
        finally:
            then()

    thread = threading.Thread(target=serve, name="exagent-loop", daemon=True)
    thread.start()
    return loop, thread


def _threads_are_greenlets() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def _shared_loop(pid: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Greenlets are all on one real thread, which can run only one loop. So runtimes share it."""
    with _SHARING:
        if pid not in _SHARED:
            with suppress(RuntimeError):  # It is raised if no loop is running, as we hope.
                asyncio.get_running_loop()
                raise ExAgentError(
                    "Under gevent, a Runtime cannot start beside another event loop. Use "
                    "AsyncRuntime on that loop."
                )
            _SHARED[pid] = _start(asyncio.Event().wait, lambda: None)
    return _SHARED[pid]
