"""What waits in a store, for metrics."""

from exagent.journal.record import request_from
from exagent.journal.store import RequestQuery, Store, searches_of
from exagent.runtime.host.machine import Host
from exagent.values.fleet import Backlog


def backlog_of(store: Store, host: Host) -> list[Backlog]:
    """One for each namespace in which something waits. This blocks."""
    found, now = [], host.time().wall
    for namespace, ready, requests in searches_of(store).backlog():
        rows = store.requests(RequestQuery(namespace)) if requests else []
        oldest = min((request_from(row).created_ms for row in rows), default=now)
        found.append(Backlog(namespace, ready, requests, max(0, now - oldest) / 1000))
    return found
