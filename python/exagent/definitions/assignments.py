"""Reads from a module's source how it gives each name a value.

A constant's version comes from there, since its value may differ between processes.
"""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

FILLERS = ("update", "append", "extend", "add", "setdefault")
"""The methods with which a module fills a constant after it has assigned it."""


class Assignment(NamedTuple):
    """One statement that sets a name, with the conditions that it stands under."""

    text: str
    names: frozenset[str]
    attributes: frozenset[str]


class Import(NamedTuple):
    """Where `from … import` takes a name from."""

    module: str
    """It begins with dots if the import is relative."""
    name: str


class Assignments:
    """The statements of one module that set its names, and those of its classes."""

    def __init__(self, source: str) -> None:
        self.of_name: dict[str, list[Assignment]] = defaultdict(list)
        """An attribute of a class is under `Class.name`, also if `__init__` sets it."""
        self.imports: dict[str, list[Import]] = defaultdict(list)
        with warnings.catch_warnings(action="ignore"):
            self._read(ast.parse(source).body, "", [])

    def _read(self, body: Iterable[ast.AST], prefix: str, conditions: list[ast.expr]) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                self._read(node.body, f"{prefix}{node.name}.", conditions)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._read_function(node, prefix)
            elif isinstance(node, ast.ImportFrom) and not prefix:
                module = "." * node.level + (node.module or "")
                for each in node.names:
                    self.imports[each.asname or each.name].append(Import(module, each.name))
            elif targets := [*_targets(node)]:
                for target in targets:
                    self.of_name[prefix + _root(target)].append(_assignment(node, *conditions))
            elif not isinstance(node, ast.expr):
                test = [node.test] if isinstance(node, ast.If) else []
                test += [node.subject] if isinstance(node, ast.Match) else []
                self._read(ast.iter_child_nodes(node), prefix, conditions + test)

    def _read_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, prefix: str) -> None:
        self._read(node.body, f"{prefix}{node.name}.<locals>.", [])
        for each in ast.walk(node) if node.name in ("__init__", "__post_init__") else ():
            for target in _targets(each):
                match target:
                    case ast.Attribute(ast.Name("self"), name):
                        self.of_name[prefix + name].append(_assignment(each, node.args))
                    case _:
                        pass


@lru_cache(maxsize=256)
def assignments_in(source: str) -> Assignments:
    return Assignments(source)


def names_in(*nodes: ast.AST) -> frozenset[str]:
    found = (each for node in nodes for each in ast.walk(node))
    return frozenset(n.id for n in found if type(n) is ast.Name and type(n.ctx) is ast.Load)


def _assignment(*nodes: ast.AST) -> Assignment:
    found = (each for node in nodes for each in ast.walk(node))
    attributes = frozenset(each.attr for each in found if type(each) is ast.Attribute)
    return Assignment("\n".join(map(ast.unparse, nodes)), names_in(*nodes), attributes)


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Assign(targets) | ast.Tuple(targets, ast.Store()):
            for target in targets:
                yield from _targets(target) if isinstance(target, ast.Tuple) else [target]
        case ast.AnnAssign(target) | ast.AugAssign(target):
            yield target
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in FILLERS:
            yield target
        case _:
            pass


def _root(target: ast.expr) -> str:
    while isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        target = target.value
    return target.id if isinstance(target, ast.Name) else ""
