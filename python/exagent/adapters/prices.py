"""The `price=` of an adapter."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from exagent.models.prices import Pricing, list_price
from exagent.values.errors import DefinitionError

Prices: TypeAlias = Pricing | Mapping[str, Pricing] | None
"""One price for all of an agent's models, or a price for each by its name."""

_list_price = lru_cache(maxsize=256)(list_price)


def price_of(model: str, given: Prices, url: object) -> Pricing | None:
    """The price that the user has given, or else the list price at the provider's address."""
    price = given.get(model) if isinstance(given, Mapping) else given
    if price is None:
        return _list_price(model, str(url)) if url else None
    if not hasattr(price, "rates_for"):
        raise DefinitionError(f"The price of {model} is a Price(input=, output=), not {price!r}.")
    return price
