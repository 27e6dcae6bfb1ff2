"""A PubSub between processes, on LISTEN and NOTIFY. What cannot be delivered is dropped."""

import json
import os
import threading
import time
from collections import deque
from contextlib import suppress

import psycopg

from exagent.journal.postgres.pool import Pool
from exagent.journal.pubsub import BUFFER, HINT, MemoryPubSub, Subscription
from exagent.values.errors import ExAgentError
from exagent.values.normalise import Json, as_text, normalise

PAYLOAD_BYTES = 7900
"""PostgreSQL takes under 8,000. A larger message reaches only its own process."""
PAUSE_SECONDS = 0.05
"""Notifying takes a lock that the whole server shares, so it is done in batches."""
PROBE_SECONDS = 30
"""LISTEN is sent again this often, which finds out a connection that has fallen silent."""
NOTIFY = """
SELECT count(pg_notify(%s, payload)), set_config('synchronous_commit', 'off', true)
FROM unnest(%s::text[]) AS payload
"""


class PostgresPubSub(MemoryPubSub):
    """Delivers each message in this process at once, and to others in batches."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool, self._channel = pool, f"exagent {pool.schema}"[:63]
        self._name = os.urandom(8).hex()
        self._messages: deque[tuple[str, Json]] = deque(maxlen=10 * BUFFER)
        self._hints: dict[str, Json] = {}
        """The hints to send. Only the latest for each topic matters."""
        self._has_news, self._closed = threading.Event(), threading.Event()
        self._sender = threading.Thread(target=self._send, name="exagent-notify", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="exagent-listen", daemon=True)
        self._sender.start()

    def publish(self, topic: str, message: Json) -> None:
        super().publish(topic, message)
        if topic.startswith(HINT):
            self._hints[topic] = message
        else:
            with suppress(ExAgentError):
                self._messages.append((normalise(topic), normalise(message)))
        if not self._has_news.is_set():
            self._has_news.set()

    def subscribe(self, topic: str, *, buffer: int = BUFFER) -> Subscription:
        with self._lock, suppress(RuntimeError):  # With no thread to spare, readers only poll.
            if self._listener.ident is None:
                self._listener.start()
        return super().subscribe(topic, buffer=buffer)

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()
        self._sender.join(1)

    def _send(self) -> None:
        while not self._closed.wait(PAUSE_SECONDS):
            self._has_news.wait()
            self._has_news.clear()
            self._flush()
        self._flush()

    def _flush(self) -> None:
        hints, self._hints = self._hints, {}
        taken = [
            *list(hints.items()),
            *(self._messages.popleft() for _ in range(len(self._messages))),
        ]
        batches, size = list[list[str]](), PAYLOAD_BYTES
        for item in taken:
            length = len((text := as_text(item)).encode()) + 1
            if length <= PAYLOAD_BYTES:
                if (size := size + length) > PAYLOAD_BYTES:
                    batches.append([])
                    size = length
                batches[-1].append(text)
        # Numbered, because PostgreSQL merges notifications that are alike.
        payloads = [f'["{self._name}",{n},{",".join(each)}]' for n, each in enumerate(batches)]
        if payloads:
            with suppress(ExAgentError):
                self._pool.rows(NOTIFY, (self._channel, payloads))

    def _listen(self) -> None:
        while not self._closed.is_set():
            with suppress(psycopg.Error), self._pool.connect() as db:
                # A pooler makes up the process id that it reports. A LISTEN would stay behind in
                # its connection to the server, and other clients would get the notifications.
                if db.execute("SELECT pg_backend_pid()").fetchall() != [(db.info.backend_pid,)]:
                    return
                while not self._closed.is_set():
                    db.execute(f'LISTEN "{self._channel}"'.encode())
                    probe_at = time.monotonic() + PROBE_SECONDS
                    while not self._closed.is_set() and time.monotonic() < probe_at:
                        for notification in db.notifies(timeout=0.2):
                            self._hear(notification.payload)
            self._closed.wait(1)

    def _hear(self, payload: str) -> None:
        with suppress(TypeError, ValueError):  # Anybody may notify on a channel.
            sender, _, *messages = json.loads(payload)
            for topic, message in messages if sender != self._name else ():
                super().publish(topic, message)
