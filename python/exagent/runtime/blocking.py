"""`Runtime`: an `AsyncRuntime` on an event loop of its own, for code that is not async."""

import asyncio
import copy
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from exagent.definitions.delegation import Delegating
from exagent.journal import Store
from exagent.runtime.async_runtime import AsyncRuntime, RunOptions, RuntimeOptions
from exagent.runtime.ports import Tracing
from exagent.runtime.stores import Location
from exagent.values.errors import ExAgentError
from exagent.values.runs import Run
from exagent.values.stream import StreamEvent

P = ParamSpec("P")
T = TypeVar("T")


class _LoopThread:
    def __init__(self, runtime: AsyncRuntime) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._closing, self._closed = asyncio.Event(), threading.Event()
        self._lock = threading.Lock()
        self._accepting = True
        self._thread = threading.Thread(target=self._serve, args=[runtime], daemon=True)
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

    def _serve(self, runtime: AsyncRuntime) -> None:
        async def main() -> None:
            await self._closing.wait()
            await runtime.close(grace=0)  # This loop outlives the caller's wait.
            if lingering := runtime._engine.lingering:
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


def _blocking(
    method: Callable[Concatenate[AsyncRuntime, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Runtime", P], T]:
    @wraps(method)
    def call(self: "Runtime", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.wait_for(lambda: method(self._runtime, *args, **kwargs))

    return call


class Runtime:
    """The methods of `AsyncRuntime`, blocking. Safe from any thread, and in a running loop."""

    def __init__(self, store: Store | Location = None, **options: Unpack[RuntimeOptions]) -> None:
        self._runtime = AsyncRuntime(store, **options)
        self._thread = _LoopThread(self._runtime)
        self._parent: Runtime | None = None
        weakref.finalize(self, self._thread.stop)

    run = _blocking(AsyncRuntime.run)
    call = _blocking(AsyncRuntime.call)
    resume = _blocking(AsyncRuntime.resume)
    get = _blocking(AsyncRuntime.get)
    runs = _blocking(AsyncRuntime.runs)
    pending = _blocking(AsyncRuntime.pending)
    events = _blocking(AsyncRuntime.events)
    approve = _blocking(AsyncRuntime.approve)
    deny = _blocking(AsyncRuntime.deny)
    answer = _blocking(AsyncRuntime.answer)
    resolve = _blocking(AsyncRuntime.resolve)
    cancel = _blocking(AsyncRuntime.cancel)
    extend = _blocking(AsyncRuntime.extend)
    prune = _blocking(AsyncRuntime.prune)

    def stream(
        self, agent: Delegating[T] | str, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Generator[StreamEvent[T]]:
        """As `run`, or with a run's id as `resume`, with events as they happen.

        The last is `RunStopped`. Leaving early only detaches: the run goes on.
        """
        yield from self._thread.wait_for(lambda: self._runtime._open_stream(agent, prompt, options))

    @property
    def namespace(self) -> str:
        return self._runtime.namespace

    def scoped(self, namespace: str) -> Self:
        """This runtime, in another namespace. Closing that one does nothing."""
        scoped = copy.copy(self)
        scoped._runtime, scoped._parent = self._runtime.scoped(namespace), self
        return scoped

    def close(self) -> None:
        """Runs that are being driven are left `ready` to resume."""
        if self._parent is None:
            self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run(
    agent: Delegating[T],
    prompt: Any,
    *,
    deps: object = None,
    tracing: Tracing | None = None,
    **options: Unpack[RunOptions],
) -> Run[T]:
    """Run an agent or a flow in memory. To resume a run that stops, use a `Runtime` instead."""
    with Runtime(deps=deps, tracing=tracing) as runtime:
        return runtime.run(agent, prompt, **options)
