"""The dimensions of a budget, and the arithmetic of reserving and settling them.

Bytes belong to the journal as a whole, and are in `rules/byte_budget.py`.
"""

from collections.abc import Callable
from operator import add, sub
from typing import NamedTuple

from attrs import frozen

from exagent.core.types.waits import WaitReason
from exagent.values.budget import Budget
from exagent.values.money import from_pico, to_pico

_tuple = tuple.__new__


class Amount(NamedTuple):
    """A reservation, a cost, or a sum of either.

    Do not add a field: every stored run would then count as having used more bytes.
    """

    slots: int = 0
    """How many effects are in flight. Only a reservation has any."""
    steps: int = 0
    tool_calls: int = 0
    effects: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    picodollars: int = 0
    estimated: int = 0
    """How many of the model requests had their tokens estimated."""
    unknown: int = 0
    """How many had unknown usage, and so were charged at their reservation."""
    unpriced: int = 0
    """How many were to a model with no known price."""

    def plus(self, other: "Amount") -> "Amount":
        return other if self is ZERO else _tuple(Amount, map(add, self, other))

    def minus(self, other: "Amount") -> "Amount":
        return ZERO if self is other else _tuple(Amount, map(sub, self, other))


ZERO = Amount()
ONE_IN_FLIGHT = Amount(slots=1)


@frozen
class Dimension:
    """One thing that a `Budget` can limit."""

    shortage: WaitReason
    """Why a run waits when it has too little of this."""
    read: Callable[[Amount], int]


DIMENSIONS = {
    "steps": Dimension(WaitReason.STEPS, lambda amount: amount.steps),
    "tool_calls": Dimension(WaitReason.EFFECTS, lambda amount: amount.tool_calls),
    "effects": Dimension(WaitReason.EFFECTS, lambda amount: amount.effects),
    # Tokens and money are reserved at an upper bound, and settled at what the attempt reports.
    "tokens": Dimension(
        WaitReason.TOKENS, lambda amount: amount.input_tokens + amount.output_tokens
    ),
    "usd": Dimension(WaitReason.COST, lambda amount: amount.picodollars),
    "concurrency": Dimension(WaitReason.CAPACITY, lambda amount: amount.slots),
    # Time is read from the owner's monotonic clock, and is never reserved.
    "seconds": Dimension(WaitReason.TIME, lambda _: 0),
}

Limits = dict[str, int]
"""The limited dimensions, by name. Money is in picodollars, and time in milliseconds."""


SHARED = ("usd", "tokens", "steps", "tool_calls", "effects")
"""The dimensions that an account can limit."""


class Use(NamedTuple):
    """What a run has made of one account's share in a grant."""

    spent: Amount = ZERO
    held: Amount = ZERO
    """What is reserved for the attempts that are in flight."""


def shared_part(amount: Amount) -> Limits:
    """The amount as an account counts it. What is zero is left out."""
    if amount is ZERO:
        return {}
    return {name: count for name in SHARED if (count := DIMENSIONS[name].read(amount))}


def limits_of(budget: Budget | None) -> Limits:
    """The budget's limits, including `bytes` and `slot`, which belong to the whole run."""
    limits: Limits = {}
    for field in (*DIMENSIONS, "bytes", "slot") if budget else ():
        if (limit := getattr(budget, field)) is not None:
            if field == "usd":
                limit = to_pico(limit)
            limits[field] = round(limit * 1000) if field == "seconds" else limit
    return limits


def in_units(field: str, amount: int) -> str:
    """The amount as a user would write it."""
    if field == "usd":
        return f"${from_pico(amount)}"
    return f"{amount / 1000} s" if field == "seconds" else str(amount)
