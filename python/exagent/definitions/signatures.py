"""Reads users' functions: their parameters, and how to pass them their arguments."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias, get_origin

from exagent.definitions.context import Context
from exagent.values.errors import DefinitionError

Binder: TypeAlias = Callable[[Context, dict[str, Any]], Callable[[], Any]]
Positional: TypeAlias = Callable[[Context, list[Any]], Callable[[], Any]]


def label(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"{label(function)} is a generator, so calling it would do nothing.")
    try:
        return list(inspect.signature(function, eval_str=True).parameters.values())
    except (AttributeError, NameError, TypeError, ValueError) as error:
        raise DefinitionError(f"Cannot read the signature of {label(function)}: {error}") from error


def is_context(parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    if Context in (annotation, get_origin(annotation)):
        return True
    return parameter.name in ("ctx", "_ctx", "_") and annotation in (parameter.empty, Any)


def binder(function: Callable[..., Any], names: Collection[str]) -> Binder:
    """A callback takes what it asks for by name: `ctx`, any of `names`, or all as `args`."""
    contexts, wholes, wanted = [], [], set[str]()
    for parameter in parameters(function):
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted.update(names)
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise DefinitionError(f"{label(function)} must take {parameter.name!r} by name.")
        elif parameter.name in names:
            wanted.add(parameter.name)
        elif is_context(parameter):
            contexts.append(parameter.name)
        elif parameter.name == "args":
            wholes.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise DefinitionError(
                f"{label(function)} takes {parameter.name!r}, which is none of: "
                + ", ".join(["ctx", *names, "args"])
            )

    wants_all = len(wanted) == len(names)

    def bind(ctx: Context, values: dict[str, Any]) -> Callable[[], Any]:
        given = {**values} if wants_all else {k: v for k, v in values.items() if k in wanted}
        for name in contexts:
            given[name] = ctx
        for name in wholes:
            given[name] = values
        return partial(function, **given)

    return bind


def positional(function: Callable[..., Any], count: int) -> Positional:
    """A flow's function takes its `count` values in order, after `ctx` if it wants that."""
    try:
        own = (
            []
            if inspect.isbuiltin(function) or isinstance(function, type)
            else parameters(function)
        )
        wants_context = bool(own) and own[0].name != "_" and is_context(own[0])
        if own or inspect.isfunction(function):
            inspect.Signature(own).bind(*range(count + wants_context))
    except TypeError:
        raise DefinitionError(
            f"{label(function)} must take {count} values, after any ctx."
        ) from None
    if wants_context:
        return lambda ctx, values: partial(function, ctx, *values)
    return lambda _, values: partial(function, *values)
