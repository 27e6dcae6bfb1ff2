"""Dollars as users write them, and as the ledger counts them: whole picodollars."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias

from exagent.values.errors import InvalidInput

Dollars: TypeAlias = Decimal | str | int | float

_PICO = 10**12
_MAX_DOLLARS = 10**12
# Commas only as thousands separators: "0,50" and "0,500" could mean half a dollar.
_AMOUNT = re.compile(r"\$?\s*([1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)\s*(?:usd)?", re.I)


def dollars(amount: Dollars) -> Decimal:
    """Read `0.5`, `"0.50"`, `"$1,200"` or `"2 USD"` exactly."""
    parsed = Decimal("NaN")
    if isinstance(amount, str):
        if match := _AMOUNT.fullmatch(amount.strip()):
            parsed = Decimal(match[1].replace(",", ""))
    elif isinstance(amount, Decimal | int | float) and not isinstance(amount, bool):
        parsed = Decimal(str(amount))
    if not parsed.is_finite() or not 0 <= parsed <= _MAX_DOLLARS:
        raise InvalidInput(f"wanted an amount of dollars such as '0.50', not {amount!r}")
    return parsed


def to_pico(amount: Decimal) -> int:
    return math.ceil(Fraction(amount) * _PICO)


def from_pico(pico: int) -> Decimal:
    whole, part = divmod(pico, _PICO)
    return Decimal(f"{whole}.{f'{part:012}'.rstrip('0'):0<2}")
