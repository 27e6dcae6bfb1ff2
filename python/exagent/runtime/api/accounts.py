"""Sets an account's limits, and wakes the runs that it has stopped."""

import asyncio
import json
import logging
from functools import partial
from typing import cast, get_args

from exagent.core import Limits, Reconsider
from exagent.core.multi_run.account import AccountSet
from exagent.core.multi_run.account_rules import end_of_period
from exagent.core.types.ledger import SHARED
from exagent.journal.indexes import STARVED, range_of
from exagent.journal.store import Key
from exagent.runtime.accounts.record import Books
from exagent.runtime.api.inputs import checked_limits
from exagent.runtime.engine import Engine
from exagent.values.accounts import Period
from exagent.values.errors import CorruptJournal, InvalidInput, NotFound

logger = logging.getLogger("exagent")

PAGE = 100


def checked_account_limits(budget: object) -> Limits:
    limits = checked_limits(budget)
    if others := limits.keys() - SHARED:
        raise InvalidInput(f"An account can limit {', '.join(SHARED)}, but not {min(others)}.")
    if budget is None:
        raise InvalidInput("The account's limit is None. For one with no limit, give Budget().")
    return limits


def checked_period(given: object) -> Period | None:
    period = given.strip().lower() if isinstance(given, str) else given
    if period is not None and period not in get_args(Period):
        raise InvalidInput(f"per is one of {', '.join(get_args(Period))} or None, not {given!r}.")
    return cast(Period | None, period)


async def set_account(
    engine: Engine, name: str, limits: Limits, per: Period | None, *, keeps_period: bool, by: str
) -> None:
    """After a crash between its two steps, the runs' own alarms wake them."""

    def set_limits(books: Books) -> None:
        old = books.state
        period, ends_at = old.per if keeps_period else per, old.ends_at
        if period != old.per:
            ends_at = period and end_of_period(period, books.clock.earliest(books.now))
        if not old.lifetime or (limits, period) != (old.limits, old.per):
            books.emit([AccountSet(name, old.lifetime or lifetime, limits, period, ends_at, by)])

    lifetime = engine.host.new_lifetime()
    await engine.treasury.record(name).ask(set_limits)
    client, query = engine.client, range_of(STARVED, name)._replace(limit=PAGE)
    while page := await client.insist(partial(client.ask, partial(client.store.entries, query))):
        await asyncio.gather(*(_wake(engine, Key(*json.loads(it.value or b""))) for it in page))
        query = query._replace(after=page[-1].key)


async def _wake(engine: Engine, key: Key) -> None:
    try:
        await engine.commit_as_guest(await engine.load(key), [Reconsider(engine.host.time())])
    except (CorruptJournal, NotFound) as error:
        logger.warning("Could not wake run %r: %s", key.id, error)
