"""What a run may spend, and what it has spent."""

from decimal import Decimal
from typing import Any, Literal, TypeAlias

from attrs import Attribute, field, frozen

from exagent.values.errors import InvalidInput
from exagent.values.money import Dollars, dollars

MIN_SLOT = 4 << 10
MAX_SLOT = 32 << 20

Accuracy: TypeAlias = Literal["reported", "estimated", "unknown"]


def _whole(least: int = 0, most: int = 2**62) -> Any:
    def check(_: object, attribute: "Attribute[object]", value: object) -> None:
        if value is not None and not (type(value) is int and least <= value <= most):
            wanted = f"of at least {least}" if most == 2**62 else f"from {least} to {most}"
            raise InvalidInput(
                f"Budget.{attribute.name} must be a whole number {wanted}, not {value!r}"
            )

    return check


def _seconds(_: object, __: object, value: Any) -> None:
    if value is not None and not (type(value) in (int, float) and 0 <= value < 10**12):
        raise InvalidInput(f"Budget.seconds must be a number from 0 to 10**12, not {value!r}")


def _usd(amount: Dollars | None) -> Decimal | None:
    return None if amount is None else dollars(amount)


@frozen(kw_only=True)
class Budget:
    """Limits for a run or an agent. `None` is no limit, except for `bytes` and `slot`."""

    steps: int | None = field(default=None, validator=_whole())
    """The limit on model requests."""
    seconds: float | None = field(default=None, validator=_seconds)
    """The limit on active time. Time spent waiting for a person does not count."""
    tokens: int | None = field(default=None, validator=_whole())
    usd: Decimal | None = field(default=None, converter=_usd)
    effects: int | None = field(default=None, validator=_whole())
    """The limit on attempts of tools that are not reads."""
    tool_calls: int | None = field(default=None, validator=_whole())
    """The limit on attempts of all tools."""
    concurrency: int | None = field(default=None, validator=_whole())
    """The limit on effects that are in flight at once."""
    bytes: int | None = field(default=None, validator=_whole())
    """The limit on the size of the journal, which is 256 MiB by default."""
    slot: int | None = field(default=None, validator=_whole(MIN_SLOT, MAX_SLOT))
    """The room that every effect reserves for its result: 1 MiB by default."""


@frozen(kw_only=True)
class Usage:
    """What a node and its children have spent. A model fills in only the token fields."""

    input_tokens: int = 0
    """All input, including the cached tokens and those written to a cache."""
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    """The part of `cache_write_tokens` that is cached for an hour. Only pricing reads this."""
    accuracy: Accuracy = "reported"
    """The worst accuracy among the requests. A request whose usage is unknown is counted at the
    amount that was reserved for it."""
    usd: Decimal | None = None
    """The cost in dollars, or None if a model has no known price."""
    steps: int = 0
    tool_calls: int = 0
    effects: int = 0
    seconds: float = 0
    bytes: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens
