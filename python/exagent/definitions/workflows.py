"""Workflows: async functions whose steps, sleeps and signals outlast their process."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, Optional, Protocol, Unpack, overload

from typing_extensions import TypeVar

from exagent._native import digest
from exagent.core import Definition, NodePolicy, limits_of
from exagent.definitions.context import Context
from exagent.definitions.declared import Classes
from exagent.definitions.delegation import (
    AgentOrFlow,
    Delegation,
    In_contra,
    Runnable,
    T_co,
    versions_of,
)
from exagent.definitions.flows import FlowOptions, StepLike, as_runnable
from exagent.definitions.permissions import check_rules, read_rules
from exagent.definitions.reach import Reached, reached_from
from exagent.definitions.signatures import BY_POSITION, Signature, label, layers
from exagent.definitions.tool_options import check_name
from exagent.definitions.tools import FunctionTool
from exagent.definitions.versions import version_of
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError

In = TypeVar("In")
Out = TypeVar("Out")


class WorkflowOptions(FlowOptions, total=False):
    """The options of `@workflow`. Its `version` is what approvals of it are bound to."""

    name: str
    timeout: float | None
    """Seconds for one entry of the function, not counting its waits for `ctx`; 300."""
    uses: Iterable[StepLike]
    """Steps that its code does not name, for permissions to match and approvals to cover."""


class Workflow(AgentOrFlow[T_co, In_contra]):
    """An async function that is entered again from the top whenever its run goes on.

    It is run, submitted, streamed, used as a step and made into a tool just as a flow is.
    """

    budget: Budget | None = None
    permissions: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, function: Callable[..., Awaitable[T_co]], **options: Unpack[WorkflowOptions]
    ) -> None:
        if not any(map(inspect.iscoroutinefunction, layers(function))):
            raise DefinitionError(f"A workflow is made from an async function, not {function!r}.")
        self.name = check_name("workflow", options.get("name", label(function)))
        if unknown := options.keys() - WorkflowOptions.__optional_keys__:
            raise DefinitionError(f"The workflow {self.name} has no option {min(unknown)!r}.")
        self.budget, self.permissions = (
            options.get("budget"),
            dict(options.get("permissions") or {}),
        )
        if not isinstance(self.budget, Budget | None):
            raise DefinitionError(f"The workflow {self.name} needs a Budget as its budget.")
        self.function, self.__doc__, self._defined_at = function, function.__doc__, time.time()
        self._uses = [*map(as_runnable, options.get("uses", ()))]
        self._given_version, self._version = options.get("version"), version_of(function)
        self.input_type, self.body = _body_of(function, self.name, options.get("timeout", 300))
        self.policy = NodePolicy(
            limits=limits_of(self.budget),
            rules=read_rules(self.permissions),
            tools={self.name: self.body.policy},
        )
        check_rules(self)

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    @property
    def definition(self) -> Definition:
        return "workflow", self.name

    @property
    def children(self) -> list[Runnable]:
        """It has none in its tree, since `ctx.run` brings each step with it."""
        return []

    @property
    def steps(self) -> list[Runnable]:
        # `isinstance` would wake a lazy proxy.
        objects: list[Any] = self._reach().objects
        named = (each for each in objects if issubclass(type(each), FunctionTool | AgentOrFlow))
        return [*self._uses, *(each for each in named if each is not self)]

    @cached_property
    def classes(self) -> Classes:
        """What its hints declare, and those of the steps that it names."""
        tools = (each.classes for each in self.steps if isinstance(each, FunctionTool))
        return {name: hint for each in (*tools, self.body.classes) for name, hint in each.items()}

    @property
    def may_write(self) -> bool:
        return True

    def made_of(self) -> list[object]:
        return [self.function, *self._uses]

    def versions(self) -> dict[str, str]:
        return self._versions

    def as_tool(self, **options: Any) -> Delegation:
        """The tool takes the workflow's own input, and is described by its docstring."""
        options.setdefault("description", inspect.getdoc(self.function))
        options.setdefault("input", None if self.input_type is str else self.input_type)
        return super().as_tool(**options)

    @cached_property
    def _versions(self) -> dict[str, str]:
        own = f"the workflow {self.name}"
        if self._given_version is not None:
            return {own: str(self._given_version)}
        found = {own: digest([self._version, self._reach().parts])}
        for step in self._uses:
            found |= versions_of(step)
        return found

    def _reach(self) -> Reached:
        return reached_from(self.function, loaded_by=self._defined_at)


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[Context[Any], In], Awaitable[Out]], /
    ) -> Workflow[Out, In]: ...
    @overload
    def __call__(
        self, function: Callable[[Context[Any]], Awaitable[Out]], /
    ) -> Workflow[Out, None]: ...


@overload
def workflow(
    function: Callable[[Context[Any], In], Awaitable[Out]], /, **options: Unpack[WorkflowOptions]
) -> Workflow[Out, In]: ...
@overload
def workflow(
    function: Callable[[Context[Any]], Awaitable[Out]], /, **options: Unpack[WorkflowOptions]
) -> Workflow[Out, None]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> _Decorator: ...
def workflow(function: Any = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make a workflow of an async function that takes `ctx`, and then at most one input.

    The function may be entered many times, so it must reach the outside world only by `ctx.run`,
    and take times and ids from `ctx.now` and `ctx.uuid`.
    """
    if function is None:
        return lambda function: Workflow(function, **options)
    return Workflow(function, **options)


def _body_of(
    function: Callable[..., Awaitable[Any]], name: str, timeout: float | None
) -> tuple[Any, FunctionTool[..., Any]]:
    """The type of the input, and the call that runs the function.

    The input is stored under one name, so that a deploy may rename the parameter.
    """
    signature = Signature(function)
    parameters, others = signature.parameters, signature.parameters[1:]
    is_positional = all(each.kind in BY_POSITION for each in parameters)
    if not (0 < len(parameters) <= 2 and is_positional and signature.is_context(parameters[0])):
        raise DefinitionError(
            f"The workflow {name} must take `ctx`, and then at most one input, both by position "
            "and with no `self`. For several values, take a dataclass or a dict."
        )
    hints = [signature.with_type(each).annotation for each in others]
    input_type = Any if not hints or hints[0] is inspect.Parameter.empty else hints[0]

    has_default = any(each.default is not each.empty for each in others)

    async def body(ctx: Context, input: Any) -> Any:
        is_given = others and not (has_default and input is None)
        return await (function(ctx, input) if is_given else function(ctx))

    body.__annotations__ |= {
        "input": Optional[input_type] if has_default else input_type,  # noqa: UP045
        "return": signature.hints().get("return", Any),
    }
    return input_type, FunctionTool(
        body, name=name, effect="read", timeout=timeout, retries=0, version="workflow"
    )
