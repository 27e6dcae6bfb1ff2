"""Seals events into commits, and verifies and folds stored commits."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, cast

from typing_extensions import TypeVar

from exagent import _native
from exagent._native import digest
from exagent.core import EMPTY, Event, State
from exagent.core.encoding import codec
from exagent.core.multi_run.account import AccountState
from exagent.journal import snapshots
from exagent.journal.indexes import changed_entries, untold
from exagent.journal.kinds import KINDS, AnyState, Kind, kind_of, run_listing
from exagent.journal.store import PRUNED, Append, Head, Key, RequestRow
from exagent.journal.tallies import tally_of
from exagent.primitives import CLAIM, GUEST, OWNER
from exagent.values.errors import (
    CorruptJournal,
    IllegalEvent,
    InvariantViolated,
    NewerFormat,
    Pruned,
    RunConflict,
    StoreError,
)
from exagent.values.runs import Request

S = TypeVar("S", bound=AnyState, default=State)

Commit: TypeAlias = tuple[int, list[Any]]
"""A revision, with its events."""

NO_LIMIT = 2**62
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
"""What decoding or folding raises for an event whose fields are not of their types."""


class Record(NamedTuple, Generic[S]):
    """One journal, as far as this process has read it: its state, and the end of its chain."""

    key: Key
    state: S = cast(Any, EMPTY)
    tip: bytes = b""
    revision: int = 0


class Writer(NamedTuple):
    """Who commits. A guest has no lease or fence, and an owner has no fence before its claim."""

    nonce: int
    """A random number, by which the store tells this writer's repeated commit from a rival's."""
    lease_ms: int = 0
    fence: int = 0


def seal(
    record: Record, events: Sequence[Event], after: State, writer: Writer
) -> tuple[Append, Record]:
    """The append that commits `events`, and the record as it will be once that is stored."""
    before, revision, (nonce, lease_ms, fence) = record.state, record.revision + 1, writer
    role = OWNER if fence else CLAIM if after.fence > before.fence else GUEST
    tip = record.tip or _native.origin(after.lifetime)
    try:
        commit, tip = _native.seal(
            tip,
            (role, fence or after.fence, nonce),
            codec.encode(events),
            after.byte_limit,
            after.reserved_bytes,
        )
    except _native.CommitRejected as refusal:
        raise InvariantViolated(f"closable: a commit of run {after.id!r} is too large") from refusal
    append = Append(record.key, revision, commit, lease_ms=lease_ms)
    # Most commits are an owner's that change nothing but the chain.
    if role != OWNER or after.status != "running" or after.pending is not before.pending:
        append = _with_indexes(append, before, after)
    return append, Record(record.key, after, tip, revision)


def _with_indexes(append: Append, before: State, after: State) -> Append:
    key, raised, ended = append.key, list[str](), list[str]()
    entries = changed_entries(key, before, after)
    if after.pending is not before.pending:
        was, now = before.pending, after.pending
        # A request that has had a vote is both ended and raised.
        raised = [id for id, pending in now.items() if was.get(id) is not pending]
        ended = [id for id, pending in was.items() if now.get(id) is not pending]
        entries += untold(key, {*raised} - {*ended}, {*ended} - {*raised})
    return append._replace(
        listing=run_listing(after),
        raised=tuple(request_row(after.pending[id].request) for id in raised),
        ended=tuple(ended),
        entries=entries,
        tally=tally_of(key.namespace, before, after),
    )


def seal_unowned(
    record: Record[S], events: Sequence[object], nonce: int
) -> tuple[Append, Record[S]]:
    """As `seal`, for a record that is no run, to which everybody commits as a guest."""
    kind, revision = kind_of(record.state), record.revision + 1
    after = kind.fold(record.state, events)
    tip = record.tip or _native.origin(after.lifetime)
    commit, tip = _native.seal(tip, (GUEST, 0, nonce), codec.encode(events), NO_LIMIT, 0)
    entries = changed_entries(record.key, record.state, after)
    if isinstance(after, AccountState) and revision % snapshots.EVERY == 0:
        entries = (snapshots.snapshot_of(after, tip, revision),)
    append = Append(record.key, revision, commit, listing=kind.listing(after), entries=entries)
    return append, Record(record.key, after, tip, revision)


def catch_up(
    record: Record[S], head: Head, commits: Sequence[bytes], news: list[Commit] | None = None
) -> Record[S]:
    """Verify and fold the commits that follow the record's. `news` gets them, decoded."""
    key, kind = record.key, kind_of(record.state)
    batches: Iterable[Commit]
    batches = read(key, record.state.lifetime, record.tip, record.revision, head, commits)
    if kind_in(head) is not kind:
        raise RunConflict(f"{key.id!r} is a {head.listing.kind}, not a {kind.name}.")
    if news is not None:
        news += (batches := list(batches))
    try:
        state = kind.fold(record.state, events_in(batches))
    except (IllegalEvent, *MALFORMED) as error:
        raise damaged(key, str(error)) from error
    if not state.lifetime or (state.id, kind.listing(state)) != (head.key.id, head.listing):
        raise damaged(key, "its head does not agree with its commits")
    return Record(key, state, head.tip, head.revision)


def events_in(commits: Iterable[Commit]) -> Iterator[Any]:
    return (event for _, events in commits for event in events)


def whole_state(head: Head, commits: Sequence[bytes]) -> AnyState:
    """Verify and fold all the commits of a record of any kind."""
    state: AnyState = catch_up(Record(head.key, kind_in(head).empty), head, commits).state
    return state


def read(
    key: Key, lifetime: str, tip: bytes, revision: int, head: Head, commits: Sequence[bytes]
) -> Iterator[Commit]:
    """The events of each commit after `tip`. The whole chain is verified before any is decoded."""
    if head.listing.status == PRUNED or lifetime not in ("", head.listing.lifetime):
        what = head.listing.kind.capitalize()
        raise Pruned(f"{what} {key.id!r} was pruned, and its id cannot be used again.")
    try:
        tip, bodies = _native.verify(tip or _native.origin(head.listing.lifetime), commits)
    except _native.CommitRejected as refusal:
        code, why = refusal.args
        if code == "newer":
            raise newer(key, why) from None
        raise damaged(key, why) from None
    except TypeError as error:
        raise damaged(key, "a commit is not stored as bytes") from error
    if tip != head.tip or revision + len(bodies) != head.revision:
        found = revision + len(bodies)
        raise damaged(key, f"its {found} commits do not end at its head, revision {head.revision}")
    table = kind_in(head).events
    return ((n, _decode(key, n, body, table)) for n, body in enumerate(bodies, revision + 1))


def kind_in(head: Head) -> Kind[Any]:
    if head.listing.kind not in KINDS:
        raise newer(head.key, f"it is a record of the kind {head.listing.kind!r}")
    return KINDS[head.listing.kind]


def _decode(key: Key, revision: int, body: bytes, table: dict[str, Any]) -> list[Any]:
    try:
        return codec.decode(body, table)
    except NewerFormat as error:
        raise newer(key, f"commit {revision}: {error}") from None
    except Exception as error:
        raise damaged(key, f"commit {revision} has a malformed event ({error!r})") from error


def request_rows(state: AnyState) -> list[RequestRow]:
    pending = state.pending.values() if isinstance(state, State) else ()
    return sorted(request_row(each.request) for each in pending)


def request_row(request: Request) -> RequestRow:
    # The row lies outside the chain of commits, so it has a digest of its own.
    packed = codec.pack(request)
    body = json.dumps([digest(packed), packed], ensure_ascii=False).encode()
    return RequestRow(request.id, request.kind, request.tool, body)


def request_from(row: RequestRow) -> Request:
    try:
        expected, packed = json.loads(row.body)
        if digest(packed) != expected:
            raise ValueError("its digest does not match")
        request: Request = codec.unpack(packed, {"request": Request})
    except NewerFormat as error:
        raise NewerFormat(f"Request {row.id} needs a later exagent: {error}.") from None
    except (ValueError, TypeError, LookupError) as error:
        raise CorruptJournal(f"The stored request {row.id} is damaged: {error}") from error
    if request.id != row.id:
        raise CorruptJournal(f"The stored request {row.id} is damaged: it has another's body")
    return request


def newer(key: Key, why: str) -> StoreError:
    return NewerFormat(f"Run {key.id!r} needs a later exagent: {why}.")


def damaged(key: Key, why: str) -> StoreError:
    return CorruptJournal(f"The journal of {key.id!r} is damaged: {why}. Restore a backup.")
