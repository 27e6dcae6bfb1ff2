"""Adds usage up from the store's totals, and folds no journal."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from operator import sub
from typing import Any

from exagent.core.read.view import usage_of
from exagent.journal.store import NEVER, Store, UsageQuery, lacks, usage_book_of
from exagent.journal.tallies import amount_of
from exagent.runtime.api.inputs import checked_names
from exagent.values.accounts import UsageRow
from exagent.values.errors import InvalidInput
from exagent.values.runs import moment

GROUPS = ("namespace", "agent", "day", "model")
LABEL = "label:"
EPOCH = date(1970, 1, 1)


def query_for(
    by: Iterable[str],
    since: object,
    until: object,
    labels: dict[str, str],
    namespaces: tuple[str, ...] | None,
    now: int,
) -> UsageQuery:
    fields, named = [], {*labels}
    for group in checked_names("by", "What usage is grouped by", by):
        if group.lower().startswith(LABEL) and (label := group[len(LABEL) :].strip()):
            named.add(label)
            fields.append("value")
        elif group.lower() in GROUPS:
            fields.append(group.lower())
        else:
            raise InvalidInput(
                f"Usage is grouped by {', '.join(GROUPS)} or label:NAME, not by {group!r}."
            )
    if len(named) > 1:
        raise InvalidInput(f"Usage is kept for one label at a time, not for {sorted(named)}.")
    return UsageQuery(
        by=tuple(dict.fromkeys(fields)),
        label=next(iter(named), ""),
        value=next(iter(labels.values()), None),
        first_day=0 if since is None else _day("since", since, now),
        last_day=NEVER if until is None else _day("until", until, now, is_end=True),
        namespaces=namespaces,
    )


def usage_rows(store: Store, query: UsageQuery) -> list[UsageRow]:
    """In order of what they are grouped by. This blocks."""
    if (book := usage_book_of(store)) is None:
        raise lacks(store, "KeepsUsage")
    size = len(query.by)
    sums = {row[:size]: row[size:] for row in book.usage(query)}
    if "value" in query.by and query.value is None:
        # What lacks the label is the whole less the rest. It is read last, so it is no smaller.
        at = query.by.index("value")
        rest = {row[:size]: row[size:] for row in book.usage(query._replace(label=""))}
        for group, counts in sums.items():
            whole = (*group[:at], "", *group[at + 1 :])
            rest[whole] = tuple(map(sub, rest[whole], counts))
        sums |= {group: it for group, it in rest.items() if it[0] or any(amount_of(it))}
    names = ["label" if field == "value" else field for field in query.by]
    return [_row(dict(zip(names, group, strict=True)), sums[group]) for group in sorted(sums)]


def _row(group: dict[str, Any], counts: tuple[int, ...]) -> UsageRow:
    for name, value in group.items():
        group[name] = EPOCH + timedelta(value) if name == "day" else value or None
    return UsageRow(**group, runs=counts[0], usage=usage_of(amount_of(counts), 0, 0))


def _day(option: str, given: object, now: int, *, is_end: bool = False) -> int:
    """A timedelta is that long ago. An end at a date, or at its first moment, lacks that day."""
    try:
        time = moment(now) - abs(given) if isinstance(given, timedelta) else given
        if isinstance(time, datetime):
            return ((time.astimezone(UTC) - timedelta.resolution * is_end).date() - EPOCH).days
    except OverflowError:
        return NEVER if is_end and not isinstance(given, timedelta) else 0
    if isinstance(given, date):
        return (given - EPOCH).days - is_end
    raise InvalidInput(f"{option} must be a date, a datetime or a timedelta, not {given!r}.")
