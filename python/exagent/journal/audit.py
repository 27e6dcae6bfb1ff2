"""Checks everything in a store: each chain, each invariant at each event, and the indexes."""

from collections.abc import Iterator

from exagent.core import State
from exagent.core.invariants import Auditor
from exagent.journal.record import Record, damaged, listing, read, request_row
from exagent.journal.store import Key, RequestQuery, RunQuery, Store
from exagent.values.errors import ExAgentError, NotFound, StoreUnavailable

PAGE = 500


def audit_store(store: Store, namespace: str | None = None) -> Iterator[tuple[Key, str | None]]:
    """Every run, with what is wrong with it or None. Runs may go on meanwhile."""
    for each in store.namespaces() if namespace is None else [namespace]:
        query = RunQuery(each, limit=PAGE)
        while heads := store.runs(query):
            for head in heads:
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
            query = query._replace(after=heads[-1].key.id)


def audit_run(store: Store, key: Key) -> State:
    found = store.read(key)
    if found is None:
        raise NotFound(f"There is no run {key.id!r}.")
    (head, commits), auditor = found, Auditor()
    for _, events in read(Record(key), head, commits):
        auditor.commit(events)
    auditor.finish()
    state = auditor.state
    if (state.id, state.fence, listing(state)) != (key.id, head.fence, head.listing):
        raise damaged(key, "its head does not agree with its commits")
    if sum(map(len, commits)) > state.bytes:
        raise damaged(key, "it takes more bytes than it has counted")
    rows = store.requests(RequestQuery(key.namespace, key.id))
    expected = sorted(request_row(each.request) for each in state.pending.values())
    (now,) = store.heads([key])
    if rows != expected and now and now.tip == head.tip:
        raise damaged(key, "the index of requests does not agree with its commits")
    return state
