"""One connection that an event loop uses directly, and never waits on.

A thread would cost two more wake-ups for each commit, and could not run while the loop does.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import psycopg
from psycopg import pq

from exagent.journal.postgres import deadline

FORMATS = (pq.Format.TEXT, pq.Format.BINARY, pq.Format.TEXT, pq.Format.TEXT)
"""How each argument of the swap function is sent."""

RETRY_SECONDS = 30

Then: TypeAlias = Callable[[bytes | None], None]


class LoopConnection:
    """Sends one statement at a time from an event loop. Whatever fails here is left to the pool."""

    def __init__(self, connect: Callable[[], psycopg.Connection[Any]], statement: bytes) -> None:
        self._connect, self._statement = connect, statement
        self._db: psycopg.Connection[Any] | None = None
        self._in_use = threading.Lock()
        self._is_wanted = self._is_closed = False
        self._retry_at = 0.0

    def send(self, arguments: Sequence[bytes | None], then: Then) -> bool:
        """Send the statement, or return False if it cannot now. `then` gets its value, or None."""
        self._is_wanted = True
        if not self._in_use.acquire(blocking=False):
            return False
        if (db := self._db) is not None:
            with suppress(psycopg.Error):
                db.pgconn.send_query_params(self._statement, arguments, None, FORMATS)
                _Exchange(db.pgconn, lambda value: self._finish(value, then))
                return True
        self._finish(None, lambda _: None)
        return False

    def reconnect(self) -> None:
        """Connect, if a loop has wanted this connection and it has none. This blocks."""
        is_due = self._is_wanted and self._db is None and time.monotonic() >= self._retry_at
        if is_due and self._in_use.acquire(blocking=False):
            try:
                self._db = None if self._is_closed else self._connect()
            except psycopg.Error:  # Such as at a connection limit. The pool serves meanwhile.
                self._retry_at = time.monotonic() + RETRY_SECONDS
            finally:
                self._in_use.release()

    def close(self) -> None:
        self._is_closed = True
        if self._in_use.acquire(blocking=False):  # Otherwise the answer that is awaited does this.
            self._finish(None, lambda _: None)

    def _finish(self, value: bytes | None, then: Then) -> None:
        if self._db is not None and (value is None or self._is_closed):
            self._db.close()
            self._db = None
        self._in_use.release()
        then(value)


class _Exchange:
    """Sends what is left of one statement, and reads until the server is ready for the next."""

    def __init__(self, connection: pq.abc.PGconn, then: Then) -> None:
        self._connection, self._then, self._socket = connection, then, connection.socket
        self._loop, self._is_sending = asyncio.get_running_loop(), bool(connection.flush())
        self._value: bytes | None = None
        self._timer = self._loop.call_later(deadline.SILENCE_SECONDS, self._end, None)
        self._loop.add_reader(self._socket, self._step)
        if self._is_sending:
            self._loop.add_writer(self._socket, self._step)

    def _step(self) -> None:
        connection = self._connection
        try:
            if self._is_sending and not connection.flush():
                self._is_sending = not self._loop.remove_writer(self._socket)
            connection.consume_input()
            while not connection.is_busy():
                if (result := connection.get_result()) is None:
                    break
                # A row comes before its commit is done, so an error after it still counts.
                is_good = result.status == pq.ExecStatus.TUPLES_OK
                self._value = result.get_value(0, 0) if is_good else None
            else:
                return
        except psycopg.Error:
            self._value = None
        self._end(self._value)

    def _end(self, value: bytes | None) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._socket)
        if self._is_sending:
            self._loop.remove_writer(self._socket)
        self._then(value)
