"""Stops a tool between two lines of its own function, as a kill would."""

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, Self

from exagent.definitions.direct_calls import running_tool


class Killed(BaseException):
    """Unwinds a tool whose process has been killed."""


class Tripwire:
    """Counts the places at which tools could be killed, while it is entered."""

    def __init__(self, places: int, kill: Callable[[str], None]) -> None:
        """After so many, `kill` is told where the tool is, and the tool is unwound."""
        self._left, self._kill = places, kill

    @property
    def has_tripped(self) -> bool:
        return self._left < 0

    def __enter__(self) -> Self:
        self._tracer = sys.gettrace()
        sys.settrace(self._follow)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._tracer)
        self._left = -1  # A tool that is waiting keeps its tracer.

    def _follow(self, frame: FrameType, *_: object) -> Any:
        """What a tool calls is left whole, since that may be a mock of the outside world."""
        tool = None if self.has_tripped else running_tool()
        return self._count if tool and frame.f_code is _code_of(tool.function) else None

    def _count(self, frame: FrameType, event: str, _: object) -> Any:
        if not self.has_tripped and (place := _place(frame, event)):
            self._left -= 1
            if self.has_tripped:
                self._kill(f" inside {frame.f_code.co_name}, {place}")
                raise Killed
        return self._count


def _code_of(function: Any) -> CodeType | None:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _code_of(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__code__", None)


def _place(frame: FrameType, event: str) -> str | None:
    code = frame.f_code
    if event == "line" and frame.f_lineno not in _lines_that_clean_up(code.co_filename):
        return f"before line {frame.f_lineno}"
    is_over = dis.opname[code.co_code[frame.f_lasti]] in ("RETURN_VALUE", "RETURN_CONST")
    return "as it returns" if event == "return" and is_over else None


@cache
def _lines_that_clean_up(file: str) -> set[int]:
    """An exception at one of these would leave a lock held, which a real kill does not."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.With | ast.AsyncWith | ast.Try):
            lines.update(range(node.lineno, max(node.body[0].lineno, node.lineno + 1)))
        for statement in getattr(node, "finalbody", ()):
            lines.update(range(statement.lineno, statement.end_lineno + 1))
    return lines
