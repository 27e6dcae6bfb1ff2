"""Tools, and the `@tool` decorator that turns a function into a tool."""

import copy
import inspect
import math
import operator
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    overload,
    runtime_checkable,
)

from attrs import evolve

from exagent._native import digest
from exagent.core import ToolPolicy
from exagent.definitions.context import Context
from exagent.definitions.mending import mend
from exagent.definitions.signatures import Binder, Signature, binder, label
from exagent.definitions.versions import version_of
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect, ToolSpec
from exagent.values.money import Dollars, dollars, to_pico
from exagent.values.normalise import Json, normalise
from exagent.values.tool_outcomes import ModelRetry, Outdated

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

FUNCTION_PARTS = ("code", "name", "doc", "defaults", "kwdefaults", "annotations")


@runtime_checkable
class Tool(Protocol):
    """The interface that the runtime needs of a tool.

    In its methods, `given` is the arguments as the model sent them, and `args` is the validated
    arguments.
    """

    spec: ToolSpec
    policy: ToolPolicy
    timeout: float | None

    def check(self, ctx: Context, given: Json) -> tuple[Json, bool | Awaitable[bool]]:
        """Return the validated arguments, and whether the call needs approval.

        Raises `ModelRetry` for invalid arguments. This is used only if the policy has no
        `validate`.
        """

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        """Return a sync or async function that makes the call and takes no arguments."""

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        """Like `bind`, but for the reconciler. This is used only if the policy has `settle_ms`."""


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that are known only once a server has been asked.

    It goes in an agent's `tools`.
    """

    def open(self) -> "Toolbox":
        """Open a `Toolbox`. Each runtime calls this once, on its loop, and closes the result."""


class Toolbox(Protocol):
    """An opened `Toolset`, which one runtime asks for the current tools."""

    async def tools(self, taken: Collection[str]) -> Sequence[Tool]:
        """Return the current tools, none of which may have a name in `taken`.

        The runtime calls this each time that it starts or resumes a run.
        """

    async def close(self) -> None: ...


class Options(TypedDict, total=False):
    """The keyword options of `@tool`. The docstring of `tool` explains them."""

    name: str
    description: str
    effect: Effect
    approval: bool | Callable[..., bool | Awaitable[bool]]
    timeout: float | None
    retries: int
    concurrent: bool
    max_usd: Dollars
    version: str | int


class FunctionTool(Generic[P, R]):
    """A tool made from a function.

    Calling it directly calls the function, with none of exagent's guarantees. On a method it is a
    template, and each instance gets a copy that is bound to that instance.
    """

    def __init__(self, function: Callable[P, R], **options: Unpack[Options]) -> None:
        from exagent.definitions.arguments import Arguments  # pydantic is slow to import.

        name = check_name("tool", options.get("name", label(function)))
        _check_options(name, options)
        update_wrapper(self, function, updated=())
        self.function, self.is_bare = function, not options
        self._receiver, self._template = Signature(function).receiver, self
        self._arguments = Arguments(MethodType(function, self) if self._receiver else function)
        approval = options.get("approval", False)
        self._asks = approval if callable(approval) else None
        self._is_in_a_class = False
        self._reconciler: Binder | None
        self._finds: Callable[..., Any] | None = None
        # For a method, `self` stands in for the instance, so that a bad signature fails early.
        self._attach(self if self._receiver else None)

        schema = normalise(self._arguments.schema)
        description = options.get("description", self._arguments.description)
        self.spec = ToolSpec(name, normalise(description), schema)
        self.timeout = options.get("timeout", 300)
        is_quick = self._arguments.is_plain and self._predicate is None
        effect = options.get("effect", "write")
        version = str(options["version"]) if "version" in options else version_of(function)
        asks = version_of(approval) if callable(approval) else approval
        self.policy = ToolPolicy(
            contract=digest([name, schema, version, effect, asks])[:32],
            schema=schema,
            effect=effect,
            retries=options.get("retries", 2),
            concurrent=options.get("concurrent", False),
            max_picodollars=to_pico(dollars(options.get("max_usd", 0))),
            mend=partial(mend, schema),
            validate=self._validate if is_quick else None,
            gated=approval is True,
        )

    def __repr__(self) -> str:
        return f"<tool {self.spec.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_in_a_class = True

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None, /
    ) -> "FunctionTool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        if self._receiver == "cls" and not isinstance(instance, type):
            instance = owner
        if self._receiver is None or instance is None:
            return self
        bound = copy.copy(self)
        bound._attach(instance)
        bound.function = bound.__dict__["__wrapped__"] = MethodType(self.function, instance)
        bound._receiver, bound._is_in_a_class = None, True
        return bound

    def is_same_as(self, other: "FunctionTool[..., Any]") -> bool:
        """Whether both objects stand for the same tool.

        Identity is not enough, because a bare function becomes a new tool at each use, and a method
        becomes one at each access.
        """
        is_alike = self._template is other._template or (self.is_bare and other.is_bare)
        return self is other or (is_alike and self.function == other.function)

    @overload
    def reconcile(self, function: F, /) -> F: ...
    @overload
    def reconcile(self, /, *, settle: float = 60) -> Callable[[F], F]: ...
    def reconcile(self, function: Any = None, /, *, settle: float = 60) -> Any:
        """Declare the function that finds out whether an unknown attempt landed.

        It returns `Done(value)` or `NOT_DONE`. `settle` is how many seconds after the tool's
        function has ended its write could still land.
        """
        if self.policy.effect == "read":
            raise DefinitionError(f"{self.spec.name} is a read, so it has nothing to reconcile.")
        # A reconciler that is added after the class is defined would affect every instance.
        if self._template._receiver and self._is_in_a_class:
            raise DefinitionError(
                f"Declare the reconciler of {self.spec.name} in its class. A subclass may then "
                "override that method."
            )
        if not _is_number(settle) or not (function is None or callable(function)):
            raise DefinitionError(f"Give the reconciler of {self.spec.name} settle=<seconds>.")

        def register(reconciler: F) -> F:
            self._reconciler = self._callback(reconciler, self if self._receiver else None)
            self._finds, self.is_bare = reconciler, False
            self.policy = evolve(self.policy, settle_ms=math.ceil(settle * 1000))
            return reconciler

        return register if function is None else register(function)

    def check(self, ctx: Context, given: Json) -> tuple[Json, bool | Awaitable[bool]]:
        values = self._arguments.parse(given)
        args = over(given, self._arguments.shown(values))
        return args, self._predicate(ctx, values)() if self._predicate else self.policy.gated

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        return self._call(ctx, args if self._arguments.are_scalars else self._rebuild(given, args))

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        if self._reconciler is None:
            raise DefinitionError(f"{self.spec.name} has no reconciler.")
        return self._reconciler(ctx, self._rebuild(given, args))

    def _attach(self, instance: object) -> None:
        function = self.function if instance is None else MethodType(self.function, instance)
        self._call = binder(function, self._arguments.names)
        self._predicate = self._callback(self._asks, instance) if self._asks else None
        self._reconciler = self._callback(self._finds, instance) if self._finds else None

    def _callback(self, function: Callable[..., Any], instance: object) -> Binder:
        """Return a binder for an approval predicate or a reconciler, which may take `self` too."""
        if instance is not None and Signature(function).receiver:
            function = _method_of(instance, function)
        return binder(function, self._arguments.names, self._arguments.bound)

    def _validate(self, given: Json) -> Json:
        args = self._arguments.shown(self._arguments.parse(given))
        return args if self._arguments.are_scalars else over(given, args)

    def _rebuild(self, given: Json, args: Json) -> dict[str, Any]:
        """Return Python arguments whose JSON is exactly what was stored and shown to any approver.

        Both sources are tried. A validator that converts its input must start from `given`, and a
        default that differs each time must come from the stored `args`.
        """
        problem = "they now validate to other values"
        for source in (given, args):
            try:
                values = self._arguments.parse(source)
            except ModelRetry as error:
                problem = str(error)
            else:
                if self._arguments.is_plain or over(source, self._arguments.shown(values)) == args:
                    return values
        raise Outdated(f"Not called, because its stored arguments cannot be rebuilt: {problem}")


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Make a tool of a sync or async function. Its type hints and docstring give the schema.

    effect: "read", "idempotent", or "write" (the default), which is never repeated unasked.
    approval: True, or a predicate that takes `ctx` and any of the tool's arguments by name.
    timeout: seconds for one attempt; 300.
    retries: further attempts of a read or an idempotent call after an exception; 2.
    concurrent: lets a call that is no read run beside its neighbours.
    max_usd: what one attempt may cost; see `Context.charge`.
    version: what approvals are bound to, in place of a digest of the function's source.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, classmethod | staticmethod):
        function = function.__func__
    if not callable(function):
        raise DefinitionError(f"A tool is made from a function, not from {function!r}.")
    return FunctionTool(function, **options)


def as_tool(item: Tool | Callable[..., Any]) -> Tool:
    # This is a tool that was declared under `@classmethod`.
    if inspect.ismethod(item) and isinstance(item.__func__, FunctionTool):
        return item.__func__.__get__(item.__self__)
    made = _made_once(item) if inspect.isfunction(item) else item
    made = made if isinstance(made, FunctionTool | Tool) else tool(made)
    if isinstance(made, FunctionTool) and made._receiver:
        raise DefinitionError(f"Give the method of an instance, as in shop.{made.spec.name}.")
    return made


def _method_of(instance: object, function: Callable[..., Any]) -> Any:
    """Return the function bound to the instance, or its override in the instance's class."""
    owner = instance if isinstance(instance, type) else type(instance)
    for base in owner.__mro__[1:]:
        for name, value in vars(base).items():
            if (value.__func__ if isinstance(value, classmethod) else value) is function:
                return getattr(instance, name)
    return MethodType(function, instance)


def _made_once(item: Callable[..., Any]) -> Tool:
    """Return a tool for a plain function, cached on the function until the function changes.

    The cache exists because making a tool takes milliseconds.
    """
    parts = (item, *(getattr(item, f"__{part}__") for part in FUNCTION_PARTS))
    # `functools.wraps` may have copied another function's cache, so `parts` includes `item`.
    made, made_from = item.__dict__.get("_exagent_tool", (None, ()))
    if made is None or not all(map(operator.is_, parts, made_from)):
        item.__dict__["_exagent_tool"] = (made := tool(item)), parts
    return cast(Tool, copy.copy(made))  # Copy it, so that a new reconciler affects only this use.


def check_name(kind: str, name: object) -> str:
    if isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    raise DefinitionError(
        f"The name of every {kind} is 1 to 64 letters, digits, _ and -, not {name!r}."
    )


def over(given: Json, validated: Json) -> Json:
    """Merge the validated arguments over those that the model gave.

    Everything that the model sent stays visible, even a field that is left out when serialised.
    """
    if isinstance(given, dict) and isinstance(validated, dict):
        return given | {key: over(given.get(key), item) for key, item in validated.items()}
    if isinstance(given, list) and isinstance(validated, list) and len(given) == len(validated):
        return [*map(over, given, validated)]
    return validated


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _check_options(name: str, options: Options) -> None:
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise DefinitionError(f"The tool {name} has no option {unknown[0]!r}.")
    checks: dict[str, tuple[Callable[[Any], object], str]] = {
        "effect": (lambda v: v in get_args(Effect), "'read', 'idempotent' or 'write'"),
        "approval": (lambda v: type(v) is bool or callable(v), "True, False or a function"),
        "timeout": (lambda v: v is None or (_is_number(v) and v), "seconds above 0, or None"),
        "retries": (lambda v: type(v) is int and v >= 0, "a whole number of at least 0"),
        "concurrent": (lambda v: type(v) is bool, "True or False"),
    }
    for option, value in options.items():
        if option in checks and not checks[option][0](value):
            wanted = checks[option][1]
            raise DefinitionError(f"{option} of the tool {name} must be {wanted}, not {value!r}.")
