"""The blocking `Runtime`, `Conversation` and `Session`.

Each wraps its async counterpart, which runs on an event loop in a background thread.
"""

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

from exagent.async_runtime import AsyncRuntime, RuntimeOptions, WorkOptions, grace_in
from exagent.coordination.conversation.handle import AsyncConversation, ConversationOptions
from exagent.coordination.session.handle import NO_STATE, AsyncSession, SessionOptions
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.journal import Store
from exagent.runtime.api.approver import Ids
from exagent.runtime.api.follow import Cursor
from exagent.runtime.api.inputs import RunOptions
from exagent.runtime.api.streams import watch_run
from exagent.runtime.execute.env import Tracing
from exagent.runtime.host.loop_thread import LoopThread
from exagent.runtime.host.os_signals import stop_signals
from exagent.runtime.storage.open import IN_MEMORY, Location
from exagent.values.errors import InvalidInput
from exagent.values.runs import Entry, Run
from exagent.values.stream import ConversationSeen, Progress, RunSeen, StreamEvent

P = ParamSpec("P")
A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)
T = TypeVar("T")


class _Front(Generic[A_co]):
    """The base of the blocking wrappers, which holds an async object and the thread it runs on."""

    def __init__(self, inner: A_co, thread: LoopThread, parent: "Runtime | None") -> None:
        """`parent` keeps alive the runtime that made the thread, and so the thread itself."""
        self._inner, self._thread, self._parent = inner, thread, parent


def _blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Front[A], P], T]:
    @wraps(method)
    def call(self: _Front[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.wait_for(lambda: method(self._inner, *args, **kwargs))

    return call


class Conversation(_Front[AsyncConversation[T]]):
    """A conversation with blocking versions of the methods of `AsyncConversation`."""

    chat = _blocking(AsyncConversation.chat)
    send = _blocking(AsyncConversation.send)
    steer = _blocking(AsyncConversation.steer)
    resume = _blocking(AsyncConversation.resume)
    abort = _blocking(AsyncConversation.abort)
    reset = _blocking(AsyncConversation.reset)
    transfer = _blocking(AsyncConversation.transfer)
    update_state = _blocking(AsyncConversation.update_state)
    extend = _blocking(AsyncConversation.extend)
    limit = _blocking(AsyncConversation.limit)
    history = _blocking(AsyncConversation.history)
    get = _blocking(AsyncConversation.get)

    @property
    def id(self) -> str:
        return self._inner.id

    def stream(
        self, message: Any = None, *, id: str | None = None, deps: object = None
    ) -> Generator[StreamEvent[T]]:
        """Do what `chat` does, or `resume` if there is no message, and yield the events live."""
        yield from self._thread.wait_for(lambda: self._inner._open_stream(message, id, deps))

    def watch(self) -> Generator[Progress | ConversationSeen]:
        """Yield where it stands, and then the events of all its turns, whoever drives them."""
        return self._thread.iterate(self._inner._watch())


class Session(_Front[AsyncSession[T]]):
    """A session with blocking versions of the methods of `AsyncSession`."""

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
    limit = _blocking(AsyncSession.limit)
    run_agents = _blocking(AsyncSession.run_agents)

    @property
    def id(self) -> str:
        return self._inner.id


class Runtime(_Front[AsyncRuntime]):
    """A runtime with blocking versions of the methods of `AsyncRuntime`.

    It is safe to call from any thread, even from one that has a running event loop.
    """

    def __init__(
        self, store: Store | Location = IN_MEMORY, **options: Unpack[RuntimeOptions]
    ) -> None:
        inner = AsyncRuntime(store, **options)

        async def close() -> asyncio.Task[None] | None:
            # Nobody has interrupted a background call, so its write is given the time to end.
            await inner.close(grace=30 if inner._engine.unattended else 0)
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
    request = _blocking(AsyncRuntime.request)
    attention = _blocking(AsyncRuntime.attention)
    processes = _blocking(AsyncRuntime.processes)
    declare_dead = _blocking(AsyncRuntime.declare_dead)
    retry = _blocking(AsyncRuntime.retry)
    signal = _blocking(AsyncRuntime.signal)
    answer = _blocking(AsyncRuntime.answer)
    resolve = _blocking(AsyncRuntime.resolve)
    cancel = _blocking(AsyncRuntime.cancel)
    extend = _blocking(AsyncRuntime.extend)
    limit = _blocking(AsyncRuntime.limit)
    prune = _blocking(AsyncRuntime.prune)
    erase = _blocking(AsyncRuntime.erase)
    namespaces = _blocking(AsyncRuntime.namespaces)
    usage = _blocking(AsyncRuntime.usage)
    set_account = _blocking(AsyncRuntime.set_account)
    account = _blocking(AsyncRuntime.account)
    accounts = _blocking(AsyncRuntime.accounts)

    @overload
    def approve(self, id: str, *, by: str, args: dict[str, Any] | None = None) -> Run[Any]: ...
    @overload
    def approve(self, id: Ids, *, by: str) -> list[Run[Any]]: ...
    def approve(self, id: Any, *, by: str, args: dict[str, Any] | None = None) -> Any:
        """Vote for exactly the call that was shown. `args` changes what it names, at any depth.

        A list of ids takes one commit for each run, and returns those runs.
        """
        return self._thread.wait_for(lambda: self._inner.approve(id, by=by, args=args))

    @overload
    def deny(self, id: str, *, by: str, reason: str = "", stop: bool = False) -> Run[Any]: ...
    @overload
    def deny(self, id: Ids, *, by: str, reason: str = "", stop: bool = False) -> list[Run[Any]]: ...
    def deny(self, id: Any, *, by: str, reason: str = "", stop: bool = False) -> Any:
        """The call never runs, and the model is told `reason`. `stop` also cancels the run."""
        return self._thread.wait_for(lambda: self._inner.deny(id, by=by, reason=reason, stop=stop))

    def stream(
        self, agent: AgentOrFlow[T] | str, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Generator[StreamEvent[T]]:
        """Do what `run` does, or `resume` if given a run's id, and yield the events live.

        The last event is `RunStopped`. If the caller stops reading early, the run still goes on.
        """
        yield from self._thread.wait_for(lambda: self._inner._open_stream(agent, prompt, options))

    @overload
    def events(
        self,
        id: str,
        *,
        after: int | str | None = 0,
        follow: Literal[False] = False,
        raw: bool = False,
    ) -> list[Entry]: ...
    @overload
    def events(
        self, id: str, *, after: int | str | None = 0, follow: Literal[True], raw: bool = False
    ) -> Generator[Entry]: ...
    def events(
        self, id: str, *, after: int | str | None = 0, follow: bool = False, raw: bool = False
    ) -> Any:
        """Return the events of a run, a conversation or a session, numbered from 1 without gaps.

        With `follow`, return an iterator that also waits for new events, until there can be no
        more. What an agent's hooks may have replaced is withheld, unless `raw` is true.
        """
        cursor = Cursor(self._inner._engine, self._inner._key(id), after, raw)
        return (
            self._thread.iterate(cursor.follow()) if follow else self._thread.wait_for(cursor.read)
        )

    def watch(self, run_id: str) -> Generator[Progress | RunSeen]:
        """Yield where a run stands, and then its events until it is final. This drives nothing."""
        return self._thread.iterate(watch_run(self._inner._engine, self._inner._key(run_id)))

    async def on_its_loop(self, use: Callable[[AsyncRuntime], Coroutine[Any, Any, T]]) -> T:
        """From async code: await `use` with the `AsyncRuntime` that this wraps, on its own loop."""
        return await asyncio.wrap_future(self._thread.start(lambda: use(self._inner)))

    def work(self, **options: Unpack[WorkOptions]) -> int:
        """Do what `AsyncRuntime.work` does. On the main thread, Ctrl-C also drains the worker."""
        with stop_signals(signal.SIGTERM, signal.SIGINT, grace=grace_in(options)) as signalled:
            return self._thread.wait_for(lambda: self._inner._work(signalled, options))

    def conversation(
        self,
        agent: Agent[T] | None = None,
        id: str | None = None,
        **options: Unpack[ConversationOptions],
    ) -> Conversation[T]:
        """Return the conversation with this id, which begins when it is first used.

        With no agent, the conversation can only be read, extended, aborted or reset.
        """
        return Conversation(self._inner.conversation(agent, id, **options), self._thread, self)

    def session(
        self,
        id: str | None = None,
        *,
        state: T = NO_STATE,
        **options: Unpack[SessionOptions],
    ) -> Session[T]:
        """Return the session with this id. `state` gives its initial state and the state's type."""
        return Session(self._inner.session(id, state=state, **options), self._thread, self)

    @property
    def namespace(self) -> str:
        return self._inner.namespace

    @property
    def agents(self) -> dict[str, Runnable]:
        return self._inner.agents

    def scoped(self, namespace: str) -> Self:
        """Return a view of this runtime in another namespace. Closing the view does nothing."""
        scoped = copy.copy(self)
        scoped._inner, scoped._parent = self._inner.scoped(namespace), self
        return scoped

    def close(self) -> None:
        """Shut the runtime down. Runs that it is driving are left `ready`, to be resumed."""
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
    tracing: Tracing | None = None,
    **options: Unpack[RunOptions],
) -> Run[T]:
    """Run an agent or a flow in memory. To resume a run that stops, use a `Runtime` instead."""
    if options.get("id") is not None:
        raise InvalidInput(
            "exagent.run stores nothing, so an id could not keep a run from being repeated. "
            'Use Runtime("runs.db").run.'
        )
    with Runtime(tracing=tracing) as runtime:
        return runtime.run(agent, prompt, **options)
