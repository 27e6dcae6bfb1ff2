"""What the runtime needs of a tool, and of a source of tools."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Unpack, runtime_checkable

from exagent.core.types.policy import ToolPolicy
from exagent.definitions.approval import Findings
from exagent.definitions.context import Context
from exagent.definitions.tool_options import Options
from exagent.values.messages import ToolSpec
from exagent.values.normalise import Json

if TYPE_CHECKING:
    from exagent.definitions.tools import FunctionTool


class Tool:
    """The base of every tool. `@tool` and `Tool.from_schema` make one.

    In its methods, `given` is the arguments as the model sent them, and `args` is the validated
    arguments.
    """

    spec: ToolSpec
    timeout: float | None

    if TYPE_CHECKING:

        @property
        def policy(self) -> ToolPolicy: ...

    @staticmethod
    def from_schema(
        function: Callable[..., Any], schema: Json, **options: Unpack[Options]
    ) -> "FunctionTool[..., Any]":
        """Make a tool whose arguments a JSON schema describes, with any options of `@tool`.

        The function takes them by name, as `**arguments` or as the dict `args`, and may take `ctx`.
        """
        from exagent.definitions.schema_tools import SchemaTool

        return SchemaTool(function, schema, options)

    def check(self, ctx: Context, given: Json) -> tuple[Json, bool | Awaitable[bool] | Findings]:
        """Return the validated arguments, and whether the call needs approval.

        In place of that, it may give what each part of an `Approval` comes to, by name.

        Raises `ModelRetry` for invalid arguments. This is used only if the policy has no
        `validate`.
        """
        raise NotImplementedError

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        """Return a sync or async function that makes the call and takes no arguments."""
        raise NotImplementedError

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        """Like `bind`, but for the reconciler. This is used only if the policy has `settle_ms`."""
        raise NotImplementedError


@runtime_checkable
class ToolServer(Protocol):
    """A source of tools that are known only once a server has been asked.

    It goes in an agent's `tools`.
    """

    def open(self) -> "Toolbox":
        """Open a `Toolbox`. Each runtime calls this once, on its loop, and closes the result."""


class Toolbox(Protocol):
    """An opened `ToolServer`, which one runtime asks for the current tools."""

    async def tools(self, taken: Collection[str]) -> Sequence[Tool]:
        """Return the current tools, none of which may have a name in `taken`.

        The runtime calls this each time that it starts or resumes a run.
        """

    async def close(self) -> None: ...
