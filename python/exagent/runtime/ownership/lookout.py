"""The last look that an owner takes before a call starts, for a cancel or a takeover.

Looking and starting are two steps, and a process can be held up between them for any time. So a
look is dated from when it was sent to the store, and its age is checked as the call begins.
`specs/start.pml` is the model.
"""

from collections.abc import Callable

from exagent.core import Time
from exagent.journal.record import Record
from exagent.journal.store import Lease, Store
from exagent.runtime.host.machine import Host
from exagent.runtime.ownership.presence import Presence
from exagent.values.errors import ExAgentError


class Lookout:
    """Says whether a call whose intent is committed may still start."""

    def __init__(
        self, store: Store, host: Host, presence: Presence, lease: Lease, own: Callable[[], Record]
    ) -> None:
        """`own` gives the record as far as the owner has read it."""
        self._store, self._host, self._presence = store, host, presence
        self._lease, self._own = lease, own

    def is_recent(self, looked: Time) -> bool:
        """A look renews the lease, so nobody can have taken over since one that is recent."""
        is_leased = self._host.since(looked) <= self._lease.lease_ms // 2
        return is_leased and self._presence.is_confirmed

    def may_start(self, looked: Time, must_look_again: bool) -> bool:
        """Asked as the call begins. Looking again blocks, so only a call's own thread does that."""
        if must_look_again:
            looked = self._host.time()
            if not self._finds_no_news():
                return False
        state = self._own().state
        is_late = state.deadline is not None and self._host.time().wall >= state.deadline
        return not (is_late or state.halt) and self.is_recent(looked)

    def _finds_no_news(self) -> bool:
        try:
            if not self._presence.is_confirmed:
                self._presence.announce()
            (revision,) = self._store.renew([self._lease])
        except ExAgentError:
            return False
        return revision is not None and revision <= self._own().revision
