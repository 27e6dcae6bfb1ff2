"""Tools, and the `@tool` decorator that turns a function into a tool."""

import copy
import inspect
import math
import operator
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from exagent._native import digest
from exagent.core import ToolPolicy
from exagent.core.types.policy import fingerprints, last_wait_ms
from exagent.definitions.approval import Approval, ApprovalRule, Findings
from exagent.definitions.context import Context
from exagent.definitions.declared import Classes, classes_in
from exagent.definitions.direct_calls import check_direct_call
from exagent.definitions.mending import fields_in, mend
from exagent.definitions.reach import Composite, Reached, reached_from
from exagent.definitions.signatures import Binder, Signature, binder, hints_of, label, layers
from exagent.definitions.tool_options import (
    Options,
    check_name,
    check_options,
    handling_of,
    is_number,
    model_retries_of,
)
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.typed_values import Declared
from exagent.definitions.versions import version_of
from exagent.values.errors import DefinitionError
from exagent.values.messages import ToolSpec
from exagent.values.money import dollars, to_pico
from exagent.values.normalise import Json, normalise
from exagent.values.tool_outcomes import ModelRetry, Outdated
from exagent.values.type_notes import RETURNS, Types

if TYPE_CHECKING:
    from exagent.definitions.arguments import Arguments

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

FUNCTION_PARTS = ("code", "name", "doc", "defaults", "kwdefaults", "annotations")


class Reconciler(NamedTuple):
    """A function that finds out whether a write landed, with the time that it may take to land."""

    function: Callable[..., Any]
    settle_ms: int


class FunctionTool(Tool, Generic[P, R]):
    """A tool made from a function. If that wraps another tool, it inherits that one's options.

    Outside a run, calling it calls the function. On a method it is a template, and each instance
    gets a copy that is bound to that instance.
    """

    def __init__(self, function: Callable[P, R], **options: Unpack[Options]) -> None:

        self._inner: FunctionTool[..., Any] | None = next(
            (each for each in layers(function) if isinstance(each, FunctionTool)), None
        )
        if isinstance(self._inner, Composite):
            raise DefinitionError(f"Give the options of {self._inner.spec.name} to `as_tool`.")
        self.is_bare, self._has_own_version = not options, "version" in options
        inherited = self._inner.options.copy() if self._inner else Options()
        if self._inner is None and (overridden := _overridden_by(function)):
            self._inner, inherited = overridden, overridden.options.copy()
            inherited.pop("version", None)
        self.options: Options = {**inherited, **options}
        name = check_name("tool", self.options.get("name", label(function)))
        check_options(name, self.options)
        update_wrapper(self, function, updated=())
        signature = Signature(function)
        self.function, self._instance = function, signature.instance
        self._receiver, self._template = signature.receiver, self
        self._arguments = self._read(MethodType(function, self) if self._receiver else function)
        self._hints = hints_of(function)

        self.effect = self.options.get("effect", "write")
        self.timeout = self.options.get("timeout", 300)
        self.takes_bytes = self._arguments.takes_bytes
        description = self.options.get("description", self._arguments.description)
        self.spec = ToolSpec(name, normalise(description), normalise(self._arguments.schema))

        self._is_in_a_class = False
        self._own_reconciler: Reconciler | None = None
        self._types: Types = None
        self._declared: Declared | None = None
        # The source is read now, while it is sure to be what was loaded. What it reaches is found
        # on first use, when the helpers below it have been defined.
        self._defined_at = time.time()
        given = self.options.get("version")
        self._version = version_of(function) if given is None else str(given)
        self._policies: dict[tuple[type, int | None], ToolPolicy] = {}
        """The policy for each class of instance and each `settle`. Copies share this cache."""
        self._take_safeguards()

    def __repr__(self) -> str:
        return f"<tool {self.spec.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        check_direct_call(self)
        return self.function(*args, **kwargs)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, reconcile=MethodType(type(self).reconcile, twin))
        return twin

    def __set_name__(self, owner: type, name: str) -> None:
        """An override keeps its base's approval and cost, unless it names its own."""
        self._is_in_a_class = True
        if overridden := _tool_among(owner.__mro__[1:], name):
            kept = {k: v for k, v in overridden.options.items() if k in ("approval", "max_usd")}
            self.options = cast(Options, kept | self.options)
            self._take_safeguards()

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
        bound.function = bound.__dict__["__wrapped__"] = MethodType(self.function, instance)
        bound._instance, bound._receiver, bound._is_in_a_class = instance, None, True
        bound._attach()
        return bound

    @property
    def policy(self) -> ToolPolicy:
        reconciler = self._reconciler
        key = type(self._instance), reconciler.settle_ms if reconciler else None
        if key not in self._policies:
            self._policies[key] = self._make_policy(settle_ms=key[1])
        return self._policies[key]

    @cached_property
    def classes(self) -> Classes:
        """What its hints declare."""
        hints = self._hints()
        return classes_in(hints.values()) | {f"{RETURNS}:{self.spec.name}": hints.get("return")}

    def wraps(self, other: "FunctionTool[..., Any]") -> bool:
        """Whether `other` is this tool, or one that it was made from."""
        return self._template is other._template or bool(self._inner and self._inner.wraps(other))

    def overrides(self, other: "FunctionTool[..., Any]") -> bool:
        """Whether this is a method that stands in for `other`, with all of its safeguards."""
        if self._instance is None or other._instance is not self._instance:
            return False
        is_stricter = self.approval is True and not isinstance(other.approval, Approval)
        is_gated = is_stricter or other.approval in (False, self.approval)
        is_paid = self.max_picodollars >= other.max_picodollars
        is_alike = label(self.function) == label(other.function) and self.effect == other.effect
        return is_alike and is_gated and is_paid

    @cached_property
    def reach(self) -> Reached:
        return reached_from(self.function, loaded_by=self._defined_at)

    def is_named_in(self, reach: Reached) -> bool:
        """Whether that code names this tool, or a method that has its name."""
        tools = (each for each in reach.objects if type(each) is FunctionTool)
        is_method = self._instance is not None and label(self.function) in reach.attributes
        return is_method or any(each._template is self._template for each in tools)

    def receiving(self, types: Types, declared: Declared) -> Self:
        """This tool, for arguments that came from the user's code with these types."""
        receiver = copy.copy(self)
        receiver._types, receiver._declared = types, declared
        return receiver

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
        if self.effect == "read":
            raise DefinitionError(f"{self.spec.name} is a read, so it has nothing to reconcile.")
        # A reconciler that is added after the class is defined would affect every instance.
        if self._template._receiver and self._is_in_a_class:
            raise DefinitionError(
                f"Declare the reconciler of {self.spec.name} in its class. A subclass may then "
                "override that method."
            )
        if not is_number(settle) or not (function is None or callable(function)):
            raise DefinitionError(f"Give the reconciler of {self.spec.name} settle=<seconds>.")

        def register(reconciler: F) -> F:
            self._callback(reconciler)  # A bad signature fails now.
            self._own_reconciler = Reconciler(reconciler, math.ceil(settle * 1000))
            self.is_bare = False
            return reconciler

        return register if function is None else register(function)

    def check(self, ctx: Context, given: Json) -> tuple[Json, Findings]:
        values = self._arguments.parse(given, self._types, self._declared)
        args = over(given, self._arguments.shown(values))
        return args, self._judge(ctx, lambda: values, args)

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        is_ready = self._arguments.are_scalars and not self._types
        return self._call(ctx, args if is_ready else self._rebuild(given, args))

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        if self._reconciler is None:
            raise DefinitionError(f"{self.spec.name} has no reconciler.")
        return self._callback(self._reconciler.function)(ctx, self._rebuild(given, args))

    @property
    def _reconciler(self) -> Reconciler | None:
        """A wrapped tool may be given its reconciler after this one was made of it."""
        return self._own_reconciler or (self._inner._reconciler if self._inner else None)

    def _read(self, function: Callable[..., Any]) -> "Arguments":
        from exagent.definitions.arguments import Arguments  # pydantic is slow to import.

        is_compared = type(self.options.get("approval", False)) is not bool
        return Arguments(function, is_compared)

    def _take_safeguards(self) -> None:
        self.max_picodollars = to_pico(dollars(self.options.get("max_usd", 0)))
        self.approval = self.options.get("approval", False)
        self._rule = ApprovalRule(self.approval)
        self._attach()

    def _attach(self) -> None:
        function = MethodType(self.function, self) if self._receiver else self.function
        self._call = binder(function, self._arguments.names)
        self._judge = self._rule.bound(self._callback)
        # `functools.wraps` copies this, so that a wrapper can be given a reconciler too.
        self.__dict__["reconcile"] = MethodType(type(self).reconcile, self)

    def _callback(self, function: Callable[..., Any]) -> Binder:
        """Return a binder for an approval predicate or a reconciler, which may take `self` too."""
        # In a template, `self` stands in for the instance, so that a bad signature fails early.
        instance = self if self._receiver else self._instance
        if instance is not None and Signature(function).receiver:
            function = _method_of(instance, function)
        return binder(function, self._arguments.names, self._arguments.bound)

    def _make_policy(self, settle_ms: int | None) -> ToolPolicy:
        name, schema, reached = self.spec.name, self.spec.schema, self._reached()
        version = digest([self._version, reached]) if reached else self._version
        is_bound = self._arguments.bound and "version" not in self.options
        own = {
            "its code or a value of its partial" if is_bound else "its code": self._version,
            "its schema": schema,
            "its effect class": self.effect,
            "its approval rule": self._rule.version,
        }
        is_quick = self._arguments.is_plain and not self._rule.functions
        return ToolPolicy(
            contract=digest([name, schema, version, self.effect, self._rule.version])[:32],
            parts=fingerprints(own | reached),
            schema=schema,
            description=self.spec.description,
            effect=self.effect,
            retries=self.options.get("retries", 2),
            last_wait_ms=last_wait_ms(self.effect, self.options.get("retries")),
            concurrent=self.options.get("concurrent", False),
            repeatable=self.options.get("repeatable", False),
            max_picodollars=self.max_picodollars,
            settle_ms=settle_ms,
            mend=partial(mend, self._arguments.guide),
            validate=self._validate if is_quick else None,
            gated=self._rule.always,
            terms=self._rule.fixed_terms,
            judges=self._rule.may_look_outside(fields_in(schema)),
            starts_writes=self.effect != "write" and self._may_use_ctx_run(),
            handling=handling_of(self.options),
            model_retries=model_retries_of(self.options),
            background=self.options.get("background", False),
        )

    def _may_use_ctx_run(self) -> bool:
        is_async = any(map(inspect.iscoroutinefunction, layers(self.function)))
        return is_async and self._arguments.takes_context

    def _reached(self) -> dict[str, str]:
        """What the version covers besides the function's own source."""
        if self._has_own_version:
            return {}
        inner = self._inner if "version" in self.options else None
        while inner and not inner._has_own_version:
            inner = inner._inner
        return reached_from(self.function, loaded_by=self._defined_at, stop_at=inner).parts

    def _validate(self, given: Json, types: Types = None) -> Json:
        args = self._arguments.shown(self._arguments.parse(given, types))
        return args if self._arguments.are_scalars else over(given, args)

    def _rebuild(self, given: Json, args: Json) -> dict[str, Any]:
        """Return Python arguments whose JSON is exactly what was stored and shown to any approver.

        Both sources are tried. A validator that converts its input must start from `given`, and a
        default that differs each time must come from the stored `args`.
        """
        problem = "they now validate to other values"
        for source in (given, args):
            try:
                values = self._arguments.parse(source, self._types, self._declared)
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
    approval: True, an `Approval`, or a predicate of `ctx` and any of the arguments, by name.
    timeout: seconds for one attempt; 300.
    retries: further attempts of a read or an idempotent call after an exception; 2.
    concurrent: lets a call that is no read run beside its neighbours.
    repeatable: lets a model make the same write twice in a row, as with a shell or dice.
    max_usd: what one attempt may cost; see `Context.charge`.
    version: what approvals are bound to, in place of a digest of the code that the tool reaches.
    final: makes its result the agent's answer.
    background: in a conversation, lets the turn go on while the call is a run of its own.
    max_result: the tokens past which a model gets only the head and the tail at first; 20,000.
    model_retries: how often in a row the model may correct a call. By default, only making the
        same mistake three times fails the agent.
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
    if item is None:  # `tool(None)` would give a decorator.
        raise DefinitionError("A tool is made from a function, not from None.")
    made = _made_once(item) if inspect.isfunction(item) else item
    made = made if isinstance(made, Tool) else tool(made)
    if isinstance(made, FunctionTool) and made._receiver:
        raise DefinitionError(f"Give the method of an instance, as in shop.{made.spec.name}.")
    return made


def _overridden_by(function: Callable[..., Any]) -> FunctionTool[..., Any] | None:
    """The tool of a base class that this undecorated method stands in for."""
    method = next(filter(inspect.ismethod, layers(function)), None)
    return _tool_among(type(method.__self__).__mro__, label(method)) if method else None


def _tool_among(classes: Iterable[type], name: str) -> FunctionTool[..., Any] | None:
    found = (vars(each).get(name) for each in classes)
    return next((each for each in found if isinstance(each, FunctionTool)), None)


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


def over(given: Json, validated: Json) -> Json:
    """Merge the validated arguments over those that the model gave.

    Everything that the model sent stays visible, even a field that is left out when serialised.
    """
    if isinstance(given, dict) and isinstance(validated, dict):
        return given | {key: over(given.get(key), item) for key, item in validated.items()}
    if isinstance(given, list) and isinstance(validated, list) and len(given) == len(validated):
        return [*map(over, given, validated)]
    return validated
