"""`AsyncRuntime`: runs agents and tools on a store."""

import asyncio
import copy
import logging
import math
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, Self, TypedDict, TypeVar, Unpack

from exagent._native import measure
from exagent.core import State
from exagent.core.compatibility import check_output
from exagent.core.ledger import limits_of
from exagent.core.observations import Start
from exagent.core.policy import Definition
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import Delegating, Runnable
from exagent.definitions.flows import as_runnable
from exagent.definitions.tools import Tool
from exagent.definitions.tree import identify
from exagent.journal import Store
from exagent.runtime.engine import Caller, Engine
from exagent.runtime.feed import Feed
from exagent.runtime.host import CURRENT_HOST
from exagent.runtime.narrator import Narrator
from exagent.runtime.operator import Authorize, Operator
from exagent.runtime.ports import Tracing
from exagent.runtime.stores import Location, open_store
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError, ExAgentError, InvalidInput
from exagent.values.files import File
from exagent.values.normalise import Json, name, normalise
from exagent.values.runs import Run
from exagent.values.stream import RunStopped, StreamEvent

T = TypeVar("T")

MAX_CONTEXT = 256 << 10

logger = logging.getLogger("exagent")


class RuntimeOptions(TypedDict, total=False):
    agents: Iterable[Runnable | Callable[..., Any]]
    """The agents, flows and tools whose runs it can resume, besides those that it has driven."""
    namespace: str
    lease: float
    """Seconds after which a silent owner may be taken over; 30."""
    deps: object
    """What tools see as `ctx.deps`, or a function or class that makes it from a run's context."""
    authorize: Authorize | None
    """Called with actor, action and run before an operator's call, which needs a true answer."""
    tracing: Tracing | None
    """Such as `exagent.integrations.otel.OpenTelemetry()`."""


class RunOptions(TypedDict, total=False):
    id: str | None
    """A known id continues or returns its run, which keeps the budget and deadline it has."""
    budget: Budget | None
    context: Mapping[str, Any] | None
    deadline: datetime | timedelta | None
    wait: bool
    """If the run has a live owner, wait for it rather than raise `RunBusy`."""


class AsyncRuntime(Operator):
    """`store` is a path, a `sqlite:` URL or a `Store`. With none, runs live in memory."""

    def __init__(self, store: Store | Location = None, **options: Unpack[RuntimeOptions]) -> None:
        _check_keys("Runtime", options, RuntimeOptions.__optional_keys__)
        lease = options.get("lease", 30)
        if type(lease) not in (int, float) or not 0.01 <= lease <= 86_400:
            raise InvalidInput(f"lease must be from 0.01 to 86400 seconds, not {lease!r}.")
        namespace = name("A namespace", options.get("namespace", "default"))
        self._known: dict[Definition, Runnable] = {}
        if not isinstance(agents := options.get("agents", ()), Iterable):
            raise InvalidInput(f"agents must be a list, not {agents!r}.")
        for runnable in map(as_runnable, agents):
            if self._known.setdefault(identify(runnable), runnable) is not runnable:
                raise DefinitionError("There are two {}s named {!r}.".format(*identify(runnable)))
        if store is None or isinstance(store, str | os.PathLike):
            store = open_store(store)
            self._release: Callable[[], None] | None = store.close
        elif not hasattr(store, "blocking"):
            raise InvalidInput(f"The store is a path, a URL or a Store, not {store!r}.")
        else:
            self._release = lambda: None  # Whoever opened it closes it.
        deps, tracing = options.get("deps"), options.get("tracing")
        engine = Engine(store, CURRENT_HOST.get(), math.ceil(lease * 1000), deps, tracing)
        super().__init__(engine, namespace, options.get("authorize"))
        for runnable in self._known.values():
            self._meet(runnable)

    async def run(self, agent: Delegating[T], prompt: Any, **options: Unpack[RunOptions]) -> Run[T]:
        """Drive a run until it is final, or stops for a person or for its budget.

        An agent's prompt is text, or a list of texts and files. A flow takes any value that can be
        stored.
        """
        return await self._start(agent, checked_input(agent, prompt), options)

    async def stream(
        self, agent: Delegating[T] | str, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[StreamEvent[T]]:
        """As `run`, or with a run's id as `resume`, with events as they happen.

        The last is `RunStopped`. Leaving early only detaches: the run goes on.
        """
        async with aclosing(aiter(await self._open_stream(agent, prompt, options))) as events:
            async for event in events:
                yield event

    async def call(
        self,
        tool: Tool | Callable[..., Any],
        args: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[Any]:
        """A run of one tool call, for programs with a loop of their own."""
        if isinstance(tool, Delegating) or not isinstance(args, Mapping | None):
            raise InvalidInput("call takes a tool and a dict of its arguments.")
        return await self._start(as_runnable(tool), normalise(args or {}), options)

    async def resume(self, run_id: str, *, wait: bool = False) -> Run[Any]:
        """Continue a stored run with today's code. A final run is only returned."""
        return await self._resume(run_id, Caller(wait))

    def scoped(self, namespace: str) -> Self:
        """This runtime, in another namespace. Closing that one does nothing."""
        scoped = copy.copy(self)
        scoped.namespace, scoped._release = name("A namespace", namespace), None
        return scoped

    async def close(self, *, grace: float = 10) -> None:
        """Leave runs `ready` to resume. Writes in flight get `grace` seconds to be recorded."""
        if self._release:
            await self._engine.close(self._release)
            if self._engine.lingering and grace:
                await asyncio.wait([self._engine.lingering], timeout=grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _meet(self, root: Runnable | None) -> None:
        if isinstance(root, Agent) and root.typed:
            self._outputs[root.name, root.typed.contract] = root.typed

    async def _open_stream(
        self, agent: Delegating[Any] | str, prompt: Any, options: RunOptions
    ) -> Feed[StreamEvent[Any]]:
        if not isinstance(agent, str):
            input = checked_input(agent, prompt)
            return self._narrate(lambda narrator: self._start(agent, input, options, narrator))
        if prompt is not None or options.keys() - {"wait"}:
            raise InvalidInput("With a run's id, stream takes no prompt, and no option but wait.")
        wait = options.get("wait", False)
        return self._narrate(lambda narrator: self._resume(agent, Caller(wait, narrator)))

    def _narrate(
        self, drive: Callable[[Narrator], Coroutine[Any, Any, Run[Any]]]
    ) -> Feed[StreamEvent[Any]]:
        self._engine.check_open()
        narrator = Narrator()

        def finish(task: asyncio.Task[Run[Any]]) -> None:
            narrator.void_the_rest()
            closed = ExAgentError("The runtime was closed. Resume the run later.")
            if (error := closed if task.cancelled() else task.exception()) is None:
                narrator.feed.put(RunStopped(task.result()))
            elif narrator.feed.has_ended and error is not closed:
                logger.error("A run whose stream was left could not go on: %s", error)
            narrator.feed.end(error)

        self._engine.spawn(drive(narrator)).add_done_callback(finish)
        return narrator.feed

    async def _resume(self, run_id: str, caller: Caller) -> Run[Any]:
        key = self._key(run_id)

        def catalog_for(state: State) -> Catalog:
            driven, wanted = self._engine.root_of(key), state.root.definition
            root = driven if driven and identify(driven) == wanted else self._known.get(wanted)
            return Catalog(root)

        return self._view(await self._engine.resume(key, catalog_for, caller))

    async def _start(
        self, root: Runnable, input: Json, options: RunOptions, narrator: Narrator | None = None
    ) -> Run[Any]:
        _check_keys("A run", options, RunOptions.__optional_keys__)
        host = self._engine.host
        now, id, budget = host.time(), options.get("id"), options.get("budget")
        if not isinstance(budget, Budget | None):
            raise InvalidInput(f"The budget must be a Budget, not {budget!r}.")
        lifetime = f"{now.wall:012x}{host.random(6).hex()}"  # So that ids sort by age.
        key = self._key(f"run-{lifetime}" if id is None else id)
        kind, root_name = identify(root)
        start = Start(
            at=now,
            owner="",
            id=key.id,
            lifetime=lifetime,
            kind=kind,
            name=root_name,
            input=input,
            context=_context(options.get("context")),
            limits=limits_of(budget),
            deadline=_deadline(options.get("deadline"), now.wall),
        )
        caller, catalog = Caller(options.get("wait", False), narrator), Catalog(root)
        self._meet(root)
        state = await self._engine.start(key, start, catalog, caller)
        if state.status == "succeeded":  # Its output would not be of the type that is promised.
            check_output(state, state.root, catalog.policy[kind, root_name])
        return self._view(state)


def checked_input(root: object, prompt: object) -> Json:
    if not isinstance(root, Delegating):
        raise InvalidInput(f"run takes an agent or a flow, not {root!r}. For a tool, use call.")
    if not isinstance(root, Agent) or isinstance(prompt, str):
        return normalise(prompt)
    parts: Sequence[Any] = prompt if isinstance(prompt, list | tuple) and prompt else [prompt]
    for part in parts:
        if not isinstance(part, str | File):
            raise InvalidInput(
                f"The prompt must be text, or a list of texts and files, not {type(part).__name__}."
            )
    return normalise(parts if File in map(type, parts) else "\n\n".join(parts))


def _check_keys(what: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise InvalidInput(
            f"{what} has no option {min(unknown)!r}, only: {', '.join(sorted(known))}."
        )


def _context(context: object) -> Json:
    stored = normalise({} if context is None else context)
    if not isinstance(stored, dict):
        raise InvalidInput(f"The context must be a dict, not {type(context).__name__}.")
    if (size := measure(stored)) > MAX_CONTEXT:
        raise InvalidInput(f"The context takes {size} bytes, and the limit is {MAX_CONTEXT}.")
    return stored


def _deadline(deadline: object, now: int) -> int | None:
    if isinstance(deadline, datetime) and 1 < deadline.year < 9999:
        return round(deadline.timestamp() * 1000)
    if isinstance(deadline, timedelta):
        return now + round(deadline.total_seconds() * 1000)
    if deadline is not None:
        raise InvalidInput(f"The deadline must be a datetime or a timedelta, not {deadline!r}.")
    return None
