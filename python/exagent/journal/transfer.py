"""Records as JSON Lines, for backups and for moving between stores.

The first line names the format, the last counts the records, and each line between is one record or
tombstone. Its commits are the stored bytes, so their chain is verified again on the way in.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from exagent._native import FORMAT
from exagent.journal.audit import all_heads
from exagent.journal.record import Record, catch_up, kind_in, request_rows
from exagent.journal.store import PRUNED, Head, Key, Listing, Store, Whole
from exagent.values.errors import CorruptJournal, InvalidInput, NewerFormat
from exagent.values.normalise import Json, name

Fate: TypeAlias = Literal["imported", "present", "conflict"]

BATCH = 500
BATCH_BYTES = 16 << 20
TIMES = ("created_at", "updated_at", "lease_until")


def keys_in(store: Store, namespace: str | None) -> list[Key]:
    """Tombstones too, which keep a redelivered id from writing again. Then the oldest first."""
    heads = (head for statuses in ((), (PRUNED,)) for head in all_heads(store, namespace, statuses))
    return [head.key for head in heads][::-1]


def export_lines(store: Store, keys: Iterable[Key]) -> Iterator[str]:
    yield json.dumps({"exagent": FORMAT})
    count = 0
    for found in filter(None, map(store.read, keys)):
        head, commits = found
        _check(head, commits)
        fields = {field: getattr(head, field) for field in ("revision", "fence", *TIMES)}
        chain = {"tip": head.tip.hex(), "commits": [base64.b64encode(c).decode() for c in commits]}
        yield json.dumps(head.key._asdict() | head.listing._asdict() | fields | chain)
        count += 1
    yield json.dumps({"records": count})


def read_lines(lines: Iterable[str | bytes]) -> Iterator[Whole]:
    """Each record is verified. An export that is damaged or cut short raises."""
    count, has_begun, has_ended = 0, False, False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            if "exagent" in row:
                if row["exagent"] > FORMAT:
                    raise NewerFormat(f"The export has format {row['exagent']}. Upgrade exagent.")
                has_begun, has_ended = True, False
            elif not has_begun or has_ended:
                raise ValueError("it is outside any export")
            elif "records" in row:
                if row["records"] != count:
                    raise ValueError(f"it counts {row['records']} records, and there were {count}")
                count, has_ended = 0, True
            else:
                yield _whole(row)
                count += 1
        except (CorruptJournal, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InvalidInput(f"Line {number} is no line of an exagent export: {error}") from None
    if not has_ended:
        raise InvalidInput("The export is cut short: it lacks its last line, which has the count.")


def restore(store: Store, records: Iterable[Whole]) -> Iterator[tuple[Key, Fate]]:
    """What the store already has is never changed."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += sum(map(len, record.commits))
        if len(batch) >= BATCH or size > BATCH_BYTES:
            yield from _restore(store, batch)
            batch, size = [], 0
    yield from _restore(store, batch)


def _restore(store: Store, batch: list[Whole]) -> Iterator[tuple[Key, Fate]]:
    for (head, commits, _), is_new in zip(batch, store.restore(batch), strict=True):
        found = None if is_new else store.read(head.key)
        is_same = found and found[0].listing.lifetime == head.listing.lifetime
        # The copy here may have gone on since, or been pruned.
        is_covered = found and (
            found[1][: len(commits)] == commits or found[0].listing.status == PRUNED
        )
        yield (
            head.key,
            "imported" if is_new else "present" if is_same and is_covered else "conflict",
        )


def _whole(row: Json) -> Whole:
    key = Key(name("A namespace", row["namespace"]), name("An id", row["id"]))
    listing = Listing(*(row[field] for field in Listing._fields))
    created, updated, lease, revision, fence = (int(row[f]) for f in (*TIMES, "revision", "fence"))
    head = Head(
        key, listing, created, bytes.fromhex(row["tip"]), revision, fence, lease, 0, updated
    )
    return _check(head, [base64.b64decode(commit, validate=True) for commit in row["commits"]])


def _check(head: Head, commits: list[bytes]) -> Whole:
    if head.listing.status == PRUNED:
        return Whole(head, [], [])
    state = catch_up(Record(head.key, kind_in(head).empty), head, commits).state
    return Whole(head, commits, request_rows(state))
