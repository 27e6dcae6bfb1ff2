"""One round of appends on PostgreSQL: what `cas` makes of the heads, and how that is sent."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from exagent.journal import cas
from exagent.journal.postgres import usage
from exagent.journal.store import Append, Head, IndexEntry, Key, Reply, RequestRow
from exagent.values.normalise import Json

MAX_BYTES = 64 << 20

Row: TypeAlias = tuple[int, Head | None]
"""The number of a head's row, and the head. They are 0 and None if there is none."""
NO_ROW: Row = (0, None)

encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class PlannedAppend(NamedTuple):
    """What `cas` has made of one append."""

    place: int
    """The index of the append in its group."""
    append: Append
    reply: Reply
    number: int
    before: Head | None
    after: Head | None
    """The head to write, or None if the append changes nothing."""


def plan(
    appends: Mapping[int, Append],
    rows: Mapping[Key, Row],
    stored: Mapping[tuple[Key, int], bytes | None] | None,
    now: int,
) -> list[PlannedAppend]:
    """Judge the appends, with at most one change of each head. Later ones wait for the next round.

    If `stored` is None, the heads are only remembered ones. A refusal may then be wrong, so only
    commits are planned, which the server will check.
    """
    planned, done, size = [], set[Key](), 0
    for place, append in appends.items():
        if (key := append.key) in done or size > MAX_BYTES:
            continue
        number, before = rows.get(key, NO_ROW)
        receipt = stored and stored[key, append.revision]
        reply, after = cas.append(before, append, receipt or None, now)
        if after or stored is None:
            done.add(key)
        if stored is not None or reply == "committed":
            planned.append(PlannedAppend(place, append, reply, number, before, after))
            size += len(append.commit)
    return planned


def changes(planned: Sequence[PlannedAppend]) -> list[PlannedAppend]:
    """The appends that change a head, in the order in which their rows must be locked."""
    return sorted((step for step in planned if step.after), key=lambda step: step.append.key)


def arguments(changes: Sequence[PlannedAppend]) -> list[bytes | None]:
    """The arguments of the swap function, which `schema.py` explains."""
    facts, pieces, extras, start, tips = [], list[bytes](), {}, 1, 0
    for position, (_, append, reply, number, before, after) in enumerate(changes):
        if after is None or reply != "committed":
            facts.append(f"{{{number},0,{after.guest_until if after else 0},0,0,0,0,0,0}}")
            continue
        seen, tips, size = before or after, len(after.tip), len(append.commit)
        facts.append(
            f"{{{number},{seen.lease_until},{seen.guest_until},{after.revision},{after.fence},"
            f"{after.lease_until},{after.updated_at},{start},{size}}}"
        )
        pieces += (seen.tip, after.tip, append.commit)
        start += 2 * tips + size
        has_more = append.listing or append.raised or append.ended or append.entries or append.tally
        if has_more and (extra := _extra(append, before)):
            extras[position] = extra
    array = f"{{{','.join(facts)}}}".encode()
    return [array, b"".join(pieces), b"%d" % tips, encode(extras).encode() if extras else None]


def request_arrays(rows: Sequence[RequestRow]) -> Json:
    return [(*row[:3], row.body.hex()) for row in rows]


def entry_arrays(entries: Sequence[IndexEntry]) -> Json:
    return [(key, None if value is None else value.hex()) for key, value in entries]


def _extra(append: Append, before: Head | None) -> Json:
    extra: Json = {}
    if append.listing and (before is None or append.listing != before.listing):
        extra["listing"] = append.key._asdict() | append.listing._asdict()
    if append.raised or append.ended:
        extra |= {"key": append.key, "ended": append.ended, "raised": request_arrays(append.raised)}
    if append.entries:
        extra["entries"] = entry_arrays(append.entries)
    if append.tally:
        extra["tally"] = usage.as_array(append.tally)
    return extra
