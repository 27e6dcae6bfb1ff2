"""Reads users' functions: their parameters, their arguments' schema and their version."""

import ast
import inspect
import textwrap
import warnings
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from types import CodeType
from typing import Any, TypeAlias, get_origin

from exagent._native import digest
from exagent.definitions.context import Context
from exagent.values.errors import DefinitionError
from exagent.values.normalise import Json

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


def version_of(function: Callable[..., Any]) -> str:
    """A digest of the function's own code, blind to comments, layout and its docstring."""
    target = inspect.unwrap(function)
    if isinstance(target, partial):
        bound = [*enumerate(target.args), *target.keywords.items()]
        plain = [[k, repr(v)] for k, v in bound if isinstance(v, str | int | float)]
        return digest([version_of(target.func), plain])
    if not inspect.isroutine(target):
        target = type(target).__call__
    code = getattr(target, "__code__", None)
    return digest(_source(target) or (_bytecode(code) if code else label(target)))


def _source(function: Callable[..., Any]) -> str | None:
    if function.__name__ == "<lambda>":  # Its source is the whole of the lines that it is on.
        return None
    try:
        # A deploy may have replaced the file since this code was loaded from it.
        if _identity(function.__code__) not in _code_in("".join(inspect.findsource(function)[0])):
            return None
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    if not isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    # What @tool's own options change about a call is in its contract already.
    tree.decorator_list = [
        each
        for each in tree.decorator_list
        if ast.unparse(each).partition("(")[0].rpartition(".")[2] != "tool"
    ]
    return ast.unparse(tree)


@lru_cache(maxsize=64)
def _code_in(source: str) -> set[str]:
    with warnings.catch_warnings(action="ignore"):
        todo, found = [compile(source, "", "exec", dont_inherit=True)], set()
    while todo:
        found.add(_identity(code := todo.pop()))
        todo += (each for each in code.co_consts if isinstance(each, CodeType))
    return found


def _identity(code: CodeType) -> str:
    return digest([code.co_firstlineno, _bytecode(code)])


def _bytecode(value: object) -> Json:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, value.co_varnames, _bytecode(value.co_consts)]
    if isinstance(value, tuple):
        return [_bytecode(item) for item in value]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)
