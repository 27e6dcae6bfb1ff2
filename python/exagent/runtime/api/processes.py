"""Lists the processes of a store, and declares one dead."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

from exagent.journal.record import request_from
from exagent.journal.store import Key, ProcessRow, RequestQuery, Store, all_heads, roster_of
from exagent.runtime.engine import Engine
from exagent.values.errors import CorruptJournal, NotFound, StillAlive
from exagent.values.fleet import ProcessInfo
from exagent.values.runs import Request, moment, process_of

DEAD_ARE_LISTED_MS = 24 * 3600 * 1000


def list_processes(store: Store, namespace: str, only: str | None = None) -> list[ProcessInfo]:
    """This blocks. One that has been dead for a day is left out, unless it still has a run."""
    roster, now = roster_of(store), store.now()
    rows = [row for row in (roster.processes() if roster else ()) if only in (None, row.name)]
    runs, lease_ends = defaultdict[str, list[str]](list), defaultdict[str, int](int)
    for head in all_heads(store, namespace, ("running",)):
        runs[owner := process_of(head.listing.owner)].append(head.key.id)
        lease_ends[owner] = max(lease_ends[owner], head.lease_until)
    for request in _in_doubt(store, namespace):
        runs[request.process or ""].append(request.run_id)
    found = []
    for row in sorted(rows, key=lambda row: (row.started_at, row.name)):
        seen = max(row.seen_at, lease_ends[row.name] - row.lease_ms)
        is_dead = row.dead_at is not None or store.is_dead(row.name)
        is_recent = now < (row.dead_at or seen) + DEAD_ARE_LISTED_MS
        if only or is_recent or runs[row.name] or not is_dead:
            info = ProcessInfo(
                id=row.name,
                host=row.host,
                pid=row.pid,
                status="dead" if is_dead else "alive" if now < seen + row.lease_ms else "silent",
                started_at=moment(row.started_at),
                last_seen=moment(seen),
                runs=tuple(sorted({*runs[row.name]})),
                serves=tuple(row.agents_in(namespace)),
                declared_dead_by=row.declared_by,
                dead_at=None if row.dead_at is None else moment(row.dead_at),
            )
            found.append(info)
    return found


async def declare_dead(engine: Engine, process: str, by: str) -> None:
    """Record the decision, and then tell the runs that wait to hear of it.

    After a crash between the two, their next owners find it out.
    """
    store = engine.store
    await engine.client.ask(partial(_declare, store, process, by), is_long=True)
    for key in await engine.client.ask(partial(_runs_in_doubt, store, process), is_long=True):
        with suppress(NotFound, CorruptJournal):
            await engine.record_dead_owners(await engine.load(key))


def _declare(store: Store, process: str, by: str) -> None:
    roster = roster_of(store)
    rows = [row for row in (roster.processes() if roster else ()) if row.name == process]
    if not (roster and rows):
        raise NotFound(f"There is no process {process!r}. Give an id that `processes` lists.")
    row: ProcessRow | None = rows[0]
    running = all_heads(store, None, ("running",))
    ends = [head.lease_until for head in running if process_of(head.listing.owner) == process]
    if max(ends, default=0) <= store.now():
        row = roster.declare_dead(process, by)
    if row and not store.is_dead(process):
        left = max([*ends, row.silent_from]) - store.now()
        raise StillAlive(
            f"Process {process} (pid {row.pid} on {row.host}) was seen within its lease. Make sure "
            f"that it has ended, and try again in {max(left, 0) // 1000 + 1} s."
        )


def _runs_in_doubt(store: Store, process: str) -> list[Key]:
    found = (
        Key(namespace, request.run_id)
        for namespace in store.namespaces()
        for request in _in_doubt(store, namespace)
        if request.process == process
    )
    return list(dict.fromkeys(found))


def _in_doubt(store: Store, namespace: str) -> list[Request]:
    return [*map(request_from, store.requests(RequestQuery(namespace, kind="uncertain")))]
