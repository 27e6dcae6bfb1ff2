"""Accounts and totals of usage, as users read them."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal, TypeAlias

from attrs import frozen

from exagent.values.budget import Budget, Usage

Period: TypeAlias = Literal["minute", "hour", "day", "month"]


@frozen(kw_only=True)
class Spending:
    """An amount of each thing that an account can limit."""

    usd: Decimal
    tokens: int
    steps: int
    tool_calls: int
    effects: int


@frozen(kw_only=True)
class Account:
    """A budget that runs share, as it stands in its present period."""

    name: str
    limit: Budget
    per: Period | None
    spent: Spending
    reserved: Spending
    """What running runs have taken, and have yet to report as spent or to give back."""
    resets_at: datetime | None
    set_by: str


@frozen(kw_only=True)
class UsageRow:
    """What one group of runs has used. What the rows are not grouped by is None."""

    namespace: str | None = None
    agent: str | None = None
    day: date | None = None
    model: str | None = None
    """Among rows that are grouped by model, None is for tools."""
    label: str | None = None
    """The value of the label that the rows are grouped by, or None for the runs that lack it."""
    runs: int
    """Each run counts once, in the row of its first cost."""
    usage: Usage
