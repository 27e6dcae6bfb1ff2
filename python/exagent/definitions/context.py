"""What a tool, or any other function of the user's, knows about its run."""

from decimal import Decimal
from typing import Any, Generic

from attrs import define, field
from typing_extensions import TypeVar

from exagent.values.money import Dollars, dollars
from exagent.values.normalise import Json

Deps = TypeVar("Deps", default=Any)


@define
class Context(Generic[Deps]):
    run_id: str
    context: Json
    """The JSON that the run was started with. The model never sees it."""
    deps: Deps = field(repr=False)
    idempotency_key: str = ""
    """The same on every attempt of one call, and different for every other call."""
    answers: tuple[Json, ...] = ()
    """In a verifier: what people have answered to its questions about this output."""
    charged: Decimal | None = field(default=None, init=False)

    def charge(self, usd: Dollars) -> None:
        """Add to what this attempt has cost. Without a charge, it costs the tool's `max_usd`."""
        self.charged = (self.charged or 0) + dollars(usd)
