"""What the runtime needs of a tool, and of a source of tools."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, Protocol, runtime_checkable

from exagent.core.types.policy import ToolPolicy
from exagent.definitions.approval import Findings
from exagent.definitions.context import Context
from exagent.values.messages import ToolSpec
from exagent.values.normalise import Json


@runtime_checkable
class Tool(Protocol):
    """The interface that the runtime needs of a tool.

    In its methods, `given` is the arguments as the model sent them, and `args` is the validated
    arguments.
    """

    spec: ToolSpec
    timeout: float | None

    @property
    def policy(self) -> ToolPolicy: ...

    def check(self, ctx: Context, given: Json) -> tuple[Json, bool | Awaitable[bool] | Findings]:
        """Return the validated arguments, and whether the call needs approval.

        In place of that, it may give what each part of an `Approval` comes to, by name.

        Raises `ModelRetry` for invalid arguments. This is used only if the policy has no
        `validate`.
        """

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        """Return a sync or async function that makes the call and takes no arguments."""

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        """Like `bind`, but for the reconciler. This is used only if the policy has `settle_ms`."""


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that are known only once a server has been asked.

    It goes in an agent's `tools`.
    """

    def open(self) -> "Toolbox":
        """Open a `Toolbox`. Each runtime calls this once, on its loop, and closes the result."""


class Toolbox(Protocol):
    """An opened `Toolset`, which one runtime asks for the current tools."""

    async def tools(self, taken: Collection[str]) -> Sequence[Tool]:
        """Return the current tools, none of which may have a name in `taken`.

        The runtime calls this each time that it starts or resumes a run.
        """

    async def close(self) -> None: ...
