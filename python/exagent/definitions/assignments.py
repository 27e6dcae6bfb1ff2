"""Reads from a module's source how it gives each name a value.

A constant's version comes from there, since its value may differ between processes.
"""

import ast
import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, TypeAlias

Chain: TypeAlias = tuple[str, ...]
"""A name, and the attributes that are read from it one after another."""
Def: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

FILLERS = ("update", "append", "extend", "add", "setdefault")
"""The methods with which a module fills a constant after it has assigned it."""


class Statement(NamedTuple):
    """One statement that sets a name, with the conditions that it stands under."""

    text: str
    chains: frozenset[Chain]
    attributes: frozenset[str]
    hints: frozenset[Chain]


class Import(NamedTuple):
    """Where an import takes a name from."""

    module: str
    """It begins with dots if the import is relative."""
    name: str | None
    """None if the module itself is bound."""


class Assignments:
    """The statements of one module that set its names, and those of its classes."""

    def __init__(self, source: str) -> None:
        self.of_name: dict[str, list[Statement]] = defaultdict(list)
        """An attribute of a class is under `Class.name`, also if `__init__` sets it."""
        self.imports: dict[str, list[Import]] = defaultdict(list)
        self._definitions: dict[str, list[Def]] = defaultdict(list)
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        self.rebound = defaultdict[str, set[str]](set)
        """For each function, by its name: the variables in it that a closure assigns to."""
        self._read(tree.body, "", [])

    def definitions(self, name: str) -> list[Statement]:
        """Each `def` or `class` of this name, whole but for its docstrings."""
        return [statement(_without_docstrings(each)) for each in self._definitions.get(name, ())]

    def fields_of(self, cls: str) -> list[str]:
        return [name.removeprefix(f"{cls}.") for name in self.of_name if name.startswith(f"{cls}.")]

    def _read(self, body: Iterable[ast.AST], prefix: str, conditions: list[ast.AST]) -> None:
        for node in body:
            if isinstance(node, Def):
                self._definitions[prefix + node.name].append(node)
                self._read_definition(node, prefix, conditions)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, origin in () if prefix else imports_in(node):
                    self.imports[name].append(origin)
            elif not isinstance(node, ast.expr):
                heading = [*_heading(node)]
                for target in _targets(node):
                    found = statement(*(heading or [node]), *conditions)
                    self.of_name[prefix + _root(target)].append(found)
                self._read(ast.iter_child_nodes(node), prefix, conditions + heading)

    def _read_definition(self, node: Def, prefix: str, conditions: list[ast.AST]) -> None:
        if isinstance(node, ast.ClassDef):
            self._read(node.body, f"{prefix}{node.name}.", conditions)
            return
        inner = list(ast.walk(node))
        classes = [each for each in inner if isinstance(each, ast.ClassDef)]
        self._read(classes, f"{prefix}{node.name}.<locals>.", [])
        self.rebound[node.name].update(*(it.names for it in inner if type(it) is ast.Nonlocal))
        outer = {name for each in inner if type(each) is ast.Global for name in each.names}
        for each in inner:
            for target in _targets(each) if isinstance(each, ast.Assign | ast.AnnAssign) else ():
                match target:
                    case ast.Attribute(ast.Name("self"), name) if node.name.endswith("init__"):
                        feeders = _assigning({chain[0] for chain in chains_in([each])}, inner)
                        self.of_name[prefix + name].append(statement(*feeders, each, node.args))
                    case ast.Name(name) if name in outer:
                        self.of_name[name].append(statement(each))
                    case _:
                        pass


@lru_cache(maxsize=256)
def assignments_in(source: str) -> Assignments:
    return Assignments(source)


def statement(*nodes: ast.AST) -> Statement:
    found = [each for node in nodes for each in ast.walk(node)]
    return Statement(
        text="\n".join(map(ast.unparse, nodes)),
        chains=chains_in(nodes),
        attributes=frozenset(each.attr for each in found if type(each) is ast.Attribute),
        hints=chains_in(hints_in(found)),
    )


def chains_in(nodes: Iterable[ast.AST]) -> frozenset[Chain]:
    found = set()
    for base in (each for node in nodes for each in ast.walk(node)):
        attributes: list[str] = []
        while isinstance(base, ast.Attribute):
            attributes.insert(0, base.attr)
            base = base.value
        if isinstance(base, ast.Name) and isinstance(base.ctx, ast.Load):
            found.add((base.id, *attributes))
    return frozenset(found)


def hints_in(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The type hints that these nodes carry, and what is quoted in them."""
    for node in nodes:
        if hint := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield hint
            for part in ast.walk(hint):
                if isinstance(part, ast.Constant) and isinstance(part.value, str):
                    with (
                        suppress(SyntaxError, ValueError),
                        warnings.catch_warnings(action="ignore"),
                    ):
                        yield ast.parse(part.value, mode="eval")


def imports_in(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    for each in node.names:
        if isinstance(node, ast.ImportFrom):
            yield (
                each.asname or each.name,
                Import("." * node.level + (node.module or ""), each.name),
            )
        else:
            package = each.name.partition(".")[0]
            yield each.asname or package, Import(each.name if each.asname else package, None)


def _heading(node: ast.AST) -> Iterator[ast.AST]:
    """What decides whether, or with what, the body of a compound statement runs."""
    match node:
        case ast.If(test) | ast.While(test) | ast.Match(test) | ast.For(iter=test):
            yield test
        case ast.With(items):
            yield from (item.context_expr for item in items)
        case _:
            pass


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Assign(targets) | ast.Tuple(targets, ast.Store()):
            for target in targets:
                yield from _targets(target) if isinstance(target, ast.Tuple) else [target]
        case ast.AnnAssign(target) | ast.AugAssign(target) | ast.For(target):
            yield from _targets(target) if isinstance(target, ast.Tuple) else [target]
        case ast.withitem(optional_vars=ast.expr() as target):
            yield target
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in FILLERS:
            yield target
        case _:
            pass


def _assigning(names: set[str], nodes: list[ast.AST]) -> list[ast.AST]:
    """The statements that give these local variables their values."""
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    return [n for n in assignments if any(getattr(t, "id", None) in names for t in _targets(n))]


def _root(target: ast.expr) -> str:
    while isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        target = target.value
    return target.id if isinstance(target, ast.Name) else ""


def _without_docstrings(definition: Def) -> ast.AST:
    bare = copy.deepcopy(definition)
    for node in ast.walk(bare):
        if isinstance(node, Def) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return bare
