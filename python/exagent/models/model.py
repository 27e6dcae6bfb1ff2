"""What exagent needs of a model."""

from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from exagent.models.extras import NO_EXTRAS, Extras
from exagent.models.prices import Pricing
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.messages import Effect, ModelRequest, ModelResponse
from exagent.values.text import name

CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
"""Any of these settings gives the output cap, whichever name the provider has for it."""


class Service(NamedTuple):
    """A provider's name, the prefix of its environment variables, and its default address.

    The key in `<prefix>_API_KEY` is sent only to `url`, or to the address in `<prefix>_BASE_URL`.
    """

    name: str
    prefix: str
    url: str


@runtime_checkable
class Model(Protocol):
    """The interface through which exagent calls a model. Subclass it to inherit the defaults."""

    name: str
    effect: Effect = "read"
    """Set this to "write" for a model whose server-side tools have side effects."""
    timeout: float = 600
    retries: int = 2
    """How often to retry after an outage, before a fallback is tried or the run stops."""
    provider: str = "custom"
    """The provider's name in spans and metrics."""
    overhead_tokens: int = 0
    """The most tokens that the provider adds to the input of a request."""

    @property
    def price(self) -> Pricing | None:
        return None

    def output_cap(self, settings: Mapping[str, Any]) -> int | None:
        """Return the limit on a response's tokens under an agent's settings, if there is one."""
        return next((settings[name] for name in CAPS if name in settings), None)

    def default_cap(self, settings: Mapping[str, Any]) -> int | None:
        """Return the cap to start with when the settings give none, if the provider needs one."""
        return None

    def extras(self, settings: Mapping[str, Any]) -> Extras:
        """Return what an agent's settings may add to the bill of a request."""
        return NO_EXTRAS

    def timeout_for(self, cap: int | None) -> float:
        return self.timeout

    def respond(self, request: ModelRequest) -> ModelResponse | Awaitable[ModelResponse]:
        """Send the request once, with no retries. May be async; if not, it runs on a thread.

        Raise `ModelUnavailable` for an outage and `ModelError` for a request that was refused.
        If `request.emit` is set, a model that can stream gives it the pieces as they arrive.
        """


def account_of(model: Model) -> str | None:
    """The account that its requests draw on. A model of your own may have `account` too."""
    account = getattr(model, "account", None)
    try:
        return None if account is None else name("A model's account", account)
    except InvalidInput as error:
        raise DefinitionError(str(error)) from None
