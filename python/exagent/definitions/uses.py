"""Reads from a function's code which names and attributes it uses."""

import ast
import builtins
import dis
import itertools
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from exagent.definitions.assignments import Chain, Import, chains_in, hints_in
from exagent.definitions.versions import code_version, source_of

READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
USES_ATTRIBUTE = (*READS_ATTRIBUTE, "LOAD_SUPER_ATTR", "STORE_ATTR")
PLAIN_ATTRIBUTES = frozenset({*dir(str), *dir(dict), "context", "run_id", "name", "args"})
"""Those of plain values, of a `Context` and of a `ToolCall`."""


class Uses(NamedTuple):
    """What one function's code refers to."""

    code: CodeType
    version: str
    globals: frozenset[Chain]
    """What it reads from its module, also in its defaults and decorators."""
    cells: frozenset[Chain]
    """What it reads from its closure."""
    attributes: frozenset[str]
    rebinds: frozenset[str]
    """The outer names that it assigns to, which therefore are no constants."""
    hints: frozenset[Chain]
    imports: frozenset[Import]
    """What it imports when it runs."""


_uses: WeakKeyDictionary[FunctionType, Uses] = WeakKeyDictionary()


def uses_of(function: FunctionType) -> Uses:
    if (known := _uses.get(function)) and known.code is function.__code__:
        return known
    source, steps = source_of(function), list(_steps(function.__code__))
    # A function that had only a docstring has no body left.
    text = f"{source} ..." if source and source.endswith(":") else source or ""
    nodes = list(ast.walk(ast.parse(text)))
    heading = [each for node in nodes[1:] for each in _evaluated_at_definition(node)]
    _uses[function] = Uses(
        code=function.__code__,
        version=code_version(function, source),
        globals=_chains(steps, "LOAD_GLOBAL", "LOAD_NAME") | chains_in(heading),
        cells=_chains(steps, "LOAD_DEREF"),
        attributes=_names(steps, *USES_ATTRIBUTE).union(*(c[1:] for c in chains_in(heading))),
        rebinds=_names(steps, "STORE_GLOBAL", "STORE_DEREF"),
        hints=chains_in(hints_in(nodes)),
        imports=frozenset(_imports(steps)),
    )
    return _uses[function]


def may_look_outside(function: Callable[..., Any], fields: Container[str] = ()) -> bool:
    """False only if it is plain that the function's answer follows from its arguments alone.

    Any attribute of theirs that is not among `fields` may be a method or a property of the user's.
    """
    if type(function) is not FunctionType or function.__closure__ or function.__defaults__:
        return True
    uses, namespace = uses_of(function), function.__globals__
    if uses.imports or any(name not in fields for name in uses.attributes - PLAIN_ATTRIBUTES):
        return True
    if {"deps", "state"} & uses.attributes or function.__code__.co_varnames[:1] in (
        ("self",),
        ("cls",),
    ):
        return True

    def is_fixed(name: str) -> bool:
        if name in namespace:
            return name.isupper() and type(namespace[name]) in (str, int, float)
        return hasattr(builtins, name) and name not in ("open", "input", "getattr", "print")

    return bool(function.__kwdefaults__) or not all(is_fixed(chain[0]) for chain in uses.globals)


def returns_only_none(function: FunctionType) -> bool:
    """Whether the function can return, and never does so with a value."""
    returned = set()
    for before, step in itertools.pairwise(dis.get_instructions(function)):
        if step.opname == "RETURN_CONST":
            returned.add(step.argval is None)
        elif step.opname == "RETURN_VALUE":
            is_none = (before.opname, before.argval) == ("LOAD_CONST", None)
            returned.add(is_none and not step.is_jump_target)
    return returned == {True}


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _steps(each)


def _names(steps: list[dis.Instruction], *kinds: str) -> frozenset[str]:
    return frozenset(step.argval for step in steps if step.opname in kinds)


def _chains(steps: list[dis.Instruction], *kinds: str) -> frozenset[Chain]:
    found = set()
    for index, step in enumerate(steps):
        if step.opname in kinds:
            after = map(steps.__getitem__, range(index + 1, len(steps)))
            reads = itertools.takewhile(lambda each: each.opname in READS_ATTRIBUTE, after)
            found.add((step.argval, *(each.argval for each in reads)))
    return frozenset(found)


def _imports(steps: list[dis.Instruction]) -> Iterator[Import]:
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":  # The two steps before it give its level and its names.
            module = "." * steps[index - 2].argval + step.argval
            yield from (Import(module, name) for name in steps[index - 1].argval or [None])


def _evaluated_at_definition(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.arguments):
        return [*node.defaults, *filter(None, node.kw_defaults)]
    return getattr(node, "decorator_list", [])
