"""Connections that give up on a server which has fallen silent.

TCP's own timeouts do not notice that behind a pooler or a proxy, which keeps the socket alive.
"""

import time
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")

SILENCE_SECONDS = 7.0
"""This is longer than a statement waits for a row, first for its place in the queue and then for
the lock."""


class Connection(psycopg.Connection[Any]):
    """A connection that closes itself, and raises, after `patience` seconds with no progress."""

    patience: float | None = None
    """By default it is `SILENCE_SECONDS`."""

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, exchange: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes an exchange when its socket is ready, and also ten times a second."""
        patience, heard, ready = self.patience or SILENCE_SECONDS, time.monotonic(), None
        while True:
            try:
                wanted = exchange.send(ready)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            if ready := (yield wanted):
                heard = time.monotonic()
            elif time.monotonic() - heard > patience:
                # The statement is not cancelled, since that would reveal a commit that still waits
                # for a standby.
                self.pgconn.finish()
                raise psycopg.OperationalError(f"the server has not answered for {patience:g} s")
