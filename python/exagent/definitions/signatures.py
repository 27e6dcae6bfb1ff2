"""Reads users' functions: their parameters, and how to pass them their arguments."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from inspect import Parameter
from typing import Any, TypeAlias

from exagent.definitions.context import Context
from exagent.definitions.hints import Hints, outermost
from exagent.values.errors import DefinitionError

Binder: TypeAlias = Callable[[Context, dict[str, Any]], Callable[[], Any]]
Positional: TypeAlias = Callable[[Context, list[Any]], Callable[[], Any]]

CONTEXT_NAMES = ("ctx", "_ctx", "_")
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
WRONG_ARGUMENTS = re.compile(r"(\S+)\(\) (missing|takes|got) ")
UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # From 3.14, `inspect.signature` would evaluate every hint.
    from annotationlib import Format

    UNEVALUATED["annotation_format"] = Format.FORWARDREF


class Signature:
    """The parameters of a callable that its partials and its instance have not yet bound."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.label, found = label(function), list(layers(function))
        called = next((each for each in found if inspect.isfunction(each)), None)
        if inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called):
            raise DefinitionError(f"{self.label} is a generator, so calling it would do nothing.")
        try:
            self.parameters = _parameters(function)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"Cannot read the signature of {self.label}: {error}") from error
        self.bound: dict[str, Any] = {}
        """The arguments that partials have fixed, by name."""
        for each in reversed(found):
            if isinstance(each, partial):
                leading = [p.name for p in _parameters(each.func) if p.kind in BY_POSITION]
                self.bound |= dict(zip(leading, each.args, strict=False)) | each.keywords
        self.parameters = [each for each in self.parameters if each.name not in self.bound]
        instance = next((each.__self__ for each in found if inspect.ismethod(each)), None)
        self.instance = instance
        """What the callable is a method of, if anything."""
        self._innermost = found[-1]
        self._hints = Hints(found[-1], instance if isinstance(instance, type) else type(instance))

    @property
    def all_names(self) -> list[str]:
        """The names of all the underlying function's parameters, including the bound ones."""
        return [each.name for each in _parameters(self._innermost)]

    @property
    def receiver(self) -> str | None:
        """The first parameter's name, if this is a method that is not bound yet."""
        first = self.parameters[0].name if self.parameters else None
        return first if first in ("self", "cls") else None

    def with_type(self, parameter: Parameter) -> Parameter:
        try:
            return parameter.replace(annotation=self._hints.resolve(parameter.annotation))
        except Exception as error:
            raise DefinitionError(
                f"Cannot read the type of {parameter.name!r} in {self.label}: {error}. The type "
                "must be defined, or importable, by the time that the tool is made."
            ) from error

    def hints(self) -> dict[str, Any]:
        """The hints that can be resolved, by the name of each parameter, and under "return"."""
        written = {each.name: each.annotation for each in self.parameters}
        with suppress(TypeError, ValueError):
            written["return"] = inspect.signature(self._innermost, **UNEVALUATED).return_annotation
        resolved = {}
        for name, hint in written.items():
            with suppress(Exception):
                if hint is not Parameter.empty:
                    resolved[name] = self._hints.resolve(hint)
        return resolved

    def is_context(self, parameter: Parameter) -> bool:
        hint, is_named_so = outermost(parameter.annotation), parameter.name in CONTEXT_NAMES
        if isinstance(hint, str):
            try:
                hint = outermost(self._hints.resolve(hint))
            except Exception:
                return is_named_so or hint.rpartition(".")[2] == "Context"
        if isinstance(hint, type) and issubclass(hint, Context):
            return True
        return is_named_so and hint in (parameter.empty, Any, object)


def hints_of(function: Callable[..., Any]) -> Callable[[], dict[str, Any]]:
    """Return a function that gives a callable's hints. Most are never needed, so it is lazy.

    Those of a nested function are resolved now, while the names around it can still be seen.
    """
    if inspect.isbuiltin(function) or isinstance(function, type):
        return lambda: {"return": function}
    hints = cache(lambda: Signature(function).hints())
    if any("<locals>" in getattr(each, "__qualname__", "") for each in layers(function)):
        hints()
    return hints


def layers(function: Any) -> Iterator[Any]:
    """Yield the callable and then each one that it wraps, down to the function with the code."""
    while function is not None:
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            has_call = inspect.isfunction(getattr(type(function), "__call__", None))  # noqa: B004
            function = function.__call__ if has_call and not isinstance(function, type) else None


def label(function: object) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def binder(
    function: Callable[..., Any], names: Collection[str], fixed: Mapping[str, Any] | None = None
) -> Binder:
    """Return a function that binds a callback to the values that its parameters name.

    The callback may ask for `ctx`, for any of `names`, or for all of them as `args`. It may also
    ask for any of the `fixed` values, which are the same in every call.
    """
    signature, fixed = Signature(function), fixed or {}
    contexts, wholes, wanted, constants = [], [], set[str](), dict[str, Any]()
    for parameter in signature.parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted.update(set(names) - signature.bound.keys())
            constants |= {k: v for k, v in fixed.items() if k not in signature.bound}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            raise DefinitionError(f"{label(function)} must take {parameter.name!r} by name.")
        elif parameter.name in names:
            wanted.add(parameter.name)
        elif parameter.name in fixed:
            constants[parameter.name] = fixed[parameter.name]
        elif signature.is_context(parameter):
            contexts.append(parameter.name)
        elif parameter.name == "args":
            wholes.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise DefinitionError(
                f"{label(function)} takes {parameter.name!r}, which is none of: "
                + ", ".join(["ctx", *names, "args"])
            )

    wants_all = len(wanted) == len(names)
    leading = [each for each in signature.parameters if each.kind is each.POSITIONAL_ONLY]

    def bind(ctx: Context, values: dict[str, Any]) -> Callable[[], Any]:
        taken = values if wants_all else {k: v for k, v in values.items() if k in wanted}
        given = {**constants, **taken}
        for name in contexts:
            given[name] = ctx
        for name in wholes:
            given[name] = {**fixed, **values}
        if not leading:
            return partial(function, **given)
        first = [given.pop(each.name, each.default) for each in leading]
        return partial(function, *first, **given)

    return bind


def positional(function: Callable[..., Any], count: int) -> Positional:
    """Return a function that binds a flow's callback to `count` positional values.

    The values follow `ctx`, if the callback takes that first.
    """
    if inspect.isbuiltin(function) or isinstance(function, type):
        return lambda _, values: partial(function, *values)
    signature = Signature(function)
    own = signature.parameters
    wants_context = bool(own) and own[0].name != "_" and signature.is_context(own[0])
    try:
        if own or inspect.isfunction(function):
            inspect.Signature(own).bind(*range(count + wants_context))
    except TypeError:
        raise DefinitionError(
            f"{label(function)} must take {count} values, after any ctx."
        ) from None
    if wants_context:
        return lambda ctx, values: partial(function, ctx, *values)
    return lambda _, values: partial(function, *values)


def was_not_entered(call: Callable[[], Any], error: TypeError) -> bool:
    """Whether the error is Python's refusal to call the function, or one of its wrappers, with
    the arguments that it was given. The function's own code has then not run."""
    functions = [each for each in layers(call) if inspect.isfunction(each)]
    ran = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    refused = WRONG_ARGUMENTS.match(str(error))
    if refused is None or not functions or functions[-1].__code__ in ran:
        return False
    return any(refused[1] == each.__qualname__ for each in functions)


def _parameters(function: Any) -> list[Parameter]:
    """Return the parameters that a callable still takes.

    `inspect.signature` is not enough: it lets a partial's keywords be overridden, and it overlooks
    a partial that has been through `update_wrapper`.
    """
    if isinstance(function, partial):
        return _unbound(_parameters(function.func), len(function.args), function.keywords)
    if inspect.ismethod(function):
        return _unbound(_parameters(function.__func__), 1, {})
    if hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        return _parameters(function.__wrapped__)
    return list(inspect.signature(function, **UNEVALUATED).parameters.values())


def _unbound(parameters: list[Parameter], count: int, keywords: Collection[str]) -> list[Parameter]:
    # This raises for a misspelt keyword, which would let the model set the intended parameter.
    taken = inspect.Signature(parameters).bind_partial(*range(count), **dict.fromkeys(keywords))
    left, follows_keyword = [], False
    for each in parameters:
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name in taken.arguments and not is_variadic:
            follows_keyword |= each.name in keywords and each.kind in BY_POSITION
        elif not follows_keyword or each.kind is each.VAR_KEYWORD:
            left.append(each)
        elif each.kind is not each.VAR_POSITIONAL:
            left.append(each.replace(kind=each.KEYWORD_ONLY))
    return left
