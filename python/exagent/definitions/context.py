"""What a tool, or any other function of the user's, knows about its run."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any, Generic

from attrs import define, field
from typing_extensions import TypeVar

from exagent.values.errors import DefinitionError
from exagent.values.money import Dollars, dollars
from exagent.values.normalise import Json

Deps = TypeVar("Deps", default=Any)


@define
class Context(Generic[Deps]):
    """The `ctx` argument, which tells a tool or another user function about its run."""

    run_id: str
    context: Json
    """The JSON that the run was started with. The model never sees it."""
    deps: Deps = field(repr=False)
    idempotency_key: str = ""
    """A key that is the same on every attempt of one call, and differs between calls."""
    answers: tuple[Json, ...] = ()
    """The answers that people have given to a verifier's questions about this output."""
    _spawn: Callable[[Any, object, str | None], Awaitable[Any]] | None = field(
        default=None, repr=False
    )
    charged: Decimal | None = field(default=None, init=False)

    async def run(self, child: Any, input: object, *, key: str | None = None) -> Any:
        """Run an agent, flow or tool under this run's budget and permissions, and give its output.

        `key` names the child within this call, and defaults to a digest of its name and input. If
        the child must wait, this tool is ended and later entered again, and the same key then finds
        the same child. Raises `RunError` if the child fails.
        """
        if self._spawn is None:
            raise DefinitionError("Only a tool can use ctx.run, and only inside a run.")
        return await self._spawn(child, input, key)

    def charge(self, usd: Dollars) -> None:
        """Add to what this attempt has cost. Without a charge, it costs the tool's `max_usd`."""
        self.charged = (self.charged or 0) + dollars(usd)
