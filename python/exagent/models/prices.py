"""What a request costs: by the user's own price, or by the list price from genai-prices."""

import math
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Protocol

from attrs import field, frozen

from exagent.core import Rates
from exagent.models import quirks
from exagent.models.extras import NO_EXTRAS, Extras
from exagent.models.metering import UNCOUNTED, Metered
from exagent.values.budget import Usage
from exagent.values.errors import UnknownPrice
from exagent.values.money import Dollars, dollars, to_pico

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

MILLION = 10**6
OWN_PRICE = "Give the model a price=Price(input=..., output=...)."


class Pricing(Protocol):
    """A model's prices, used to reserve budget before a request and to charge for it afterwards."""

    def rates_for(self, extras: Extras) -> Rates:
        """Return the highest rates that could apply. Raises `UnknownPrice`, which says why."""

    def cost(self, usage: Usage) -> Decimal:
        """Return the cost in dollars of the usage, leaving out any part that has no price."""

    def covers(self, usage: Usage) -> bool:
        """Whether every part of the usage has a price."""

    @property
    def rates(self) -> Rates:
        return self.rates_for(NO_EXTRAS)


def _rate(amount: Dollars) -> Decimal:
    return dollars(amount)


def _optional_rate(amount: Dollars | None) -> Decimal | None:
    return None if amount is None else dollars(amount)


@frozen
class Price(Pricing):
    """A price that the user gives, in dollars per million tokens.

    Cache reads and writes cost as much as input, unless they are given their own rates.
    """

    input: Decimal = field(converter=_rate)
    output: Decimal = field(converter=_rate)
    cached_input: Decimal | None = field(default=None, converter=_optional_rate)
    cache_write: Decimal | None = field(default=None, converter=_optional_rate)
    server_tool: Decimal | None = field(default=None, converter=_optional_rate)
    """The price in dollars of one use of any server-side tool that has a fee."""

    def rates_for(self, extras: Extras) -> Rates:
        version = "/".join(map(str, (self.input, self.output, *self._cache_rates())))
        fees = _most_fees(extras, lambda _: self.server_tool)
        return _rates(max(self.input, *self._cache_rates()), self.output, fees, f"own {version}")

    def cost(self, usage: Usage) -> Decimal:
        read, write = self._cache_rates()
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        cached = usage.cached_tokens * read + usage.cache_write_tokens * write
        fees = sum(_details(usage).tools.values()) * (self.server_tool or 0)
        return (fresh * self.input + cached + usage.output_tokens * self.output) / MILLION + fees

    def covers(self, usage: Usage) -> bool:
        return self.server_tool is not None or not any(_details(usage).tools.values())

    def _cache_rates(self) -> tuple[Decimal, Decimal]:
        read, write = self.cached_input, self.cache_write
        return self.input if read is None else read, self.input if write is None else write


@frozen
class ListPrice(Pricing):
    """A model's list price, from its entry in the snapshot that genai-prices ships."""

    provider: "Provider"
    model: "ModelInfo"

    def rates_for(self, extras: Extras) -> Rates:
        import genai_prices

        if unlisted := self._unlisted(extras.tier):
            raise UnknownPrice(f"There is no list price for {unlisted}. {OWN_PRICE}")
        tiers = [extras.tier]
        if self.provider.id == "openai" and extras.tier.get("service_tier", "auto") == "auto":
            tiers += [{**extras.tier, "service_tier": tier} for tier in quirks.PROJECT_TIERS]
        prices = [each for tier in tiers for each in self._prices(tier)]
        factor = _factor(extras.tier)
        input = ("input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
        return _rates(
            (_highest(prices, *input) or 0) * factor,
            (_highest(prices, "output_mtok", "output_reasoning_mtok") or 0) * factor,
            _most_fees(extras, self._fee)
            + (_highest(prices, "requests_kcount") or 0) / Decimal(1000),
            f"genai-prices {genai_prices.__version__}",
        )

    def cost(self, usage: Usage) -> Decimal:
        details = _details(usage)
        if (stated := self._stated(details)) is not None:
            return stated
        tokens = sum(self._tokens(*part, details.tier) for part in details.parts or [("", usage)])
        fees = sum((self._fee(kind) or 0) * count for kind, count in details.tools.items())
        return tokens * _factor(details.tier) + fees

    def covers(self, usage: Usage) -> bool:
        details = _details(usage)
        return self._stated(details) is not None or not (
            self._unlisted(details.tier)
            or any(count and self._fee(kind) is None for kind, count in details.tools.items())
            or any(name and not self.provider.find_model(name) for name, _ in details.parts)
        )

    def _stated(self, details: Metered) -> Decimal | None:
        return details.stated if self.provider.id in quirks.STATED_COST else None

    def _tokens(self, name: str, usage: Usage, tier: Mapping[str, str]) -> Decimal:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=usage.long_cache_write_tokens or None,
        )
        model = (self.provider.find_model(name) if name else None) or self.model
        return model.calc_price(counts, self.provider, price_context=dict(tier)).total_price

    def _prices(self, tier: Mapping[str, str]) -> Iterator["ModelPrice"]:
        """Yield every set of prices that could apply to this tier, at any date."""
        prices = self.model.prices
        yield from [each.prices for each in prices] if isinstance(prices, list) else [prices]
        for variant in self.model.price_variants or ():
            if variant.when.items() <= tier.items():
                yield variant.prices

    def _unlisted(self, tier: Mapping[str, str]) -> str:
        """Return a tier setting that may cost extra and has no price in the table, or else ""."""
        # A reseller's entry may be another provider's, whose tiers are not the reseller's.
        is_own = any(each is self.model for each in self.provider.models)
        variants = (self.model.price_variants or ()) if is_own else ()
        for name, value in tier.items():
            is_listed = any(each.when.get(name) == value for each in variants)
            if not (is_listed or value in quirks.ORDINARY_TIERS or name == "inference_geo"):
                return f"{name}={value!r}"
        return ""

    def _fee(self, tool: str) -> Decimal | None:
        unit = quirks.LISTED_TOOLS.get(tool)
        per_thousand = _highest([*self._prices({})], f"{unit}_kcount") if unit else None
        return None if per_thousand is None else per_thousand / 1000


def list_price(name: str, url: str) -> ListPrice | None:
    """Look up a model's list price at `url`, because each provider has its own price for it."""
    import genai_prices

    try:
        found = genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=url)
    except LookupError:
        return None
    return ListPrice(found.provider, found.model)


def _details(usage: Usage) -> Metered:
    return usage if isinstance(usage, Metered) else UNCOUNTED


def _factor(tier: Mapping[str, str]) -> Decimal:
    return Decimal(quirks.US_ONLY_FACTOR if tier.get("inference_geo") == "us" else 1)


def _highest(prices: list["ModelPrice"], *kinds: str) -> Decimal | None:
    from genai_prices.types import TieredPrices

    rates = []
    for rate in (getattr(each, kind, None) for each in prices for kind in kinds):
        if isinstance(rate, TieredPrices):
            rates += [rate.base, *(tier.price for tier in rate.tiers)]
        elif rate is not None:
            rates.append(rate)
    return max(rates, default=None)


def _most_fees(extras: Extras, fee_of: Callable[[str], Decimal | None]) -> Decimal:
    if extras.unbounded:
        raise UnknownPrice(f"No price covers what {extras.unbounded!r} may spend. Leave it out.")
    total = Decimal(0)
    for tool, limit in extras.tools.items():
        fee = fee_of(tool)
        if fee is None and tool not in quirks.TOOLS_WITHOUT_FEE:
            raise UnknownPrice(
                f"The fee of its server-side tool {tool!r} is not known. Give the model a "
                "price=Price(input=..., output=..., server_tool=...)."
            )
        if limit is None and fee != 0:  # A fee of 0 means the tool is free, so it needs no limit.
            raise UnknownPrice(
                f"Its server-side tool {tool!r} may be used any number of times. Give the tool "
                "`max_uses`, or for OpenAI add the setting `max_tool_calls`."
            )
        total += 0 if tool in quirks.TOOLS_WITHOUT_FEE else (fee or 0) * (limit or 0)
    return total


def _rates(input: Decimal, output: Decimal, fees: Decimal, version: str) -> Rates:
    """Convert dollars per million tokens to picodollars per token, and `fees` to picodollars."""
    return Rates(
        input=math.ceil(input * MILLION),
        output=math.ceil(output * MILLION),
        fees=to_pico(fees),
        version=version,
    )
