"""What exagent needs of a model."""

from collections.abc import Awaitable
from typing import Protocol, runtime_checkable

from exagent.models.prices import Pricing
from exagent.values.messages import Effect, ModelRequest, ModelResponse


@runtime_checkable
class Model(Protocol):
    """Subclass this to inherit the defaults."""

    name: str
    effect: Effect = "read"
    """ "write" for a model whose server-side tools change the world."""
    timeout: float = 600
    overhead_tokens: int = 0
    """The most that the provider adds to the input of a request."""

    @property
    def price(self) -> Pricing | None:
        return None

    def respond(self, request: ModelRequest) -> ModelResponse | Awaitable[ModelResponse]:
        """Send the request once, with no retries. May be async; if not, it runs on a thread.

        Raise `ModelUnavailable` for an outage and `ModelError` for a request that was refused.
        """
