"""Keeps leases alive in the background, and brings owners news of other people's commits."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from attrs import define

from exagent.journal.store import Lease, Store
from exagent.runtime.host.machine import Host

logger = logging.getLogger("exagent")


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


class Leases:
    """The leases of one runtime. A thread renews them, so a blocked event loop loses none."""

    def __init__(self, store: Store, host: Host, lease_ms: int) -> None:
        self._store, self._host = store, host
        self._interval_ms = min(lease_ms // 5, 500)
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
        quiet_since = self._host.time().steady - self._interval_ms
        with self._lock:
            held_leases = [each for each in self.held_leases.values() if not each.loop.is_closed()]
            if not held_leases:
                self._beating = False
                return False
        due = [each for each in held_leases if each.is_claimed and each.renewed <= quiet_since]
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
