"""Records as JSON Lines, for backups and for moving between stores.

The first line names the format, the last counts the records, and each line between is one record,
one tombstone or the summary of a run that was pruned. A record's commits are the stored bytes, so
their chain is verified again on the way in.
"""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from exagent._native import FORMAT, digest
from exagent.core import EMPTY, State
from exagent.core.multi_run.account import AccountState
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.core.multi_run.shared_budget import run_id
from exagent.journal.indexes import entries_of
from exagent.journal.kinds import AnyState
from exagent.journal.record import request_rows, whole_state
from exagent.journal.snapshots import snapshot_of
from exagent.journal.store import (
    ACCOUNTS,
    PRUNED,
    ExportedRecord,
    Head,
    Key,
    Listing,
    Migrates,
    Store,
    Tally,
    all_heads,
    usage_book_of,
)
from exagent.journal.tallies import tally_of, unpacked, whole_tally
from exagent.values.errors import CorruptJournal, InvalidInput, NewerFormat
from exagent.values.normalise import Json
from exagent.values.text import name

BATCH = 500
BATCH_BYTES = 16 << 20
TIMES = ("created_at", "updated_at", "lease_until")


def export_lines(
    store: Store, namespace: str | None, damaged: Callable[[Key, str], object]
) -> Iterator[str]:
    """The lines of an export. `damaged` is told of each record that is left out.

    Runs may go on meanwhile: each conversation or session comes with the runs that it knows of.
    Tombstones are included, since they keep a redelivered id from writing again.
    """
    # The version that wrote a database must be able to import a backup from before its migration.
    yield json.dumps({"exagent": store.format if isinstance(store, Migrates) else FORMAT})
    turns: dict[Key, tuple[str, int]] = {}
    count, folded = 0, set[str]()
    # Each kind is listed once those before it have been read. So an account knows of every grant.
    for kinds in (("conversation", "session"), ("run",), ("account",)):
        heads = (
            head for statuses in ((), (PRUNED,)) for head in all_heads(store, namespace, statuses)
        )
        keys = [head.key for head in heads if head.listing.kind in kinds]
        for head, commits in filter(None, map(store.read, reversed(keys))):
            try:
                state = _fold(head, commits)
            except CorruptJournal as error:
                damaged(head.key, str(error))
                continue
            if isinstance(state, ConversationState | SessionState):
                turns[head.key] = state.lifetime, state.count
            if not (head.listing.kind == "run" and _is_later_turn(head, turns)):
                yield _line(head, commits)
                count += 1
                folded.update([state.lifetime] if state else ())
    yield from _summary_lines(store, namespace, folded)
    yield json.dumps({"records": count})


def read_lines(lines: Iterable[str | bytes]) -> Iterator[ExportedRecord | Tally]:
    """The verified records and tallies of an export. One that is damaged or cut short raises."""
    count, has_begun, has_ended = 0, False, False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = _row(line)
            if "exagent" in row:
                if _field(row, "exagent", int) > FORMAT:
                    raise NewerFormat(f"The export has format {row['exagent']}. Upgrade exagent.")
                has_begun, has_ended = True, False
            elif not has_begun or has_ended:
                raise ValueError("an export begins with a line that names its format")
            elif "records" in row:
                if _field(row, "records", int) != count:
                    raise ValueError(f"it counts {row['records']} records, and there were {count}")
                count, has_ended = 0, True
            elif "summary" in row:
                yield _tally(row)
            else:
                yield from _record(row)
                count += 1
        except (CorruptJournal, ValueError) as error:
            why = str(error).removesuffix(".")
            raise InvalidInput(f"Line {number} is no line of an exagent export: {why}.") from None
    if not has_begun:
        raise InvalidInput("The export is empty, so there is nothing to import.")
    if not has_ended:
        raise InvalidInput("The export is cut short: it lacks its last line, which has the count.")


def conflicts(store: Store, records: Iterable[ExportedRecord | Tally]) -> Iterator[Key]:
    """The keys that the store already has for another record, or for an older copy."""
    for batch, _ in _batches(records):
        heads = store.heads([record.head.key for record in batch])
        for (head, commits, *_), there in zip(batch, heads, strict=True):
            if there is None:
                continue
            is_same = there.listing.lifetime == head.listing.lifetime
            # The store's copy may have gone on since, or been pruned.
            if is_same and there.tip != head.tip and there.listing.status != PRUNED:
                found = store.read(head.key)
                is_same = found is not None and found[1][: len(commits)] == commits
            if not is_same:
                yield head.key


def restore(store: Store, records: Iterable[ExportedRecord | Tally]) -> Iterator[bool]:
    """Store the records, and yield whether each was new. Nothing that is there is changed."""
    book = usage_book_of(store)
    for batch, tallies in _batches(records):
        if book:  # This comes first, since a worker may take a run as soon as it is stored.
            book.retally([(None, each) for each in tallies])
        yield from store.restore(batch)


def _batches(
    items: Iterable[ExportedRecord | Tally],
) -> Iterator[tuple[list[ExportedRecord], list[Tally]]]:
    records, tallies, size = [], [], 0
    for item in items:
        if isinstance(item, Tally):
            tallies.append(item)
        else:
            records.append(item)
            size += sum(map(len, item.commits))
        if max(len(records), len(tallies)) >= BATCH or size > BATCH_BYTES:
            yield records, tallies
            records, tallies, size = [], [], 0
    yield records, tallies


def _summary_lines(store: Store, only: str | None, folded: set[str]) -> Iterator[str]:
    """The other runs' summaries follow from their commits."""
    book, last = usage_book_of(store), (only or "", "")
    while book and (page := book.summaries_after(last, BATCH)):
        for namespace, lifetime, summary in page:
            if only not in (None, namespace):
                return
            if lifetime not in folded and _is_gone(store, namespace, lifetime):
                line = {"namespace": namespace, "lifetime": lifetime, "summary": summary.decode()}
                yield json.dumps(line | {"digest": digest(line)})
        last = page[-1][:2]


def _is_gone(store: Store, namespace: str, lifetime: str) -> bool:
    key = store.find(namespace, lifetime)
    head = key and store.heads([key])[0]
    return not head or head.listing.status == PRUNED


def _tally(row: dict[str, Json]) -> Tally:
    line = {field: _field(row, field, str) for field in ("namespace", "lifetime", "summary")}
    if digest(line) != _field(row, "digest", str):
        raise ValueError("its summary does not match its digest")
    try:
        summary = unpacked(line["summary"].encode())
        return whole_tally(line["namespace"], line["lifetime"], summary)
    except TypeError:
        raise ValueError("its summary is malformed") from None


def _is_later_turn(run: Head, turns: dict[Key, tuple[str, int]]) -> bool:
    """Whether the run is a turn that began after its parent was exported.

    The exported parent would give the same id to a turn of its own.
    """
    parent, number = Key(run.key.namespace, run.listing.link or ""), run.key.id.rpartition("/")[2]
    lifetime, count = turns.get(parent, ("", 0))
    is_turn = (
        lifetime and number.isdecimal() and run.key.id == run_id(parent.id, lifetime, int(number))
    )
    return bool(is_turn) and int(number) > count


def _line(head: Head, commits: list[bytes]) -> str:
    fields = {field: getattr(head, field) for field in ("revision", "fence", *TIMES)}
    chain = {"tip": head.tip.hex(), "commits": [base64.b64encode(c).decode() for c in commits]}
    return json.dumps(head.key._asdict() | head.listing._asdict() | fields | chain)


def _row(line: str | bytes) -> dict[str, Json]:
    try:
        row = json.loads(line)
    except (RecursionError, ValueError):
        raise ValueError(
            "it is not whole JSON. An export is UTF-8 text with one object on each line, so it "
            "must not be compressed, reformatted or cut"
        ) from None
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    return row


def _field(row: dict[str, Json], field: str, kind: Any) -> Any:
    if field not in row:
        raise ValueError(f"it lacks the field {field!r}")
    if not isinstance(value := row[field], kind) or (type(value) is int and abs(value) >> 63):
        raise ValueError(f"its field {field!r} has the wrong kind of value")
    return value


def _record(row: dict[str, Json]) -> Iterator[ExportedRecord | Tally]:
    namespace, id, tip = (_field(row, field, str) for field in ("namespace", "id", "tip"))
    is_account = row.get("kind") == "account"
    key = Key(ACCOUNTS if is_account else name("Its namespace", namespace), name("Its id", id))
    listing = Listing(*(_field(row, *each) for each in Listing.__annotations__.items()))
    numbers = (_field(row, field, int) for field in (*TIMES, "revision", "fence"))
    created, updated, lease, revision, fence = numbers
    encoded = _field(row, "commits", list)
    try:
        commits = [base64.b64decode(commit, validate=True) for commit in encoded]
        head = Head(
            key=key,
            listing=listing,
            created_at=created,
            tip=bytes.fromhex(tip),
            revision=revision,
            fence=fence,
            lease_until=lease,
            guest_until=0,
            updated_at=updated,
        )
    except (TypeError, ValueError):
        raise ValueError("its commits are not base64, or its tip is not hexadecimal") from None
    state = _fold(head, commits)
    if isinstance(state, State) and (tally := tally_of(key.namespace, EMPTY, state)):
        yield tally
    if state is None:
        yield ExportedRecord(head, commits=[], requests=[])
    elif isinstance(state, AccountState):
        yield ExportedRecord(head, commits, [], [snapshot_of(state, head.tip, head.revision)])
    else:
        yield ExportedRecord(head, commits, request_rows(state), entries_of(key, state))


def _fold(head: Head, commits: list[bytes]) -> AnyState | None:
    if head.listing.status == PRUNED:
        return None
    return whole_state(head, commits)
