"""Checks everything in a store: each chain, each invariant at each event, and the indexes."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from exagent.core import Auditor, State
from exagent.core.multi_run.account import AccountState
from exagent.journal import cas, snapshots
from exagent.journal.indexes import NOT_DERIVED, entries_of
from exagent.journal.kinds import ACCOUNT, RUN, AnyState
from exagent.journal.record import (
    MALFORMED,
    damaged,
    kind_in,
    read,
    request_rows,
    whole_state,
)
from exagent.journal.store import (
    PRUNED,
    EntryQuery,
    Head,
    Key,
    RequestQuery,
    Store,
    all_heads,
    usage_book_of,
)
from exagent.journal.tallies import unpacked
from exagent.values.errors import ExAgentError, MigrationNeeded, NotFound, StoreUnavailable


def audit_store(store: Store, namespace: str | None = None) -> Iterator[tuple[Key, str | None]]:
    """Yield the key of every record, with what is wrong with it or None.

    Runs may go on meanwhile.
    """
    for head in all_heads(store, namespace):
        try:
            audit_record(store, head.key)
        except NotFound:  # Pruned since it was listed.
            continue
        except StoreUnavailable:
            raise
        except (ExAgentError, *MALFORMED) as error:
            yield head.key, f"{type(error).__name__}: {error}"
        else:
            yield head.key, None


def audit_record(store: Store, key: Key) -> AnyState:
    found = store.read(key)
    if found is None:
        raise NotFound(f"There is no run {key.id!r}.")
    (head, commits), auditor = found, Auditor()
    if kind_in(head) is not RUN:  # Their reducers are their invariants.
        other = whole_state(head, commits)
        turns = [Key(key.namespace, turn.run) for turn in getattr(other, "turns", ())]
        lost = [each for each in store.heads(turns) if not each or each.listing.status == PRUNED]
        if lost and store.heads([key]) == [head]:
            raise damaged(key, f"{len(lost)} runs of its history are missing")
        if isinstance(other, AccountState):
            _check_snapshot(store, head, commits)
        return other
    for _, events in read(key, "", b"", 0, head, commits):
        auditor.commit(events)
    auditor.finish()
    state = auditor.state
    if (state.id, state.fence, RUN.listing(state)) != (key.id, head.fence, head.listing):
        raise damaged(key, "its head does not agree with its commits")
    if sum(map(len, commits)) > state.bytes:
        raise damaged(key, "it takes more bytes than it has counted")
    if (index := _wrong_index(store, key, state)) and cas.is_unchanged(store.heads([key])[0], head):
        raise damaged(key, f"{index} does not agree with its commits")
    return state


def _wrong_index(store: Store, key: Key, state: State) -> str | None:
    if store.requests(RequestQuery(key.namespace, key.id)) != request_rows(state):
        return "the index of requests"
    with suppress(MigrationNeeded):  # A database of format 1 has no entries yet.
        stored = store.entries(EntryQuery(record=key))
        if [each for each in stored if not each.key.startswith(NOT_DERIVED)] != entries_of(
            key, state
        ):
            return "the index of entries"
        if book := usage_book_of(store):
            (summary,) = book.summaries(key.namespace, [state.lifetime])
            if (unpacked(summary).charges if summary else {}) != state.tallied:
                return "its summary"
    return None


def _check_snapshot(store: Store, head: Head, commits: list[bytes]) -> None:
    found = snapshots.from_snapshot(store.entries(EntryQuery(record=head.key)))
    if found and found[2] <= head.revision:
        batches = islice(read(head.key, "", b"", 0, head, commits), found[2])
        folded = ACCOUNT.fold(ACCOUNT.empty, (each for _, events in batches for each in events))
        if folded != found[0]:
            raise damaged(head.key, "its snapshot does not agree with its commits")
