"""One run's journal, as far as this process has read it: the tip of its chain, and its state."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from exagent import _native
from exagent.core import EMPTY, State, fold
from exagent.core.events import Event
from exagent.journal import codec
from exagent.journal.store import PRUNED, Append, Head, Key, Listing, RequestRow
from exagent.values.errors import (
    CorruptJournal,
    IllegalEvent,
    InvariantViolated,
    NewerFormat,
    Pruned,
    StoreError,
)
from exagent.values.runs import Request

OWNER, CLAIM, GUEST = range(3)


class Record(NamedTuple):
    key: Key
    state: State = EMPTY
    tip: bytes = b""
    revision: int = 0


class Writer(NamedTuple):
    """A guest has neither a lease nor a fence, and an owner has no fence before its claim."""

    nonce: int
    lease_ms: int = 0
    fence: int = 0


def seal(
    record: Record, events: Sequence[Event], after: State, writer: Writer
) -> tuple[Append, Record]:
    """The append that commits `events`, and the record once it has."""
    before, revision, (nonce, lease_ms, fence) = record.state, record.revision + 1, writer
    role = OWNER if fence else CLAIM if after.fence > before.fence else GUEST
    tip = record.tip or _native.origin(after.lifetime)
    try:
        commit, tip = _native.seal(
            tip,
            (role, fence or after.fence, nonce),
            codec.encode(events),
            after.byte_limit,
            after.room,
        )
    except _native.Refused as refusal:
        raise InvariantViolated(f"closable: a commit of run {after.id!r} is too large") from refusal
    append = Append(record.key, revision, commit, None, lease_ms)
    if role != OWNER or after.status != "running" or after.pending is not before.pending:
        append = append._replace(
            listing=listing(after),
            raised=tuple(
                request_row(pending.request)
                for id, pending in after.pending.items()
                if id not in before.pending
            ),
            ended=tuple(id for id in before.pending if id not in after.pending),
        )
    return append, Record(record.key, after, tip, revision)


def catch_up(
    record: Record, head: Head, commits: Sequence[bytes], news: list[Event] | None = None
) -> Record:
    """Verify and fold the commits that follow the record's."""
    events: Iterable[Event] = (each for _, batch in read(record, head, commits) for each in batch)
    if news is not None:
        news += (events := list(events))
    try:
        state = fold(record.state, events)
    except (IllegalEvent, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(record.key, str(error)) from error
    if not state.lifetime or (state.id, listing(state)) != (head.key.id, head.listing):
        raise damaged(record.key, "its head does not agree with its commits")
    return Record(record.key, state, head.tip, head.revision)


def read(record: Record, head: Head, commits: Sequence[bytes]) -> Iterator[tuple[int, list[Event]]]:
    """The events of each commit. The whole chain is verified before the first is decoded."""
    key = record.key
    if head.listing.status == PRUNED or record.state.lifetime not in ("", head.listing.lifetime):
        raise Pruned(f"Run {key.id!r} was pruned. Use a new id to run it again.")
    try:
        tip, bodies = _native.verify(record.tip or _native.origin(head.listing.lifetime), commits)
    except _native.Refused as refusal:
        code, why = refusal.args
        if code == "newer":
            raise NewerFormat(f"Run {key.id!r} needs a later exagent: {why}.") from None
        raise damaged(key, why) from None
    except TypeError as error:
        raise damaged(key, "a commit is not stored as bytes") from error
    if tip != head.tip or record.revision + len(bodies) != head.revision:
        found = record.revision + len(bodies)
        raise damaged(key, f"its {found} commits do not end at its head, revision {head.revision}")
    return ((n, _decode(key, n, body)) for n, body in enumerate(bodies, record.revision + 1))


def _decode(key: Key, revision: int, body: bytes) -> list[Event]:
    try:
        return codec.decode(body)
    except Exception as error:
        raise damaged(key, f"commit {revision} has an unknown event ({error!r})") from error


def listing(state: State) -> Listing:
    owner = state.owner if state.status == "running" else None
    pending = len(state.pending)
    return Listing(
        state.lifetime, state.root.name, state.status, state.reason, pending, state.alarm, owner
    )


def request_row(request: Request) -> RequestRow:
    return RequestRow(request.id, request.kind, request.tool, codec.encode_request(request))


def request_from(row: RequestRow) -> Request:
    try:
        request = codec.decode_request(row.body)
    except (ValueError, TypeError, LookupError) as error:
        raise CorruptJournal(f"The stored request {row.id} is damaged: {error}") from error
    if request.id != row.id:
        raise CorruptJournal(f"The stored request {row.id} is damaged: it has another's body")
    return request


def damaged(key: Key, why: str) -> StoreError:
    return CorruptJournal(f"The journal of run {key.id!r} is damaged: {why}. Restore a backup.")
