"""What an account grants, and what comes back to it. `specs/account.pml` is the model."""

from collections.abc import Callable, Container, Iterator
from datetime import timedelta
from typing import NamedTuple

from exagent.core.multi_run.account import AccountState, Holding, PeriodBegan, Settled
from exagent.core.types.ledger import SHARED, Amount, Limits, Use, in_units, shared_part
from exagent.core.types.state import State
from exagent.values.accounts import Account, Period, Spending
from exagent.values.budget import Budget
from exagent.values.money import from_pico
from exagent.values.runs import moment

LENGTHS_MS = {"minute": 60_000, "hour": 3_600_000, "day": 86_400_000}
SPARE_STEPS = 31
"""A grant has room for this many more steps like the one that asks, if the account has plenty."""
SPARE_PART = 8
"""That room is at most this part of what would be free if all open grants were twice as large."""


class Want(NamedTuple):
    """What one attempt needs of an account."""

    wanted: Limits
    least: Limits
    is_unpriced: bool = False


class Share(NamedTuple):
    amounts: Limits
    is_scarce: bool


class Shortage(NamedTuple):
    detail: str
    will_pass: bool
    """Whether it will soon end by itself, as other grants come back or the minute is over."""


def end_of_period(per: Period, now: int) -> int:
    if per != "month":
        return now - now % LENGTHS_MS[per] + LENGTHS_MS[per]
    first = moment(now).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return round((first + timedelta(days=32)).replace(day=1).timestamp()) * 1000


def turn_of_period(account: AccountState, now: int) -> list[PeriodBegan]:
    is_over = account.ends_at is not None and now >= account.ends_at
    return [PeriodBegan(end_of_period(account.per, now))] if account.per and is_over else []


def share_for(
    account: AccountState, want: Want, stuck: Container[str], get_kept: Callable[[], Amount]
) -> Share | Shortage:
    """What the account can give now.

    Nobody should wait for the grants of the runs whose lifetimes are `stuck`, nor for what the
    asking run keeps until it has gone on.
    """
    if not account.lifetime:
        return Shortage("It does not exist. Create it with set_account.", will_pass=False)
    if want.is_unpriced and "usd" in account.limits:
        return Shortage("It limits usd, and the model's price is not known.", will_pass=False)
    amounts, short = {}, {}
    for name, limit in account.limits.items():
        wanted, reserved = want.wanted.get(name, 0), account.reserved.get(name, 0)
        free = limit - account.spent.get(name, 0) - reserved  # Below 0, even free work is refused.
        if wanted > free:
            short[name] = amounts[name] = free
        else:
            spare = max(0, free - wanted - reserved) // SPARE_PART
            amounts[name] = wanted + min(spare, SPARE_STEPS * (wanted or 1))
    waits_for, kept = None, shared_part(get_kept()) if short else {}
    for name, free in short.items():
        held = (
            each.held.get(name, 0) for each in account.all_holdings() if each.lifetime not in stuck
        )
        coming, least = max(0, sum(held) - kept.get(name, 0)), want.least.get(name, 0)
        if account.per == "minute":  # Waiting is better than a response that is cut off.
            least = max(least, min(want.wanted.get(name, 0), account.limits[name]))
        if least > free + coming:
            will_pass = account.per == "minute" and least <= account.limits[name]
            return Shortage(_shortage(account, name, least), will_pass)
        if coming:
            waits_for = name
    if waits_for:
        return Shortage(_shortage(account, waits_for, want.wanted.get(waits_for, 0)), True)
    return Share(amounts, is_scarce=bool(short))


def settlements(account: AccountState, run: State) -> Iterator[Settled]:
    """What a committed state of a run says of its grants, beyond what the account knows."""
    for holding in account.holdings.get(run.lifetime, {}).values():
        uses = run.grants.get(holding.grant)
        is_open = uses is None or (run.grant is not None and run.grant.id == holding.grant)
        if is_open and may_still_draw(holding, run.fence, run.status) and not run.is_over:
            continue
        use = (uses or {}).get(account.id, Use())
        spent, held = shared_part(use.spent), shared_part(use.held)
        is_news = all(spent.get(name, 0) >= count for name, count in holding.spent.items())
        if not held or (is_news and (spent, held) != (holding.spent, holding.held)):
            yield Settled(holding.grant, run.lifetime, spent, held)


def may_still_draw(holding: Holding, fence: int, status: str) -> bool:
    """Whether the grant's owner still has the run, as far as this fence and this status show."""
    return holding.fence > fence or (holding.fence == fence and status == "running")


def written_off(holding: Holding) -> Settled:
    """The run's journal is gone, so all that it held may have been spent."""
    names = holding.spent | holding.held
    spent = {name: holding.spent.get(name, 0) + holding.held.get(name, 0) for name in names}
    return Settled(holding.grant, holding.lifetime, spent, {})


def view_of(account: AccountState) -> Account:
    limits = {k: from_pico(v) if k == "usd" else v for k, v in account.limits.items()}
    return Account(
        name=account.id,
        limit=Budget(**limits),  # type: ignore[arg-type]
        per=account.per,
        spent=_spending(account.spent),
        reserved=_spending(account.reserved),
        resets_at=None if account.ends_at is None else moment(account.ends_at),
        set_by=account.set_by,
    )


def _spending(amounts: Limits) -> Spending:
    counts = {name: amounts.get(name, 0) for name in SHARED}
    return Spending(usd=from_pico(counts.pop("usd")), **counts)


def _shortage(account: AccountState, name: str, wanted: int) -> str:
    limit, spent, reserved, needed = (
        in_units(name, count)
        for count in (
            account.limits[name],
            account.spent.get(name, 0),
            account.reserved.get(name, 0),
            wanted,
        )
    )
    per = f" per {account.per}" if account.per else ""
    more = f" and {reserved} is reserved" if account.reserved.get(name) else ""
    standing = f"It has {name}={limit}{per}, of which {spent} is spent{more}."
    return f"{standing} The next step needs {needed}."
