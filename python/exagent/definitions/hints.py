"""Reads type hints, however they are spelt: postponed, quoted, or imported for type checkers."""

import ast
import copy
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin, get_type_hints


class Hints:
    """A resolver for one function's type hints, which evaluates a hint only if it is needed."""

    def __init__(self, function: Any, owner: type | None) -> None:
        """`owner` is the class of a method. The method's hints may use that class's attributes."""
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        self._globals = getattr(function, "__globals__", vars(module) if module else {})
        self._function, self._owner = function, owner
        self._locals: dict[str, Any] | None = None

    def resolve(self, hint: Any) -> Any:
        """Evaluate a hint. Raises whatever the evaluation raises, such as `NameError`."""
        if type(hint) is type:
            return hint
        if self._locals is None:
            self._locals = self._enclosing(of_functions=True)
        holder: Any = SimpleNamespace(__annotations__={"hint": hint})
        while True:
            try:
                return get_type_hints(holder, self._globals, self._locals, True)["hint"]
            except NameError as error:
                name = error.name or ""
                if name in self._locals or name not in (found := self._further(name)):
                    raise
                self._locals[name] = found[name]

    def _further(self, name: str) -> dict[str, Any]:
        """Return more names in which to look for one that is missing.

        They come from the module's `if TYPE_CHECKING:` blocks, or else from the function's class.
        """
        names = dict(self._globals)
        self._bind_as_a_type_checker(name, names)
        if name not in names and self._owner and hasattr(self._owner, name):
            return {name: getattr(self._owner, name)}
        return self._enclosing(of_functions=False) | names

    def _bind_as_a_type_checker(self, name: str, names: dict[str, Any]) -> None:
        """Add `name` to `names` by running the `if TYPE_CHECKING:` statement that binds it.

        Statements that it does not need are not run, because they may be slow or import in a
        circle.
        """
        source = "".join(linecache.getlines(self._globals.get("__file__") or ""))
        statement = dict(_for_type_checkers(source)).get(name)
        if statement is None:
            return
        for used in ast.walk(statement):
            if isinstance(used, ast.Name) and used.id != name and used.id not in names:
                self._bind_as_a_type_checker(used.id, names)
        exec(ast.unparse(statement), names)

    def _enclosing(self, *, of_functions: bool) -> dict[str, Any]:
        """Return the variables of the enclosing functions, or classes, that are running now."""
        qualified, found = getattr(self._function, "__qualname__", ""), dict[str, Any]()
        frame: FrameType | None = inspect.currentframe() if "." in qualified else None
        while frame:
            code = frame.f_code
            is_around = frame.f_globals is self._globals and qualified.startswith(
                f"{code.co_qualname}."
            )
            if is_around and bool(code.co_flags & inspect.CO_OPTIMIZED) == of_functions:
                found = {**frame.f_locals, **found}
            frame = frame.f_back
        if of_functions and inspect.isfunction(self._function):
            with suppress(ValueError):  # A closure variable has no value yet.
                found |= inspect.getclosurevars(self._function).nonlocals
        return found


def outermost(hint: Any) -> Any:
    """Return a hint's main type, without its arguments, `Annotated` notes or an `| None`.

    If the hint is still text, so is the result, so that its arguments need not be evaluated.
    """
    if isinstance(hint, ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        with suppress(SyntaxError):
            return ast.unparse(_outermost_node(ast.parse(hint.strip(), mode="eval").body))
        return hint
    if is_alias(get_origin(hint) or hint):
        return outermost(hint.__value__)
    others = [each for each in get_args(hint) if each is not type(None)]
    is_optional = get_origin(hint) in (Union, UnionType) and len(others) == 1
    if get_origin(hint) is Annotated or is_optional:
        return outermost(others[0])
    return get_origin(hint) or hint


def is_alias(hint: Any) -> bool:
    """Whether the hint is an alias made by a `type` statement, or by its backport."""
    return type(hint).__name__ == "TypeAliasType"


def notes_in(hint: Any, within: tuple[Any, ...] = ()) -> Iterator[str]:
    """Yield the `Annotated` notes from anywhere in a hint, whether plain text or a `Doc`."""
    if is_alias(hint) and hint not in within:
        yield from notes_in(hint.__value__, (*within, hint))
    elif get_origin(hint) is Annotated:
        yield from texts_in(hint.__metadata__)
        yield from notes_in(hint.__origin__, within)
    else:
        for argument in get_args(hint):
            yield from notes_in(argument, within)


def texts_in(metadata: Any) -> Iterator[str]:
    for note in metadata:
        if isinstance(text := getattr(note, "documentation", note), str):
            yield inspect.cleandoc(text)


def _outermost_node(node: ast.expr) -> ast.expr:
    match node:
        case ast.Constant(str(text)):
            return _outermost_node(ast.parse(text.strip(), mode="eval").body)
        case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)):
            return _outermost_node(inner)
        case ast.BinOp(ast.Constant(None), ast.BitOr(), inner):
            return _outermost_node(inner)
        case ast.Subscript(generic, inner):
            first, *rest = inner.elts if isinstance(inner, ast.Tuple) and inner.elts else [inner]
            name = ast.unparse(generic).rpartition(".")[2]
            is_optional = name == "Union" and [*map(ast.unparse, rest)] == ["None"]
            wraps = is_optional or name in ("Annotated", "Optional")
            return _outermost_node(first) if wraps else generic
        case _:
            return node


def _for_type_checkers(source: str) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each name bound under `if TYPE_CHECKING:`, with a statement that binds it."""
    for block in ast.walk(ast.parse(source)):
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for statement in block.body:
                match statement:
                    case ast.Import(aliases) | ast.ImportFrom(names=aliases):
                        for alias in aliases:
                            alone = copy.copy(statement)
                            alone.names = [alias]
                            yield alias.asname or alias.name.partition(".")[0], alone
                    case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                        yield name, statement
                    case _:
                        pass
