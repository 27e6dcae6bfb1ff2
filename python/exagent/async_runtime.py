"""`AsyncRuntime`: runs, conversations, sessions and a worker, on one store."""

import asyncio
import copy
import math
import os
import signal
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, Self, TypedDict, TypeVar, Unpack

from attrs import evolve

from exagent.coordination.conversation.handle import AsyncConversation, ConversationOptions
from exagent.coordination.conversation.record import ConversationRecord
from exagent.coordination.record_cache import RecordCache
from exagent.coordination.session.handle import (
    NO_STATE,
    AsyncSession,
    SessionOptions,
)
from exagent.coordination.session.record import SessionRecord
from exagent.core import Extend, State, transition
from exagent.core.read.deploy_check import Finding, check_deploy
from exagent.core.rules.compatibility import check_output
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.flows import as_runnable
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.tree import identify
from exagent.journal import PubSub, Store
from exagent.journal.record import Record, kind_in
from exagent.journal.store import Head, Key, WorkQuery
from exagent.runtime.api.authorizer import Authorize
from exagent.runtime.api.gauges import backlog_of
from exagent.runtime.api.inputs import (
    RunOptions,
    SubmitOptions,
    check_keys,
    checked_input,
    checked_limits,
    checked_names,
    new_start,
)
from exagent.runtime.api.notifier import Notifier, check_on_attention
from exagent.runtime.api.operator import Operator
from exagent.runtime.api.streams import open_stream
from exagent.runtime.engine import Engine
from exagent.runtime.execute.env import Tracing
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.host.machine import CURRENT_HOST
from exagent.runtime.host.os_signals import stop_signals
from exagent.runtime.owners import DriveOptions
from exagent.runtime.registry import DefinitionRegistry
from exagent.runtime.storage.client import StoreClient
from exagent.runtime.storage.open import IN_MEMORY, Location, open_store
from exagent.runtime.worker.loop import HOLD_MS, Flag, Worker
from exagent.runtime.worker.rota import Rota
from exagent.runtime.worker.trials import Trials
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionChanged, InvalidInput
from exagent.values.feed import Feed
from exagent.values.fleet import Attention
from exagent.values.runs import FINAL, Run
from exagent.values.stream import StreamEvent
from exagent.values.text import name

T = TypeVar("T")
In = TypeVar("In")


class RuntimeOptions(TypedDict, total=False):
    """The options of `Runtime` and `AsyncRuntime`."""

    agents: Iterable[Runnable | Callable[..., Any]]
    """The agents, flows and tools whose runs it can resume, besides those that it has driven."""
    namespace: str
    lease: float
    """The seconds after which a silent owner may be taken over. The default is 30."""
    deps: object
    """What tools see as `ctx.deps`, or a function or class that makes it from a run's context."""
    authorize: Authorize | None
    """Called with actor, action and run before an operator's call, which needs a true answer. It
    may also take `request` by name."""
    on_attention: Callable[[Attention], object] | None
    """Called at least once with each new request, and each new stop that needs a person."""
    tracing: Tracing | None
    """Where spans go, such as `exagent.integrations.otel.OpenTelemetry()`."""
    pubsub: PubSub | None
    """Where followers and workers hear of commits, if not through the store's own."""


class WorkOptions(TypedDict, total=False):
    """The options of `work`."""

    concurrency: int
    """How many runs and conversations to drive at once. The default is 10."""
    namespaces: str | Iterable[str]
    """Those to serve, or "*" for all. The default is the runtime's own."""
    per_namespace: int | None
    """How many of those places one namespace may have. By default, all that no other wants."""
    until_idle: bool
    """Return when nothing is left that it could take now."""
    stop: Flag | None
    """An event that ends the worker, as SIGTERM and cancelling its task do."""
    grace: float
    """The seconds that a stopping worker waits for effects in flight. The default is 30."""
    poll: float
    """The seconds between looks at the store when no hint comes. The default is 0.5."""
    stream: bool
    """Whether to stream every response, so that a reader who joins a run gets its text so far.
    If false, only those are streamed that begin while it has a reader. The default is true."""


class AsyncRuntime(Operator):
    """Runs agents on one store, from async code.

    `store` is a path, a `sqlite:` or `postgresql:` URL, or a `Store`. By default it is in memory.
    """

    def __init__(
        self, store: Store | Location = IN_MEMORY, **options: Unpack[RuntimeOptions]
    ) -> None:
        check_keys("Runtime", options, RuntimeOptions.__optional_keys__)
        lease = options.get("lease", 30)
        if type(lease) not in (int, float) or not 0.01 <= lease <= 86_400:
            raise InvalidInput(f"lease must be from 0.01 to 86400 seconds, not {lease!r}.")
        namespace = name("A namespace", options["namespace"]) if "namespace" in options else None
        on_attention, tracing = options.get("on_attention"), options.get("tracing")
        check_on_attention(on_attention)
        registry, host = DefinitionRegistry(options.get("agents", ())), CURRENT_HOST.get()
        if store is None:
            raise InvalidInput(
                "The store is None, as when a variable is not set. To keep runs only in memory, "
                "give no store at all."
            )
        if isinstance(store, str | os.PathLike):
            store = open_store(store)
            self._release: Callable[[], None] | None = store.close
        elif not hasattr(store, "blocking"):
            raise InvalidInput(f"The store is a path, a URL or a Store, not {store!r}.")
        elif not (hasattr(store, "entries") and hasattr(store, "put_entries")):
            raise InvalidInput(
                f"{type(store).__name__} lacks `entries` or `put_entries`, which a Store of format "
                "2 has. docs/journal.md says how to add them."
            )
        else:
            self._release = lambda: None  # Whoever opened it closes it.
        self.pubsub = options.get("pubsub") or store.pubsub
        engine = Engine(
            client=StoreClient(store, host, self.pubsub),
            host=host,
            registry=registry,
            lease_ms=math.ceil(lease * 1000),
            deps=options.get("deps"),
            tracing=tracing,
        )
        super().__init__(engine, namespace, options.get("authorize"))
        self._records, self._trials = RecordCache(engine), Trials()
        engine.listener = self._notifier = on_attention and Notifier(engine, on_attention)
        backlog = partial(backlog_of, store, host)
        self._stop_observing = tracing.observe(backlog) if tracing else None

    @property
    def agents(self) -> dict[str, Runnable]:
        """The agents, flows and tools that it was given, by name."""
        return {name: each for (_, name), each in self._engine.registry.given.items()}

    async def run(
        self, agent: AgentOrFlow[T, In], prompt: In, **options: Unpack[RunOptions]
    ) -> Run[T]:
        """Drive a run until it is final, or stops for a person, for its budget or to wait.

        An agent's prompt is text, or a list of texts and files. A flow takes any value that can be
        stored.
        """
        return await self._start(_agent_or_flow(agent), prompt, options, None)

    async def stream(
        self, agent: AgentOrFlow[T] | str, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[StreamEvent[T]]:
        """As `run`, or with a run's id as `resume`, with events as they happen.

        If somebody else drives the run, it is followed, unless `wait` is false. The last event is
        `RunStopped`. Leaving early only detaches: the run goes on.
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
        if isinstance(tool, AgentOrFlow):
            raise InvalidInput("call takes a tool and a dict of its arguments.")
        return await self._start(as_runnable(tool), args, options, None)

    async def submit(
        self,
        agent: Runnable | Callable[..., Any],
        prompt: Any = None,
        **options: Unpack[SubmitOptions],
    ) -> Run[Any]:
        """Store a run of an agent, flow or tool, for a worker. A known id gives its run."""
        check_keys("submit", options, SubmitOptions.__optional_keys__)
        engine, root, at = self._engine, as_runnable(agent), options.pop("at", None)
        start = new_start(engine.host, identify(root), checked_input(root, prompt), options, at)
        key = Key(self.namespace, start.id)
        record = await engine.submit(key, start, policy := Catalog(root).policy)
        record = record or await engine.redeliver(await engine.load(key), start, policy)
        engine.registry.learn_output_type(root)
        engine.registry.remember_definition(key, None if record.state.is_over else root)
        return self._view(record.state)

    async def resume(self, run_id: str, *, wait: bool = False, deps: object = None) -> Run[Any]:
        """Continue a stored run with today's code. A final run is only returned."""
        return await self._resume(self._key(run_id), DriveOptions(wait, deps=deps))

    async def limit(self, id: str, budget: Budget, *, by: str) -> Run[Any]:
        """Lower or add limits of a run, a conversation or a session. Gives it as a `Run`."""
        head = await self._head(id)
        if head.listing.kind == "run":
            return await super().limit(id, budget, by=by)
        handle: AsyncSession[Any] | AsyncConversation[Any]
        handle = self.session(id) if head.listing.kind == "session" else self.conversation(id=id)
        await handle.limit(budget, by=by)
        return await self._authorizer.as_a_run(head.key, handle._record.state)

    async def extend(
        self, run_id: str, budget: Budget, *, by: str, node: str | None = None
    ) -> Run[Any]:
        """Raise limits to new totals, or add them: the root's, or the child's that stopped the run.

        `node` chooses by path instead, and may have `*` in it.
        """
        limits, key = checked_limits(budget), self._key(run_id)
        record = await self._open_run(key, by, "extend")
        extend = Extend(self._engine.host.time(), limits, name("by", by), node and node.strip())
        if (run := record.state).owes_outcome:
            extended = transition(run, extend, {}).state.root.limits
            await self._sender_of(key, run).errands.allot(run.id, extended)
        elif run.parent and not run.is_over:
            kind = kind_in(head := await self._head(run.parent))
            _, shared = await self._engine.client.read(Record(head.key, kind.empty))
            shared.state.budget.check_share(run.parent, limits)
        return self._view(await self._engine.commit_as_guest(record, [extend]))

    async def advance(self, run_id: str, *, deps: object = None) -> Run[Any]:
        """`resume` for a scheduler. It waits for a live owner, and like a worker it tries an outage
        again only when that is due, so it may be called any number of times."""
        return await self._resume(
            self._key(run_id), DriveOptions(wait=True, retry=False, deps=deps)
        )

    async def work(self, **options: Unpack[WorkOptions]) -> int:
        """Drive the ready, due and abandoned runs of `agents`, and their conversations' queues.

        When it is stopped it records what is in flight, and leaves each run `ready`. Gives how many
        times it moved a run or a conversation on.
        """
        with stop_signals(signal.SIGTERM, grace=grace_in(options)) as signalled:
            return await self._work(signalled, options)

    async def check(self, run_id: str) -> list[Finding]:
        """What `resume` would refuse, deny or ask about again. This changes nothing."""
        key = self._key(run_id)
        state = (await self._engine.load(key)).state
        if state.status in FINAL:
            return []
        catalog = await self._catalog_for(key, state)
        await self._engine.discover(catalog)
        findings = list(check_deploy(state, catalog.policy))
        # A turn that ends while its history is looked up has no history any more.
        return [] if findings and (await self._head(run_id)).listing.status in FINAL else findings

    def conversation(
        self,
        agent: Agent[T] | None = None,
        id: str | None = None,
        **options: Unpack[ConversationOptions],
    ) -> AsyncConversation[T]:
        """The conversation with this id, which begins when it is first used.

        With no agent, it can only be read, extended, aborted or reset.
        """
        key = self._key(f"chat-{self._engine.host.new_lifetime()}" if id is None else id)
        return AsyncConversation(
            self._records.get(ConversationRecord, key), self._authorizer, agent, **options
        )

    def session(
        self,
        id: str | None = None,
        *,
        state: T = NO_STATE,
        **options: Unpack[SessionOptions],
    ) -> AsyncSession[T]:
        """The session with this id. `state` is what it begins with, and gives its type."""
        key = self._key(f"session-{self._engine.host.new_lifetime()}" if id is None else id)
        return AsyncSession(
            self._records.get(SessionRecord, key), self._authorizer, state, **options
        )

    def scoped(self, namespace: str) -> Self:
        """This runtime, in another namespace. Closing that one does nothing."""
        scoped = copy.copy(self)
        scoped.namespace, scoped._release = name("A namespace", namespace), None
        scoped._is_scoped = True
        return scoped

    async def close(self, *, grace: float = 10) -> None:
        """Leave runs `ready` to resume. Writes in flight get `grace` seconds to be recorded."""
        if self._release:
            if self._stop_observing and not self._engine.is_closed:
                self._stop_observing()
            if self._notifier:
                await self._notifier.close()
            await self._engine.close(self._release)
            if self._engine.lingering and grace:
                await asyncio.wait([self._engine.lingering], timeout=grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _start(
        self, root: Runnable, given: object, options: RunOptions, emitter: StreamEmitter | None
    ) -> Run[Any]:
        engine, catalog, definition = self._engine, Catalog(root), identify(root)
        start = new_start(engine.host, definition, checked_input(root, given), options)
        key = Key(self.namespace, start.id)
        how = DriveOptions(options.get("wait", False), emitter, deps=options.get("deps"))
        engine.registry.learn_output_type(root)
        state = await engine.start(key, start, catalog, how, is_new=options.get("id") is None)
        if state.status == "succeeded":  # Its output would not be of the type that is promised.
            check_output(
                state,
                state.root,
                catalog.policy.get(state.root.definition) or catalog.policy[definition],
            )
        return self._view(state)

    async def _open_stream(
        self, agent: AgentOrFlow[Any] | str, prompt: Any, options: RunOptions
    ) -> Feed[StreamEvent[Any]]:
        options = {"wait": True, **options}
        if not isinstance(agent, str):
            return open_stream(
                self._engine, partial(self._start, _agent_or_flow(agent), prompt, options)
            )
        if prompt is not None or options.keys() - {"wait", "deps"}:
            raise InvalidInput(
                "With a run's id, stream takes no prompt, and no option but wait and deps."
            )
        key, how = self._key(agent), DriveOptions(options["wait"], deps=options.get("deps"))
        return open_stream(self._engine, lambda it: self._resume(key, evolve(how, emitter=it)))

    async def _resume(self, key: Key, how: DriveOptions) -> Run[Any]:
        """Resume a run. A turn of a conversation gets its history, and gives its result back."""
        state = await self._engine.resume(key, partial(self._catalog_for, key), how)
        if isinstance(record := await self._parent_of(key, state), ConversationRecord):
            state = await record.conclude(state)
            await record.errands.attend(self._engine.root_of(key, state), how)
        elif state.owes_outcome and state.status in FINAL:
            state = await self._sender_of(key, state).errands.take_outcome(state)
        return self._view(state)

    async def _catalog_for(self, key: Key, state: State) -> Catalog:
        root, record = self._engine.root_of(key, state), await self._parent_of(key, state)
        if isinstance(record, SessionRecord) and isinstance(root, AgentOrFlow):
            return await record.catalog(root, record.state)
        if state.owes_outcome and root is None:
            root = self._engine.registry.root(self._sender_of(key, state).key, state.root.origin)
        if not isinstance(record, ConversationRecord):
            return Catalog(root)
        root = root or self._engine.registry.root(record.key, state.root.origin)
        return (
            await record.catalog(root, record.state) if isinstance(root, Agent) else Catalog(None)
        )

    def _sender_of(self, key: Key, run: State) -> ConversationRecord:
        """The conversation whose background call this run is."""
        return self._records.get(ConversationRecord, Key(key.namespace, run.parent or ""))

    async def _parent_of(self, key: Key, run: State) -> ConversationRecord | SessionRecord | None:
        """The conversation or session that has this run as its open turn."""
        if run.parent is None:
            return None
        parent = Key(key.namespace, run.parent)
        head = await self._engine.client.head(parent)
        if head is None or head.listing.link != run.id:
            return None
        record: ConversationRecord | SessionRecord
        if head.listing.kind == "session":
            record = self._records.get(SessionRecord, parent)
        else:
            record = self._records.get(ConversationRecord, parent)
        await record.refresh()
        return record if record.state.run == run.id else None

    async def _work(self, signalled: Flag, options: WorkOptions) -> int:
        check_keys("work", options, WorkOptions.__optional_keys__)
        self._engine.check_open()
        names = tuple({name for _, name in self._engine.registry.given})
        concurrency, poll = options.get("concurrency", 10), options.get("poll", 0.5)
        if not names:
            raise InvalidInput("A worker drives the runtime's `agents`, and this one has none.")
        if not (type(concurrency) is int and concurrency > 0 and poll > 0):
            raise InvalidInput("A worker's concurrency and poll must be above 0.")
        # This reads the tools' versions, before a deploy can replace their files.
        for root in self._engine.registry.given.values():
            Catalog(root)
        namespaces, most = _namespaces_in(options, self.namespace), options.get("per_namespace")
        if not (most is None or (type(most) is int and most > 0)):
            raise InvalidInput(f"per_namespace must be a whole number above 0, not {most!r}.")
        if type(streams := options.get("stream", True)) is not bool:
            raise InvalidInput(f"stream is True or False, not {streams!r}.")
        query = WorkQuery(self.namespace, names, concurrency, HOLD_MS)
        rota = Rota(self._engine.store, query, namespaces, most or concurrency)
        worker = Worker(self._engine, self._trials, rota, partial(self._attend, streams))
        if self._notifier:
            self._notifier.watch(namespaces)
        stops = [signalled, *filter(None, [options.get("stop")])]
        await worker.run(
            stops, poll, grace_in(options), until_idle=options.get("until_idle", False)
        )
        if signalled.is_set():
            self._engine.hurry()
        elif self._notifier and not self._engine.is_closed:
            await self._notifier.collect()
            await self._notifier.flush()
        return worker.driven

    async def _attend(self, streams: bool, head: Head, how: DriveOptions) -> None:
        how = evolve(how, streams=streams)
        if head.listing.kind == "run":
            await self._resume(head.key, how)
            return
        record = self._records.get(ConversationRecord, head.key)
        agent = self._engine.registry.root(head.key, ("agent", (await record.refresh()).agent))
        if not isinstance(agent, Agent):
            raise DefinitionChanged(
                f"Conversation {head.key.id!r} needs the agent {head.listing.name!r}."
            )
        await record.answer(agent, how, once=True)


def grace_in(options: WorkOptions) -> float:
    if type(grace := options.get("grace", 30)) not in (int, float) or not grace >= 0:
        raise InvalidInput(f"grace is a number of seconds, not {grace!r}.")
    return grace


def _namespaces_in(options: WorkOptions, own: str) -> tuple[str, ...] | None:
    """None stands for them all."""
    if "namespaces" not in options:
        return (own,)
    if not (names := checked_names("namespaces", "A namespace", options["namespaces"])):
        raise InvalidInput('namespaces is empty. To serve them all, give "*".')
    if isinstance(options["namespaces"], str) and "," in names[0]:
        raise InvalidInput(f"Give several namespaces as a list, and not as {names[0]!r}.")
    return None if "*" in names else names


def _agent_or_flow(root: object) -> AgentOrFlow[Any]:
    if not isinstance(root, AgentOrFlow):
        hint = "A name will not do." if isinstance(root, str) else "For a tool, use call."
        raise InvalidInput(f"run takes an agent or a flow, not {root!r}. {hint}")
    return root
