"""What the work of one run may use, and what may watch it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias, cast

from attrs import Factory, frozen

from exagent.core import (
    ROOT,
    Attempt,
    CallModel,
    CallReconciler,
    CallTool,
    CallVerifier,
    Computation,
    Draw,
    EffectWork,
    Event,
    Finished,
    Result,
    State,
    ToolJob,
    Work,
)
from exagent.core.types.events import Declined, Granted
from exagent.core.types.job import VerifyJob
from exagent.core.types.observations import Answered
from exagent.core.types.policy import Definition
from exagent.definitions.catalog import Catalog
from exagent.definitions.context import Context
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.tools import FunctionTool
from exagent.definitions.typed_values import Typed, restore
from exagent.definitions.user_state import StateCopy
from exagent.journal.store import Key
from exagent.runtime.execute import results
from exagent.runtime.execute.ctx_run import ChildWaits
from exagent.runtime.execute.deltas import OutputForm
from exagent.runtime.execute.relay import Broadcast
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.host.machine import Host
from exagent.values.errors import DefinitionError
from exagent.values.fleet import Backlog
from exagent.values.messages import Emit
from exagent.values.normalise import Json, copy_json
from exagent.values.stream import Emitted
from exagent.values.type_notes import Types

WorkResult: TypeAlias = Finished | Answered


class Trace(Protocol):
    """Follows one owner of one run. None of its methods may raise."""

    @property
    def parent(self) -> str | None:
        """The span that a new run stores, so that later owners' spans descend from it."""

    def committed(self, before: State, events: Sequence[Event], after: State) -> None: ...

    def follow(
        self, work: EffectWork | Computation, answer: Awaitable[WorkResult]
    ) -> Awaitable[WorkResult]:
        """Await the answer, inside whatever span the work has."""

    def end(self, state: State, error: BaseException | None) -> None: ...


class Tracing(Protocol):
    """Makes a `Trace` for each owner."""

    def begin(self, key: Key, catalog: Catalog, parent: str | None) -> Trace:
        """Begin a trace. This is called in the context of whoever takes the run up."""

    def current(self) -> str | None:
        """The caller's span, to be stored in a run that somebody else will drive."""

    def observe(self, backlog: Callable[[], list[Backlog]]) -> Callable[[], None]:
        """Be given a way to read what waits in a store. Returns what to call when it is closed."""


@frozen
class ExecutionEnv:
    """All that `execute` needs to carry out one run's work."""

    host: Host
    catalog: Catalog
    namespace: str
    run_id: str
    context: Typed
    deps: object
    child_waits: ChildWaits
    draw: Callable[[Draw], Awaitable[Granted | Declined]]
    broadcast: Broadcast
    emitter: StreamEmitter | None = None
    trace: Trace | None = None
    interrupted: dict[asyncio.Task[Any] | None, Result] = Factory(dict)
    """Tasks that their owner has cancelled, with the result that each must then give."""

    def ctx(self, work: Work | None = None, state: StateCopy | None = None) -> Context:
        """The `Context` that the user's function gets for this work."""
        key = work.key if isinstance(work, Attempt) else ""
        answers = self._answers(work) if type(work) is CallVerifier else ()
        task = asyncio.current_task() if type(work) in (CallTool, CallVerifier) else None
        steps = partial(self.child_waits.steps_of, cast(Attempt, work), task) if task else None
        approved_by = work.approved_by if type(work) is CallTool else ()
        return Context(
            self.run_id,
            None,
            self.deps,
            key,
            answers,
            steps,
            self.namespace,
            approved_by,
            self,
            work,
            state,
        )

    @property
    def state(self) -> State:
        """The run as it is committed."""
        return self.child_waits.owner.state()

    def read_context(self) -> Json:
        return restore(*self.context) if self.context.json else {}

    def read_state(self, work: Work | None) -> StateCopy:
        if isinstance(work, CallTool) and work.definition[0] == "workflow":
            raise DefinitionError(
                "A workflow's function cannot use ctx.state, since it would find another each time "
                "that it is entered. Read or change it in a tool, and call that with ctx.run."
            )
        run, may_change = self.state, isinstance(work, CallTool | CallReconciler)
        return StateCopy(run.user_state, run.patches, may_change)

    def emit(self, work: Work | None, value: object) -> None:
        run = self.state
        job = run.jobs.get(work.job) if isinstance(work, Attempt) else None
        if self.broadcast.is_on(run) and (job.intent if job else not isinstance(work, Attempt)):
            node = run.nodes[job.node if job else getattr(work, "node", ROOT)]
            if node.works_for_guard or (isinstance(job, VerifyJob) and job.guard):
                return  # It may be what the guard has yet to pass.
            path = run.path(node)
            call_id, stored = job.call.id if isinstance(job, ToolJob) else "", results.stored(value)
            self.broadcast.emitted(run, job, path, stored, call_id)
            if self.emitter:
                self.emitter.feed.put(Emitted(path, copy_json(stored), call_id))

    def emit_for(self, work: CallModel) -> Emit | None:
        """Where the pieces of a response go, if anybody may read them before it is committed."""
        if not self.broadcast.is_on(run := self.state):
            return None
        agent, job = self.catalog.agents[work.definition], run.jobs[work.job]
        if work.summarises or run.nodes[job.node].works_for_guard:
            return None
        if work.is_held or not all(agent.chains.only_watches):
            return None  # The text is streamed when the hooks and the guards have passed it.
        typed = agent.typed
        form = OutputForm(typed.is_native, typed.is_wrapped) if typed else None
        if local := self.emitter.deltas(job.id) if self.emitter else None:
            local.output = form
        return self.broadcast.begin(run, job, form, local)

    def _answers(self, work: CallVerifier) -> tuple[object, ...]:
        given = zip(work.answers, work.answer_types, strict=True)
        return tuple(restore(*each, self.catalog.declared, "plain") for each in given)

    def tool(self, definition: Definition, name: str, types: Types) -> Tool:
        """The tool for a call whose arguments have these types."""
        tool = self.catalog.tools[definition][name]
        if types is None or not isinstance(tool, FunctionTool):
            return tool
        return tool.receiving(types, self.catalog.declared) if types or tool.takes_bytes else tool
