"""`Runtime`, `Conversation` and `Session`: the async ones behind a loop of their own."""

import asyncio
import copy
import signal
import weakref
from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from exagent.async_runtime import AsyncRuntime, RuntimeOptions, WorkOptions
from exagent.coordination.conversation.handle import AsyncConversation, ConversationOptions
from exagent.coordination.session.handle import NO_STATE, AsyncSession, SessionOptions
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import AgentOrFlow
from exagent.journal import Store
from exagent.runtime.api.follow import Cursor
from exagent.runtime.api.inputs import RunOptions
from exagent.runtime.execute.env import Tracing
from exagent.runtime.host.loop_thread import LoopThread
from exagent.runtime.host.os_signals import stop_signals
from exagent.runtime.storage.open import Location
from exagent.values.runs import Entry, Run
from exagent.values.stream import StreamEvent

P = ParamSpec("P")
A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)
T = TypeVar("T")


class _Front(Generic[A_co]):
    def __init__(self, inner: A_co, thread: LoopThread, parent: "Runtime | None") -> None:
        """The thread lives for as long as the runtime that made it, which `parent` keeps alive."""
        self._inner, self._thread, self._parent = inner, thread, parent


def _blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Front[A], P], T]:
    @wraps(method)
    def call(self: _Front[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.wait_for(lambda: method(self._inner, *args, **kwargs))

    return call


class Conversation(_Front[AsyncConversation[T]]):
    """The methods of `AsyncConversation`, blocking."""

    chat = _blocking(AsyncConversation.chat)
    send = _blocking(AsyncConversation.send)
    steer = _blocking(AsyncConversation.steer)
    resume = _blocking(AsyncConversation.resume)
    abort = _blocking(AsyncConversation.abort)
    reset = _blocking(AsyncConversation.reset)
    extend = _blocking(AsyncConversation.extend)
    history = _blocking(AsyncConversation.history)
    get = _blocking(AsyncConversation.get)

    @property
    def id(self) -> str:
        return self._inner.id

    def stream(self, message: Any = None, *, id: str | None = None) -> Generator[StreamEvent[T]]:
        """As `chat`, or with no message as `resume`, with events as they happen."""
        yield from self._thread.wait_for(lambda: self._inner._open_stream(message, id))


class Session(_Front[AsyncSession[T]]):
    """The methods of `AsyncSession`, blocking."""

    get = _blocking(AsyncSession.get)
    take_turn = _blocking(AsyncSession.take_turn)
    update_state = _blocking(AsyncSession.update_state)
    end_turn = _blocking(AsyncSession.end_turn)
    handoff = _blocking(AsyncSession.handoff)
    join = _blocking(AsyncSession.join)
    leave = _blocking(AsyncSession.leave)
    pause = _blocking(AsyncSession.pause)
    resume = _blocking(AsyncSession.resume)
    close = _blocking(AsyncSession.close)
    extend = _blocking(AsyncSession.extend)
    run_agents = _blocking(AsyncSession.run_agents)

    @property
    def id(self) -> str:
        return self._inner.id


class Runtime(_Front[AsyncRuntime]):
    """The methods of `AsyncRuntime`, blocking. Safe from any thread, and in a running loop."""

    def __init__(self, store: Store | Location = None, **options: Unpack[RuntimeOptions]) -> None:
        inner = AsyncRuntime(store, **options)

        async def close() -> asyncio.Task[None] | None:
            await inner.close(grace=0)
            return inner._engine.lingering

        super().__init__(inner, LoopThread(close), None)
        self.pubsub = inner.pubsub
        weakref.finalize(self, self._thread.stop)

    run = _blocking(AsyncRuntime.run)
    call = _blocking(AsyncRuntime.call)
    submit = _blocking(AsyncRuntime.submit)
    resume = _blocking(AsyncRuntime.resume)
    advance = _blocking(AsyncRuntime.advance)
    check = _blocking(AsyncRuntime.check)
    get = _blocking(AsyncRuntime.get)
    runs = _blocking(AsyncRuntime.runs)
    pending = _blocking(AsyncRuntime.pending)
    approve = _blocking(AsyncRuntime.approve)
    deny = _blocking(AsyncRuntime.deny)
    answer = _blocking(AsyncRuntime.answer)
    resolve = _blocking(AsyncRuntime.resolve)
    cancel = _blocking(AsyncRuntime.cancel)
    extend = _blocking(AsyncRuntime.extend)
    prune = _blocking(AsyncRuntime.prune)

    def stream(
        self, agent: AgentOrFlow[T] | str, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Generator[StreamEvent[T]]:
        """As `run`, or with a run's id as `resume`, with events as they happen.

        The last is `RunStopped`. Leaving early only detaches: the run goes on.
        """
        yield from self._thread.wait_for(lambda: self._inner._open_stream(agent, prompt, options))

    @overload
    def events(
        self, id: str, *, after: int | str | None = 0, follow: Literal[False] = False
    ) -> list[Entry]: ...
    @overload
    def events(
        self, id: str, *, after: int | str | None = 0, follow: Literal[True]
    ) -> Generator[Entry]: ...
    def events(self, id: str, *, after: int | str | None = 0, follow: bool = False) -> Any:
        """The events of a run, a conversation or a session, numbered from 1 without gaps.

        With `follow`, an iterator that also waits for new ones, until there can be no more.
        """
        cursor = Cursor(self._inner._engine, self._inner._key(id), after)
        return (
            self._thread.iterate(cursor.follow()) if follow else self._thread.wait_for(cursor.read)
        )

    def work(self, **options: Unpack[WorkOptions]) -> int:
        """As `AsyncRuntime.work`. On the main thread, Ctrl-C also drains it."""
        with stop_signals(signal.SIGTERM, signal.SIGINT) as signalled:
            return self._thread.wait_for(lambda: self._inner._work(signalled, options))

    def conversation(
        self,
        agent: Agent[T] | None = None,
        id: str | None = None,
        **options: Unpack[ConversationOptions],
    ) -> Conversation[T]:
        """The conversation with this id, which begins when it is first used.

        With no agent, it can only be read, extended, aborted or reset.
        """
        return Conversation(self._inner.conversation(agent, id, **options), self._thread, self)

    def session(
        self,
        id: str | None = None,
        *,
        state: T = NO_STATE,
        **options: Unpack[SessionOptions],
    ) -> Session[T]:
        """The session with this id. `state` is what it begins with, and gives its type."""
        return Session(self._inner.session(id, state=state, **options), self._thread, self)

    @property
    def namespace(self) -> str:
        return self._inner.namespace

    def scoped(self, namespace: str) -> Self:
        """This runtime, in another namespace. Closing that one does nothing."""
        scoped = copy.copy(self)
        scoped._inner, scoped._parent = self._inner.scoped(namespace), self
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
    agent: AgentOrFlow[T],
    prompt: Any,
    *,
    deps: object = None,
    tracing: Tracing | None = None,
    **options: Unpack[RunOptions],
) -> Run[T]:
    """Run an agent or a flow in memory. To resume a run that stops, use a `Runtime` instead."""
    with Runtime(deps=deps, tracing=tracing) as runtime:
        return runtime.run(agent, prompt, **options)
