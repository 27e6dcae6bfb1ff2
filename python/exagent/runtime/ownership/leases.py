"""Keeps leases alive in the background, and brings owners news of other people's commits."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from attrs import define

from exagent.journal.store import Lease, Store
from exagent.runtime.host.machine import Host
from exagent.runtime.ownership.presence import Presence

logger = logging.getLogger("exagent")

LEAST_PATIENCE_MS = 10_000


@define
class HeldLease:
    """One owner's lease on one run, as the thread that renews leases sees it."""

    lease: Lease
    loop: asyncio.AbstractEventLoop
    notify: Callable[[], None]
    """Tells the owner that somebody else has committed."""
    is_claimed: bool = False
    """Whether the owner's claim is committed. There is no lease to renew before that."""
    revision: int = 0
    """The last revision that the owner knows of."""
    renewed: int = 0
    """When the owner last sent a commit, on its monotonic clock. Each commit renews the lease."""
    waits_since: int | None = None
    """When it sent the commit that it waits for, if it waits for one."""


class Leases:
    """The leases of one runtime. A thread renews them, so a loop that blocks briefly loses none.

    It stops renewing a lease whose owner cannot move, so that a healthy process can take over.
    """

    def __init__(self, store: Store, host: Host, lease_ms: int, presence: Presence) -> None:
        self._store, self._host, self._presence = store, host, presence
        self._interval_ms = min(lease_ms // 5, 500)
        self._patience_ms = max(lease_ms, LEAST_PATIENCE_MS)
        self._pinged: dict[asyncio.AbstractEventLoop, int] = {}
        """For each loop that has yet to answer: when it was asked whether it still runs."""
        self._hindrance: str | None = None
        self._lock = threading.Lock()
        self._beating = False
        self.held_leases: dict[str, HeldLease] = {}

    def add(self, held_lease: HeldLease) -> None:
        with self._lock:
            self.held_leases[held_lease.lease.owner] = held_lease
            if not self._beating:
                self._host.repeat(self._interval_ms / 1000, self._beat)
                self._beating = True

    def remove(self, owner: str) -> None:
        with self._lock:
            del self.held_leases[owner]

    def _beat(self) -> bool:
        """Renew the leases that no commit has renewed lately. Returns whether any are held."""
        now = self._host.time().steady
        with self._lock:
            held_leases = [each for each in self.held_leases.values() if not each.loop.is_closed()]
            if not held_leases:
                self._beating = False
                self._pinged.clear()
                return False
        quiet = (each for each in held_leases if each.renewed <= now - self._interval_ms)
        due = self._those_served([each for each in quiet if each.is_claimed], now)
        try:
            revisions = self._store.renew([each.lease for each in due]) if due else []
        except Exception as error:  # Whatever it was, the next beat may work.
            logger.warning("Could not renew %d leases: %s", len(due), error)
            return True
        for held_lease, revision in zip(due, revisions, strict=True):
            if revision is None or revision > held_lease.revision:
                with suppress(RuntimeError):  # Its loop has just closed.
                    held_lease.loop.call_soon_threadsafe(held_lease.notify)
        return True

    def _those_served(self, held_leases: list[HeldLease], now: int) -> list[HeldLease]:
        """The leases whose owners can still move. The log hears of the others."""
        for loop in {each.loop for each in held_leases} - self._pinged.keys():
            self._pinged[loop] = now
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._pinged.pop, loop, None)
        hindrances = [self._hindrance_of(each, now - self._patience_ms) for each in held_leases]
        hindrance = next(filter(None, hindrances), None)
        if hindrance and hindrance != self._hindrance:
            count = sum(map(bool, hindrances))
            logger.warning("No longer renewing %d leases, because %s.", count, hindrance)
        self._hindrance = hindrance
        return [each for each, why in zip(held_leases, hindrances, strict=True) if not why]

    def _hindrance_of(self, held_lease: HeldLease, long_ago: int) -> str | None:
        seconds = f"{self._patience_ms / 1000:g} s"
        if self._presence.is_declared_dead:
            return "this process has been declared dead"
        if self._pinged.get(held_lease.loop, long_ago) < long_ago:
            return f"the event loop has been blocked for {seconds}, as by a blocking async tool"
        if (held_lease.waits_since or long_ago) < long_ago:
            return f"the store has not answered a commit for {seconds}"
        return None
