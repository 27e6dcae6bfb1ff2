"""What tokens cost: the user's own price, or the list price from genai-prices."""

import math
from decimal import Decimal
from typing import TYPE_CHECKING, Protocol

from attrs import field, frozen

from exagent.core.policy import Rates
from exagent.values.budget import Usage
from exagent.values.money import Dollars, dollars

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

MILLION = 10**6


class Pricing(Protocol):
    @property
    def rates(self) -> Rates:
        """The highest rates that could apply, for reserving."""

    def cost(self, usage: Usage) -> Decimal: ...


def _rate(amount: Dollars) -> Decimal:
    return dollars(amount)


def _optional_rate(amount: Dollars | None) -> Decimal | None:
    return None if amount is None else dollars(amount)


@frozen
class Price:
    """Dollars per million tokens. Cache reads and writes cost as much as input unless given."""

    input: Decimal = field(converter=_rate)
    output: Decimal = field(converter=_rate)
    cached_input: Decimal | None = field(default=None, converter=_optional_rate)
    cache_write: Decimal | None = field(default=None, converter=_optional_rate)

    @property
    def rates(self) -> Rates:
        version = "/".join(map(str, (self.input, self.output, *self._cache_rates())))
        return _rates(max(self.input, *self._cache_rates()), self.output, f"own {version}")

    def cost(self, usage: Usage) -> Decimal:
        read, write = self._cache_rates()
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        cached = usage.cached_tokens * read + usage.cache_write_tokens * write
        return (fresh * self.input + cached + usage.output_tokens * self.output) / MILLION

    def _cache_rates(self) -> tuple[Decimal, Decimal]:
        read, write = self.cached_input, self.cache_write
        return self.input if read is None else read, self.input if write is None else write


@frozen
class ListPrice:
    provider: "Provider"
    model: "ModelInfo"
    rates: Rates

    def cost(self, usage: Usage) -> Decimal:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            **({"cache_write_1h_tokens": long} if (long := usage.long_cache_write_tokens) else {}),
        )
        return self.model.calc_price(counts, self.provider).total_price


def list_price(name: str, url: str) -> ListPrice | None:
    """From the snapshot that genai-prices ships. The same model elsewhere has another price."""
    import genai_prices
    from genai_prices.types import ModelPrice, TieredPrices

    try:
        found = genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=url)
    except LookupError:
        return None
    prices = found.model.prices
    periods = [prices] if isinstance(prices, ModelPrice) else [each.prices for each in prices]

    def highest(*kinds: str) -> Decimal:
        rates = [Decimal(0)]
        for rate in (getattr(period, kind, None) for period in periods for kind in kinds):
            if isinstance(rate, TieredPrices):
                rates += [rate.base, *(tier.price for tier in rate.tiers)]
            elif rate is not None:
                rates.append(rate)
        return max(rates)

    input = highest("input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
    rates = _rates(input, highest("output_mtok"), f"genai-prices {genai_prices.__version__}")
    return ListPrice(found.provider, found.model, rates)


def _rates(input: Decimal, output: Decimal, version: str) -> Rates:
    """A dollar for a million tokens is a million picodollars for one."""
    return Rates(
        input=math.ceil(input * MILLION), output=math.ceil(output * MILLION), version=version
    )
