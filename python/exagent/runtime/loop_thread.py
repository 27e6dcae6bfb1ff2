"""An event loop on a thread of its own, which blocking code hands its coroutines to."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from exagent.values.errors import ExAgentError

T = TypeVar("T")


class LoopThread:
    def __init__(self, close: Callable[[], Awaitable[Awaitable[object] | None]]) -> None:
        """`close` ends the loop's work, and gives what must still be waited for, if anything."""
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._closing, self._closed = asyncio.Event(), threading.Event()
        self._lock = threading.Lock()
        self._accepting = True
        self._thread = threading.Thread(target=self._serve, args=[close], daemon=True)
        self._thread.name = "exagent-loop"
        self._thread.start()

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

    def _serve(self, close: Callable[[], Awaitable[Awaitable[object] | None]]) -> None:
        async def main() -> None:
            await self._closing.wait()
            if lingering := await close():  # This loop outlives the caller's wait.
                self._closed.set()
                await lingering

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                task = runner.get_loop().create_task(main())
                while not task.done():
                    # A task of a tool's own may exit, and that is not the end of every run.
                    with suppress(SystemExit, KeyboardInterrupt):
                        self._loop.run_until_complete(task)
        finally:
            self._closed.set()
