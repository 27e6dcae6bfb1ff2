"""Computes the version of one function's own code. `reach.py` adds the code that it uses.

The version comes from the source if that can be found, because bytecode differs from one Python to
the next.
"""

import ast
import inspect
import textwrap
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from exagent._native import digest
from exagent.definitions.signatures import label
from exagent.values.normalise import Json


def version_of(function: Callable[..., Any]) -> str:
    """Return a digest of the function's own code, ignoring comments, layout and docstring."""
    target = inspect.unwrap(function)
    if isinstance(target, partial):
        bound = [*enumerate(target.args), *target.keywords.items()]
        plain = [[k, repr(v)] for k, v in bound if isinstance(v, str | int | float)]
        return digest([version_of(target.func), plain])
    if not inspect.isroutine(target):
        target = type(target).__call__
    code = getattr(target, "__code__", None)
    return digest(source_of(target) or (_bytecode(code) if code else label(target)))


def code_version(function: FunctionType, source: str | None) -> str:
    """Like `version_of`, but for this very function, and not for one that it wraps."""
    return digest(source or _bytecode(function.__code__))


def source_of(function: Callable[..., Any]) -> str | None:
    """The function's source in a standard layout, if its file still has that."""
    try:
        code = function.__code__
        file = "".join(inspect.findsource(code)[0])
        # A deploy may have replaced the file since this code was loaded from it.
        if _identity(code) not in _code_in(file):
            return None
        if code.co_name == "<lambda>":
            on_its_line = [text for line, text in _lambdas_in(file) if line == code.co_firstlineno]
            return on_its_line[0] if len(on_its_line) == 1 else None
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    if not isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    # Drop `@tool(...)`, because the options that affect a call are already in the tool's contract.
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


@lru_cache(maxsize=64)
def _lambdas_in(source: str) -> list[tuple[int, str]]:
    with warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse(source))
    return [(node.lineno, ast.unparse(node)) for node in nodes if isinstance(node, ast.Lambda)]


def _identity(code: CodeType) -> str:
    return digest([code.co_firstlineno, _bytecode(code)])


def _bytecode(value: object) -> Json:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, value.co_varnames, _bytecode(value.co_consts)]
    if isinstance(value, tuple):
        return [_bytecode(item) for item in value]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)
