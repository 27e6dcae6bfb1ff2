"""`AsyncRuntime`: runs agents and tools on a store."""

import asyncio
import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Self, TypedDict, Unpack

from exagent._native import measure
from exagent.core import State, view
from exagent.core.ledger import limits_of
from exagent.core.observations import Start
from exagent.core.policy import Definition
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import Delegating, Runnable
from exagent.definitions.flows import Flow, as_runnable
from exagent.definitions.tools import Tool
from exagent.definitions.tree import identify
from exagent.journal import Store
from exagent.runtime.engine import Engine
from exagent.runtime.host import CURRENT_HOST
from exagent.runtime.operator import Authorize, Operator
from exagent.runtime.stores import Location, open_store
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.normalise import Json, name, normalise
from exagent.values.runs import Run

MAX_CONTEXT = 256 << 10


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
        engine = Engine(store, CURRENT_HOST.get(), math.ceil(lease * 1000), options.get("deps"))
        super().__init__(engine, namespace, options.get("authorize"))

    async def run(
        self, agent: Agent | Flow, prompt: Any, **options: Unpack[RunOptions]
    ) -> Run[Any]:
        """Drive a run until it is final, or stops for a person or for its budget.

        An agent's prompt is text. A flow takes any value that can be stored.
        """
        if not isinstance(agent, Delegating):
            raise InvalidInput(
                f"run takes an agent or a flow, not {agent!r}. For a tool, use call."
            )
        if isinstance(agent, Agent) and not isinstance(prompt, str):
            raise InvalidInput(f"The prompt must be text, not {type(prompt).__name__}.")
        return await self._start(agent, normalise(prompt), options)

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
        key = self._key(run_id)

        def catalog_for(state: State) -> Catalog:
            driven, wanted = self._engine.root_of(key), state.root.definition
            return Catalog(
                driven if driven and identify(driven) == wanted else self._known.get(wanted)
            )

        return view(await self._engine.resume(key, catalog_for, wait=wait))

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

    async def _start(self, root: Runnable, input: Json, options: RunOptions) -> Run[Any]:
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
        wait = options.get("wait", False)
        return view(await self._engine.start(key, start, Catalog(root), wait=wait))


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
