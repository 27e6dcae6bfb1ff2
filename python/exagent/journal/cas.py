"""The rules of a head row, written once for every store.

A store either locks the row while it applies them, or writes only if the row has not changed.
"""

from collections.abc import Callable
from typing import cast

from exagent._native import CommitRejected, admit
from exagent.journal.store import NEVER, PRUNED, Append, Head, Lease, ProcessRow, Reply
from exagent.values.runs import FINAL, process_of

TURN_GRACE_MS = 2000
"""How long whoever opens a turn has to create its run, before a worker does."""


def append(
    head: Head | None, append: Append, stored: bytes | None, now: int
) -> tuple[Reply, Head | None]:
    """The reply, and the head to write if it has changed.

    `stored` is the commit that already has the append's revision. Only when the reply is
    "committed" does the store add the commit and update its requests and entries.
    """
    if head and head.listing.status == PRUNED:
        return "lifetime", None
    try:
        admitted = admit(head.tip if head else None, append.commit, stored)
    except CommitRejected as refusal:
        if head and append.yield_ms and refusal.args[0] == "revision":
            return "revision", head._replace(guest_until=now + append.yield_ms)
        return cast(Reply, refusal.args[0]), None
    if admitted is None:
        return "replayed", None
    tip, revision, fence = admitted
    listing = append.listing or (head.listing if head else None)
    if revision != append.revision or listing is None:
        return "corrupt", None
    lease_until = now + append.lease_ms
    if head:
        if append.expired_lease not in (None, head.lease_until):
            return "owned", None
        if not append.lease_ms:
            lease_until = head.lease_until
        elif now < head.guest_until and fence == head.fence:
            return "yield", None
    if listing.status == "ready" and not (head and head.listing.status == "ready"):
        lease_until = now
    created_at = head.created_at if head else now
    return "committed", Head(
        append.key,
        listing,
        created_at,
        tip,
        revision,
        fence,
        lease_until,
        guest_until=0,
        updated_at=now,
    )


def renew(head: Head | None, lease: Lease, now: int) -> Head | None:
    """The head with a fresh lease, or None if the run is no longer this owner's."""
    if head is None or (head.listing.lifetime, head.listing.owner) != (lease.lifetime, lease.owner):
        return None
    return head._replace(lease_until=now + lease.lease_ms)


def is_held(head: Head, now: int, is_dead: Callable[[str], bool]) -> bool:
    """Whether a run has an owner whose lease lasts, and whose process is not proven dead."""
    listing = head.listing
    is_leased = listing.status == "running" and now < head.lease_until
    return is_leased and not is_dead(process_of(listing.owner))


def is_unchanged(head: Head | None, seen: Head) -> bool:
    """Whether the record has had no commit, and has not been pruned, since it was seen."""
    return head is not None and head.tip == seen.tip and head.listing.status != PRUNED


def tombstone(head: Head) -> Head:
    return head._replace(listing=head.listing._replace(status=PRUNED, reason=None))


def is_due(
    head: Head, linked: Head | None, now: int, *, owner_is_dead: bool, ignores_holds: bool = False
) -> bool:
    """Whether a worker should look at it. `linked` is a conversation's open run, if that exists."""
    listing = head.listing
    if now < head.taken_until and not ignores_holds:
        return False
    if listing.status == "running":
        return owner_is_dead or head.lease_until <= now
    if listing.status == "busy":  # Its run is yet to be created, or to be consumed.
        return linked.listing.status in FINAL if linked else head.updated_at + TURN_GRACE_MS <= now
    return listing.status == "ready" or (listing.alarm is not None and listing.alarm <= now)


def due_since(head: Head) -> int:
    """When a record that is due became so."""
    if head.listing.status == "ready":
        return head.lease_until
    return head.listing.alarm or head.updated_at


def movable_since(head: Head) -> int:
    """From when a worker could take a record that is ready, running or waiting."""
    if head.listing.status != "waiting":
        return head.lease_until
    return NEVER if head.listing.alarm is None else head.listing.alarm


def announce(stored: ProcessRow | None, process: ProcessRow, now: int) -> ProcessRow | None:
    """The row of a process that has just been seen, or None if it is recorded as dead."""
    if stored and stored.dead_at is not None:
        return None
    return process._replace(started_at=stored.started_at if stored else now, seen_at=now)


def declare_dead(stored: ProcessRow, by: str, now: int) -> ProcessRow:
    """The row after the decision. One that was seen within its lease is left as it is."""
    if stored.dead_at is not None or now < stored.silent_from:
        return stored
    return stored._replace(dead_at=now, declared_by=by)
