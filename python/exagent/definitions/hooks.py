"""`Hooks`: functions that see, change or stop what an agent sends and gets."""

from collections.abc import Callable, Iterable
from typing import Any

from attrs import frozen

from exagent.definitions.signatures import Binder, binder
from exagent.definitions.uses import may_look_outside
from exagent.definitions.versions import version_of
from exagent.values.errors import DefinitionError

TAKES = {
    "before_model": ["request"],
    "after_model": ["response"],
    "before_tool": ["call"],
    "after_tool": ["call", "result"],
}


@frozen(kw_only=True)
class Hooks:
    """A set of functions that are called before and after an agent's requests and tool calls.

    Each is sync or async, takes the arguments that it wants by name, and returns None to change
    nothing. A hook may be called again if a crash loses its result, so it should have no side
    effects.
    """

    before_model: Callable[..., Any] | None = None
    """Takes `ctx` and `request`. May return `request.replace(instructions=, tools=, settings=)`."""
    after_model: Callable[..., Any] | None = None
    """Takes `ctx` and `response`. May return other text, or another `ModelResponse`."""
    before_tool: Callable[..., Any] | None = None
    """Takes `ctx` and `call`. May return other arguments, or a `ToolCall` of another tool."""
    after_tool: Callable[..., Any] | None = None
    """Takes `ctx`, `call` and `result`. May return other content for the model."""
    only_watches: bool = False
    """Promises that `after_model` changes nothing, so that text is streamed before it has run."""


class Chains:
    """The functions of several `Hooks`, in the order in which they are called."""

    def __init__(self, hooks: Iterable[Hooks]) -> None:
        given = list(hooks)

        def chain(point: str) -> list[Binder]:
            functions = filter(None, (getattr(each, point) for each in given))
            return [binder(function, TAKES[point]) for function in functions]

        self.before_model, self.after_model, self.before_tool, self.after_tool = map(chain, TAKES)
        self.only_watches = [each.only_watches for each in given if each.after_model]
        """For each `after_model` hook, whether it has promised to change nothing."""
        self.judges = any(may_look_outside(each.before_tool) for each in given if each.before_tool)
        self.version = [version_of(each.before_tool) for each in given if each.before_tool]
        """The versions of the `before_tool` hooks. These hooks can change a call's arguments, so an
        approval is bound to them as well as to the tool."""


def as_hooks(hooks: Hooks | Iterable[Hooks] | None) -> tuple[Hooks, ...]:
    found = tuple(hooks) if isinstance(hooks, Iterable) else () if hooks is None else (hooks,)
    if not all(isinstance(each, Hooks) for each in found):
        raise DefinitionError(f"hooks is a Hooks(...), or a list of them, not {hooks!r}.")
    return found
