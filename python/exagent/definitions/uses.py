"""Reads from a function's code which names and attributes it uses."""

import ast
import dis
import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from exagent.definitions.assignments import names_in
from exagent.definitions.versions import code_version, source_of


class Uses(NamedTuple):
    """What one function's code refers to."""

    code: CodeType
    version: str
    names: frozenset[str]
    attributes: frozenset[str]
    rebinds: frozenset[str]
    """The outer names that it assigns to, which therefore are no constants."""
    hinted: frozenset[str]
    imports: frozenset[str]
    """The modules that it imports when it runs."""


_uses: WeakKeyDictionary[FunctionType, Uses] = WeakKeyDictionary()


def uses_of(function: FunctionType) -> Uses:
    if (known := _uses.get(function)) and known.code is function.__code__:
        return known
    source, found = source_of(function), defaultdict[str, set[str]](set)
    for code in _nested(function.__code__):
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, taken = steps[index - 2].argval, steps[index - 1].argval or ()
                module = "." * level + step.argval
                joint = "." * bool(step.argval)
                found["imports"] |= {module, *(module + joint + each for each in taken)}
            elif isinstance(step.argval, str):
                found[step.opname].add(step.argval)
    defaults: list[ast.expr] = []
    hints: list[ast.expr] = []
    for node in ast.walk(ast.parse(_parsable(source))):
        if isinstance(node, ast.arguments):
            defaults += filter(None, [*node.defaults, *node.kw_defaults])
        elif isinstance(node, ast.arg) and node.annotation:
            hints.append(node.annotation)
    attributes = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
    _uses[function] = Uses(
        code=function.__code__,
        version=code_version(function, source),
        names=names_in(*defaults) | found["LOAD_GLOBAL"] | found["LOAD_NAME"],
        attributes=frozenset(name for each in attributes for name in found[each]),
        rebinds=frozenset(found["STORE_GLOBAL"] | found["STORE_DEREF"]),
        hinted=names_in(*hints),
        imports=frozenset(found["imports"]),
    )
    return _uses[function]


def _parsable(source: str | None) -> str:
    """A function that had only a docstring has no body left."""
    return f"{source} ..." if source and source.endswith(":") else source or ""


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def returns_only_none(function: FunctionType) -> bool:
    """Whether the function can return, and never does so with a value."""
    steps, returned = list(dis.get_instructions(function)), set()
    for before, step in itertools.pairwise(steps):
        if step.opname == "RETURN_CONST":
            returned.add(step.argval is None)
        elif step.opname == "RETURN_VALUE":
            is_none = (before.opname, before.argval) == ("LOAD_CONST", None)
            returned.add(is_none and not step.is_jump_target)
    return returned == {True}
