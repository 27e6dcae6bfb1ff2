"""Until its function is called an attempt has not started, and can still be taken back."""

import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from exagent.runtime.host.machine import invoke, is_async

STALE_SECONDS = 0.1
"""After a longer wait for a thread or for an acknowledgement, the owner looks for news again."""

MayStart: TypeAlias = Callable[[bool], bool]
"""The owner's last word on an attempt. If it is given True it looks for news first, and blocks."""


class Withdrawn(Exception):
    """The attempt's function was never called."""


class Ticket:
    """One attempt on its way to being called. It either begins or is withdrawn."""

    __slots__ = ("_claim", "_may_start", "_now", "_queued_at", "begun_at")

    def __init__(self, now: Callable[[], float], may_start: MayStart) -> None:
        self._now, self._may_start = now, may_start
        self._claim: threading.Lock | None = None
        self.begun_at: float | None = None
        """When it got its thread. An async function needs none."""

    def call(
        self, function: Callable[[], Any], then: Callable[[Any], Any] = lambda it: it
    ) -> Awaitable[Any]:
        """Call the attempt's function. If that takes a thread, `then` gets its value there."""
        if is_async(function):
            if not self._may_start(False):
                raise Withdrawn
            return function()  # type: ignore[no-any-return]
        self._claim, self._queued_at = (claim := threading.Lock()), self._now()

        def begin() -> Any:
            is_stale = self._now() - self._queued_at > STALE_SECONDS and not claim.locked()
            if not (self._may_start(is_stale) and claim.acquire(blocking=False)):
                raise Withdrawn
            self.begun_at = self._now()
            return then(function())

        return invoke(begin)

    def waits_since(self) -> float | None:
        """When it joined the queue, if it is still there."""
        return self._queued_at if self._claim and not self._claim.locked() else None

    def withdraw(self) -> bool:
        """Returns whether the attempt was still waiting. If so, it will never begin."""
        return self._claim is not None and self._claim.acquire(blocking=False)
