"""`Toolset`: tools that are chosen anew for each model request."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from exagent._native import digest
from exagent.definitions.context import Context
from exagent.definitions.delegation import AgentOrFlow, Delegation
from exagent.definitions.reach import Composite, reached_from
from exagent.definitions.signatures import binder
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.tools import as_tool
from exagent.definitions.versions import version_of
from exagent.values.errors import DefinitionError

Tools: TypeAlias = Iterable[Tool | Callable[..., Any]]


class Toolset(Composite):
    """Goes in an agent's `tools`, and gives the tools for each of its model requests.

    Give it a function, which may take `ctx`, or override `tools`. Either may be async, and should
    change nothing. After a restart it is asked again, with the `ctx.state` of the step in hand.
    """

    _function: Callable[..., Tools | Awaitable[Tools]] | None = None

    def __init__(self, function: Callable[..., Tools | Awaitable[Tools]] | None = None) -> None:
        if not (callable(function) or (function is None and type(self).tools is not Toolset.tools)):
            raise DefinitionError(
                f"A Toolset takes a function that gives a list of tools, not {function!r}."
            )
        if function:
            binder(function, ())  # A bad signature fails now.
        self._function = function

    def tools(self, ctx: Context) -> Tools | Awaitable[Tools]:
        raise NotImplementedError

    def bind(self, ctx: Context) -> Callable[[], Any]:
        return binder(self._function or self.tools, ())(ctx, {})

    def made_of(self) -> list[object]:
        return [self._function or self.tools]

    @cached_property
    def version(self) -> str:
        """A digest of the code that it reaches, which an approved delegation is bound to."""
        function = self._function or self.tools
        return digest([version_of(function), reached_from(function, loaded_by=math.inf).parts])


def checked_tools(given: object) -> list[Tool]:
    """The tools in what a toolset has returned."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise DefinitionError(f"A Toolset gives a list of tools, not {type(given).__name__}.")
    items = list(given)
    if any(isinstance(item, AgentOrFlow | Delegation) for item in items):
        raise DefinitionError(
            "A Toolset cannot give an agent or a flow. Put that in the agent's `tools`, and drop "
            "it from some requests with a before_model hook."
        )
    return [*map(as_tool, items)]
