"""What has been spent, the accounts, and the processes."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Query
from starlette.responses import Response

from exagent import Account, UsageRow
from exagent.web.access import Reader
from exagent.web.pages.render import dollars, page

router = APIRouter()

COLOURS = 5
"""How many groups have a colour of their own. The rest share one more."""
ROWS = 100


class Segment(NamedTuple):
    """A rectangle of the chart. Its `x` is in days, and the rest in percent of the height."""

    x: int
    y: float
    height: float
    colour: int
    title: str


class Meter(NamedTuple):
    """One limit of an account."""

    field: str
    spent: Decimal | int
    reserved: Decimal | int
    limit: Decimal | int

    def percent(self, amount: Decimal | int) -> float:
        return min(100, float(100 * amount / self.limit)) if self.limit else 100


@router.get("/spend")
async def spend(
    access: Reader,
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    by: Literal["agent", "namespace"] = "agent",
    measure: Literal["usd", "tokens", ""] = "",
) -> Response:
    first = datetime.now(UTC).date() - timedelta(days - 1)
    rows = await access.usage(["day", by], first)
    has_unpriced = any(row.usage.usd is None for row in rows)
    measure = measure or ("tokens" if has_unpriced else "usd")
    tables = {
        group: sorted(await access.usage([group], first), key=lambda row: -_amount(row, measure))
        for group in ("agent", "namespace")
    }
    groups = [getattr(row, by) for row in tables[by]]
    chart = Chart(rows, by, measure, groups[:COLOURS], first, days)
    accounts = await access.accounts()
    return page(
        "spend.html",
        access,
        days=days,
        by=by,
        measure=measure,
        has_unpriced=has_unpriced,
        totals=await access.usage([], first),
        chart=chart,
        legend=[*chart.groups, *(["Others"] if groups[COLOURS:] else [])],
        tables={group: (found[:ROWS], len(found)) for group, found in tables.items()},
        accounts=[(each, [*_meters(each)]) for each in accounts[:ROWS]],
        more_accounts=max(0, len(accounts) - ROWS),
    )


@router.get("/processes")
async def processes(access: Reader) -> Response:
    found = sorted(await access.processes(), key=lambda each: each.status == "dead")
    return page(
        "processes.html",
        access,
        namespaces=await access.namespaces(),
        processes=found[:ROWS],
        more=max(0, len(found) - ROWS),
    )


class Chart:
    """Stacked bars, one for each day."""

    def __init__(
        self,
        rows: Sequence[UsageRow],
        by: str,
        measure: str,
        groups: list[str],
        first: date,
        days: int,
    ) -> None:
        self.groups, self._measure = groups, measure
        self.days = [first + timedelta(each) for each in range(days)]
        self._stacks: dict[date | None, list[Decimal]] = {
            day: [Decimal(0)] * (COLOURS + 1) for day in self.days
        }
        for row in (each for each in rows if each.day in self._stacks):
            colour = groups.index(name) if (name := getattr(row, by)) in groups else COLOURS
            self._stacks[row.day][colour] += _amount(row, measure)
        self.top = _round_up(Decimal(max(map(sum, self._stacks.values()))))

    def text(self, amount: Decimal) -> str:
        return dollars(amount) if self._measure == "usd" else f"{amount:,.0f}"

    def total(self, day: date) -> str:
        return self.text(Decimal(sum(self._stacks[day])))

    def segments(self) -> Iterator[Segment]:
        for x, day in enumerate(self.days):
            y = 100.0
            for colour, amount in enumerate(self._stacks[day]):
                if amount:
                    y -= (height := float(100 * amount / self.top))
                    name = self.groups[colour] if colour < COLOURS else "Others"
                    yield Segment(x, y, height, colour, f"{day:%d %b}, {name}: {self.text(amount)}")


def _round_up(most: Decimal) -> Decimal:
    """The top of the scale, whose half is a round number too."""
    unit = Decimal(10) ** most.adjusted()
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10) if step * unit >= most)


def _amount(row: UsageRow, measure: str) -> Decimal:
    return Decimal(getattr(row.usage, measure) or 0)


def _meters(account: Account) -> Iterator[Meter]:
    for field in ("usd", "tokens", "steps", "tool_calls", "effects"):
        if (limit := getattr(account.limit, field)) is not None:
            yield Meter(
                field, getattr(account.spent, field), getattr(account.reserved, field), limit
            )
