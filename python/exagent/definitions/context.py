"""What a tool, a workflow or any other function of the user's knows about its run."""

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Protocol, overload
from uuid import UUID

from attrs import define, field
from typing_extensions import TypeVar

from exagent.core.rules.waits import LONGEST_WAIT_MS
from exagent.core.types.node import Node
from exagent.definitions.user_state import StateCopy
from exagent.values import text
from exagent.values.errors import DefinitionError, InvalidInput, ReadOnly
from exagent.values.money import Dollars, dollars
from exagent.values.normalise import Json
from exagent.values.read_only import read_only
from exagent.values.runs import moment

if TYPE_CHECKING:
    from exagent.definitions.delegation import AgentOrFlow, Runnable

Deps = TypeVar("Deps", default=Any)
In = TypeVar("In")
Out = TypeVar("Out")

NO_INPUT: Any = object()
FIXED_CONTEXT = "ctx.context cannot be changed. Keep what changes in ctx.state."
CURRENT_CONTEXT: ContextVar["Context | None"] = ContextVar("context", default=None)


class Steps(Protocol):
    """What the runtime does for the `Context` of a tool or a workflow. Times are milliseconds."""

    async def run(self, child: Any, input: object, key: str | None) -> Any: ...
    async def node(
        self, runnable: "Runnable", input: object, key: str | None, *, by_model: bool = False
    ) -> Node:
        """Run a child, and give its node however that has ended."""

    async def wait(self, signal: str | None, milliseconds: int | None) -> Any: ...
    def numbered(self, label: str) -> str:
        """The key of the next child with this label."""

    def error_for(self, node: Node) -> Exception:
        """What to raise for a child that has failed."""

    def now(self) -> int: ...
    def clock(self) -> int:
        """The real time, which unlike `now` does not repeat itself."""

    def uuid(self) -> UUID: ...


class Surroundings(Protocol):
    """What the runtime does for the `Context` of any piece of work."""

    def read_context(self) -> Json: ...

    def read_state(self, work: Any) -> "StateCopy": ...

    def emit(self, work: Any, value: object) -> None: ...


class AdHocStep(Protocol):
    """A `ToolStep`. If every tool matched this too, mypy could not tell a step's output."""

    def with_function(self, function: Any, /) -> object: ...


@define
class Context(Generic[Deps]):
    """The `ctx` argument, which tells a tool or another user function about its run."""

    run_id: str
    _context: Json
    deps: Deps = field(repr=False)
    idempotency_key: str = ""
    """A key that is the same on every attempt of one call, and differs between calls."""
    answers: tuple[Json, ...] = ()
    """The answers that people have given to a verifier's questions about this output."""
    _find_steps: Callable[[], Steps] | None = field(default=None, repr=False)
    namespace: str = "default"
    approved_by: tuple[str, ...] = ()
    """The people whose approvals let this call run."""
    _surroundings: Surroundings | None = field(default=None, repr=False)
    _work: object = field(default=None, repr=False)
    _state: StateCopy | None = field(default=None, repr=False)
    _steps: Steps | None = field(default=None, init=False, repr=False)
    charged: Decimal | None = field(default=None, init=False)

    @property
    def context(self) -> Json:
        """The JSON that the run was started with. It is read-only, and no model sees it."""
        if self._context is None and self._surroundings:
            self._context = read_only(self._surroundings.read_context(), FIXED_CONTEXT)
        return self._context

    @context.setter
    def context(self, _: object) -> None:
        raise ReadOnly(FIXED_CONTEXT)

    @property
    def state(self) -> dict[str, Any]:
        """The run's JSON object. What a tool or a reconciler changes is stored with its result."""
        return self._state_copy().value

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self._state_copy().replace(value)

    def emit(self, value: object) -> None:
        """Send a value to whoever streams the run, as `Emitted`. It is not stored."""
        if self._surroundings:
            self._surroundings.emit(self._work, value)

    @overload
    async def run(
        self, child: "AgentOrFlow[Out, In]", input: In, *, key: str | None = ...
    ) -> Out: ...
    @overload
    async def run(self, child: "AgentOrFlow[Out, None]", *, key: str | None = ...) -> Out: ...
    @overload
    async def run(
        self, child: Callable[..., Awaitable[Out]], input: object = ..., *, key: str | None = ...
    ) -> Out: ...
    @overload
    async def run(
        self, child: Callable[..., Out], input: object = ..., *, key: str | None = ...
    ) -> Out: ...
    @overload
    async def run(self, child: AdHocStep, input: object = ..., *, key: str | None = ...) -> Any: ...
    async def run(self, child: Any, input: object = NO_INPUT, *, key: str | None = None) -> Any:
        """Run an agent, flow or tool under this run's budget and permissions, and give its output.

        `key` names the child within this call, and defaults to a digest of its name and input. If
        the run must stop, this function is cancelled and later entered again, and the same key then
        finds the same child. Raises `RunError` if the child fails or is denied.
        """
        return await steps_of(self, "run").run(child, input, key)

    async def sleep(self, length: timedelta | float | datetime) -> None:
        """Wait for a time, for a number of seconds or until a moment, even across restarts."""
        steps = steps_of(self, "sleep")
        await steps.wait(None, _milliseconds("A sleep", length, steps))

    async def wait_for(
        self, name: str, *, timeout: timedelta | float | datetime | None = None
    ) -> Any:
        """Give the value of the run's next signal with this name, or raise `TimeoutError`."""
        steps = steps_of(self, "wait_for")
        length = None if timeout is None else _milliseconds("A timeout", timeout, steps)
        return await steps.wait(text.name("A signal's name", name), length)

    def now(self) -> datetime:
        """When the latest step or wait ended, or else when this call began, in UTC.

        It gives the same time at the same place when the function is entered again.
        """
        return moment(steps_of(self, "now").now())

    def uuid(self) -> UUID:
        """A new id, which is the same at the same place when the function is entered again."""
        return steps_of(self, "uuid").uuid()

    def charge(self, usd: Dollars) -> None:
        """Add to what this attempt has cost. Without a charge, it costs the tool's `max_usd`."""
        self.charged = (self.charged or 0) + dollars(usd)

    def _state_copy(self) -> StateCopy:
        if self._state is None:
            around = self._surroundings
            self._state = around.read_state(self._work) if around else StateCopy({}, 0, True)
        return self._state


def current_context() -> Context:
    """The `Context` of the tool or workflow that is running, for code that is not given `ctx`."""
    if (ctx := CURRENT_CONTEXT.get()) is None:
        raise DefinitionError(
            "There is no current context: this code is not in a tool or a workflow of a run, or "
            "is on a thread that was not given the caller's `contextvars`."
        )
    return ctx


def steps_of(ctx: Context, method: str) -> Steps:
    if ctx._steps is None:
        if ctx._find_steps is None:
            raise DefinitionError(
                f"Only a tool or a workflow can use ctx.{method}, or a verifier or a guard, and "
                "only inside a run."
            )
        ctx._steps = ctx._find_steps()
    return ctx._steps


def _milliseconds(what: str, length: object, steps: Steps) -> int:
    """A time that has already passed counts as no time."""
    if isinstance(length, datetime) and 1 < length.year < 9999:
        length = length.timestamp() - steps.clock() / 1000
    seconds = length.total_seconds() if isinstance(length, timedelta) else length
    if type(seconds) is bool or not (
        isinstance(seconds, int | float) and seconds * 1000 <= LONGEST_WAIT_MS
    ):
        raise InvalidInput(
            f"{what} is a timedelta, a number of seconds or a datetime, of at most a hundred "
            f"years, not {length!r}."
        )
    return math.ceil(max(seconds, 0) * 1000)
