"""Lists runs from the indexes, and folds no journal."""

from datetime import UTC, date, datetime, timedelta
from typing import cast, get_args

from exagent.core.read.view import usage_of
from exagent.journal.store import AgeQuery, Head, Key, RunQuery, Store, searches_of, usage_book_of
from exagent.journal.tallies import Summary, unpacked
from exagent.runtime.api.labelled import runs_with
from exagent.values.errors import InvalidInput, NotFound
from exagent.values.runs import RunInfo, Status, moment

NO_SUMMARY = Summary("", {}, {}, 0, 0)
LAST_MS = 16**12 - 1
ALL_AGES = ("0" * 24, "f" * 24)


def ages_between(since: object, until: object, now: int) -> tuple[str, str]:
    """The first lifetime that is wanted, and the first that is not."""
    first = ALL_AGES[0] if since is None else _first_lifetime("since", since, now)
    return first, ALL_AGES[1] if until is None else _first_lifetime("until", until, now)


def list_runs(
    store: Store, query: RunQuery, labels: dict[str, str], ages: tuple[str, str]
) -> list[RunInfo]:
    """This blocks."""
    if labels:
        heads = runs_with(store, _by_age(store, query, *ages), labels)
    elif ages != ALL_AGES or (query.name and hasattr(store, "runs_by_age")):
        heads = searches_of(store).runs_by_age(_by_age(store, query, *ages))
    else:
        heads = store.runs(query)
    lifetimes, book = [head.listing.lifetime for head in heads], usage_book_of(store)
    summaries = book.summaries(query.namespace, lifetimes) if book else [None] * len(heads)
    return [*map(_info, heads, summaries)]


def _by_age(store: Store, query: RunQuery, first: str, before: str) -> AgeQuery:
    if query.after:
        if (last := store.heads([Key(query.namespace, query.after)])[0]) is None:
            raise NotFound(f"There is no run {query.after!r} to list after.")
        before = min(before, last.listing.lifetime)
    statuses = tuple({*query.statuses}) or get_args(Status)
    return AgeQuery(query.namespace, statuses, query.name, first, before, query.limit)


def _first_lifetime(option: str, given: object, now: int) -> str:
    if isinstance(given, timedelta):
        at = now - abs(given.total_seconds()) * 1000
    elif isinstance(given, datetime) and 1 < given.year < 9999:
        at = given.timestamp() * 1000
    elif isinstance(given, date):
        at = datetime(given.year, given.month, given.day, tzinfo=UTC).timestamp() * 1000
    else:
        raise InvalidInput(f"{option} must be a date, a datetime or a timedelta, not {given!r}.")
    return f"{min(max(0, round(at)), LAST_MS):012x}".ljust(24, "0")


def _info(head: Head, stored: bytes | None) -> RunInfo:
    listing, summary = head.listing, unpacked(stored) if stored else NO_SUMMARY
    return RunInfo(
        id=head.key.id,
        name=listing.name,
        status=cast(Status, listing.status),
        reason=listing.reason,
        pending=listing.pending,
        created_at=moment(head.created_at),
        updated_at=moment(head.updated_at),
        parent=listing.link,
        labels=dict(summary.labels),
        usage=usage_of(summary.spent, summary.milliseconds, summary.bytes),
    )
