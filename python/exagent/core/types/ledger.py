"""The dimensions of a budget, and the arithmetic of reserving and settling them.

Bytes belong to the journal as a whole, and are in `room`.
"""

from collections.abc import Callable
from operator import add, sub
from typing import NamedTuple

from attrs import frozen

from exagent.values.budget import Budget
from exagent.values.money import to_pico

_tuple = tuple.__new__


class Amount(NamedTuple):
    """A reservation, a cost, or a sum of either."""

    slots: int = 0
    """Effects in flight. Only a reservation has any."""
    steps: int = 0
    tool_calls: int = 0
    effects: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    picodollars: int = 0
    estimated: int = 0
    """With `unknown` and `unpriced`: how many of the requests were of that kind."""
    unknown: int = 0
    unpriced: int = 0

    def plus(self, other: "Amount") -> "Amount":
        return other if self is ZERO else _tuple(Amount, map(add, self, other))

    def minus(self, other: "Amount") -> "Amount":
        return ZERO if self is other else _tuple(Amount, map(sub, self, other))


ZERO = Amount()
ONE_SLOT = Amount(slots=1)


@frozen
class Dimension:
    field: str
    reason: str
    unit: str
    read: Callable[[Amount], int]
    rule: str
    """Where the figure comes from, and how a reservation is settled."""


COUNTED = "counted by the host: exact"
DIMENSIONS = {
    dimension.field: dimension
    for dimension in (
        Dimension("steps", "step_budget", "model requests", lambda a: a.steps, COUNTED),
        Dimension("tool_calls", "effect_budget", "tool calls", lambda a: a.tool_calls, COUNTED),
        Dimension("effects", "effect_budget", "non-read calls", lambda a: a.effects, COUNTED),
        Dimension(
            "tokens",
            "token_budget",
            "tokens",
            lambda a: a.input_tokens + a.output_tokens,
            "reserved at an upper bound; settled as reported, or kept if nothing is reported",
        ),
        Dimension(
            "usd",
            "cost_budget",
            "picodollars",
            lambda a: a.picodollars,
            "reserved at the highest rate or at max_usd; settled as priced or charged",
        ),
        Dimension(
            "concurrency",
            "capacity_budget",
            "effects in flight",
            lambda a: a.slots,
            "held from intent to outcome",
        ),
        Dimension(
            "seconds",
            "time_budget",
            "milliseconds",
            lambda _: 0,
            "read from the owner's monotonic clock; never reserved",
        ),
    )
}

Limits = dict[str, int]
"""The limited dimensions, by field, each in its own unit."""


def limits_of(budget: Budget | None) -> Limits:
    """With `bytes` and `slot`, which belong to the run and not to a node."""
    limits: Limits = {}
    for field in (*DIMENSIONS, "bytes", "slot") if budget else ():
        if (limit := getattr(budget, field)) is not None:
            if field == "usd":
                limit = to_pico(limit)
            limits[field] = round(limit * 1000) if field == "seconds" else limit
    return limits
