"""Checks everything in a store: each chain, each invariant at each event, and the indexes."""

from collections.abc import Iterator

from exagent.core.read.invariants import Auditor
from exagent.journal.kinds import RUN, AnyState
from exagent.journal.record import Record, catch_up, damaged, kind_in, read, request_rows
from exagent.journal.store import PRUNED, Head, Key, RequestQuery, RunQuery, Store
from exagent.values.errors import ExAgentError, NotFound, StoreUnavailable

PAGE = 500


def all_heads(
    store: Store, namespace: str | None, statuses: tuple[str, ...] = ()
) -> Iterator[Head]:
    """Of every kind, newest first, a page at a time."""
    for each in store.namespaces() if namespace is None else [namespace]:
        query = RunQuery(each, statuses, limit=PAGE, kind=None)
        while heads := store.runs(query):
            yield from heads
            query = query._replace(after=heads[-1].key.id)


def audit_store(store: Store, namespace: str | None = None) -> Iterator[tuple[Key, str | None]]:
    """Every record, with what is wrong with it or None. Runs may go on meanwhile."""
    for head in all_heads(store, namespace):
        try:
            audit_run(store, head.key)
        except NotFound:  # Pruned since it was listed.
            continue
        except StoreUnavailable:
            raise
        except (ExAgentError, AttributeError, LookupError, TypeError, ValueError) as error:
            yield head.key, f"{type(error).__name__}: {error}"
        else:
            yield head.key, None


def audit_run(store: Store, key: Key) -> AnyState:
    found = store.read(key)
    if found is None:
        raise NotFound(f"There is no run {key.id!r}.")
    (head, commits), auditor = found, Auditor()
    if (kind := kind_in(head)) is not RUN:  # Their reducers are their invariants.
        other: AnyState = catch_up(Record(key, kind.empty), head, commits).state
        turns = [Key(key.namespace, turn.run) for turn in getattr(other, "turns", ())]
        lost = [each for each in store.heads(turns) if not each or each.listing.status == PRUNED]
        if lost and store.heads([key]) == [head]:
            raise damaged(key, f"{len(lost)} runs of its history are missing")
        return other
    for _, events in read(key, "", b"", 0, head, commits):
        auditor.commit(events)
    auditor.finish()
    state = auditor.state
    if (state.id, state.fence, RUN.listing(state)) != (key.id, head.fence, head.listing):
        raise damaged(key, "its head does not agree with its commits")
    if sum(map(len, commits)) > state.bytes:
        raise damaged(key, "it takes more bytes than it has counted")
    rows = store.requests(RequestQuery(key.namespace, key.id))
    expected = request_rows(state)
    (now,) = store.heads([key])
    if rows != expected and now and now.tip == head.tip:
        raise damaged(key, "the index of requests does not agree with its commits")
    return state
