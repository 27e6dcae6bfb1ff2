"""This process, as its store lists it. It starts effects only while it cannot be declared dead.

The store refuses to declare a process dead within a lease of when it last saw it. So for that long
after sending a sign of life that was accepted, a process knows that it has not been.
"""

import json
import logging
import os
import socket
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from exagent.core import Time
from exagent.journal.store import EVERYWHERE, ProcessRow, roster_of
from exagent.runtime.host.machine import Host
from exagent.runtime.storage.client import StoreClient
from exagent.runtime.storage.group_commit import Group
from exagent.values.errors import DeclaredDead

logger = logging.getLogger("exagent")


class Presence:
    """A thread shows that the process is alive, even while its event loop is blocked."""

    def __init__(self, client: StoreClient, host: Host, lease_ms: int) -> None:
        self._client, self._host, self._lease_ms = client, host, lease_ms
        self._roster = roster_of(client.store)
        self._signs = Group(self._announce_for, host, client.store.blocking)
        self._workers: list[tuple[Sequence[str], Sequence[str]]] = []
        self._seen: Time | None = None
        self._warned_at: Time | None = None
        self._leaving, self._has_left = threading.Lock(), False
        self.name: str | None = None
        self.is_declared_dead = False

    @property
    def is_confirmed(self) -> bool:
        if self._roster is None:
            return True
        seen = self._seen
        return seen is not None and self._host.since(seen) < self._lease_ms * 3 // 4

    async def confirm(self) -> str:
        """Return the process's name, once the store has lately seen it alive."""
        if self.name is None:
            self.name = self._client.store.enter()
            if self._roster:
                seconds = min(self._lease_ms / 8000, 0.5)
                self._host.repeat(seconds, partial(_beat_while_it_exists, weakref.ref(self)))
        if not self.is_confirmed:
            await self._client.insist(partial(self._signs.ask, None))
        return self.name

    def announce(self) -> None:
        """Give a sign of life. This blocks, and raises if the process has been declared dead."""
        if self._roster is None or self.name is None:
            return
        serves: dict[str, list[str]] = {}
        for namespaces, names in list(self._workers):
            for namespace in namespaces:
                serves.setdefault(namespace, []).extend(sorted(names))
        row = ProcessRow(
            self.name, socket.gethostname(), os.getpid(), self._lease_ms, json.dumps(serves)
        )
        sent = self._host.time()
        if self.is_declared_dead or not self._roster.announce(row):
            self._seen, self.is_declared_dead = None, True
            raise DeclaredDead(
                f"This process, {self.name}, has been declared dead, so it starts nothing more. "
                "Start another."
            )
        self._seen = sent

    @contextmanager
    def serving(self, namespaces: Sequence[str] | None, names: Sequence[str]) -> Iterator[None]:
        self._workers.append(worker := (namespaces or [EVERYWHERE], names))
        self._seen = self._seen and Time(0, 0)  # The store must hear of it at once.
        try:
            yield
        finally:
            self._workers.remove(worker)

    def leave(self, *, cleanly: bool) -> None:
        """Show that nothing which the process started can still act. This blocks."""
        with self._leaving:
            self._has_left = True
        if self.name:
            self._client.store.leave(self.name, cleanly=cleanly)

    def fall_silent(self) -> None:
        self._has_left = True

    def _announce_for(self, callers: Sequence[None]) -> list[None]:
        self.announce()
        return list(callers)

    def beat(self) -> bool:
        """Give a sign of life if one is due. Returns whether there may be more to give."""
        with self._leaving:
            seen = self._seen
            if seen and not self._has_left and self._host.since(seen) >= self._lease_ms // 4:
                try:
                    self.announce()
                except Exception as error:  # Whatever it was, the next beat may work.
                    if self._warned_at != seen:
                        logger.warning("Could not show that this process is alive: %s", error)
                    self._warned_at = seen
        return not (self._has_left or self.is_declared_dead)


def _beat_while_it_exists(reference: "weakref.ref[Presence]") -> bool:
    """The thread must not keep a runtime that nobody has closed from being collected."""
    presence = reference()
    return presence is not None and presence.beat()
