"""What the stores' own `PubSub`s share: a thread that sends in batches, and one that listens."""

import json
import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from exagent.journal.pubsub import BUFFER, HINT, MemoryPubSub, Subscription
from exagent.values.errors import ExAgentError
from exagent.values.normalise import Json, as_text, normalise

PAYLOAD_BYTES = 7900
"""PostgreSQL takes under 8,000. A larger message reaches only its own process."""
PAUSE_SECONDS = 0.025
"""The least time between batches. A NOTIFY takes a lock that the whole server shares."""


class BatchingPubSub(MemoryPubSub):
    """Delivers each message in this process at once, and to others in batches, or not at all."""

    def __init__(self) -> None:
        super().__init__()
        self._name = os.urandom(8).hex()
        self._messages: deque[tuple[str, Json]] = deque(maxlen=32 * BUFFER)
        self._hints: dict[str, Json] = {}
        """The hints to send. Only the latest for each topic matters."""
        self._has_news, self._closed = threading.Event(), threading.Event()
        self._sender = threading.Thread(target=self._send, name="exagent-notify", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="exagent-listen", daemon=True)

    def publish(self, topic: str, message: Json) -> None:
        super().publish(topic, message)
        if topic.startswith(HINT):
            self._hints[topic] = message
        else:
            with suppress(ExAgentError):
                self._messages.append((normalise(topic), normalise(message)))
        if not self._has_news.is_set() and self._start(self._sender):
            self._has_news.set()

    def subscribe(self, topic: str, *, buffer: int = BUFFER) -> Subscription:
        self._start(self._listener)
        return super().subscribe(topic, buffer=buffer)

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()
        if self._sender.is_alive():
            self._sender.join(1)

    def _transmit(self, payloads: list[str]) -> None:
        """Give these to every process that listens. This may block, and must not raise."""
        raise NotImplementedError

    def _listen(self) -> None:
        """Call `_hear` with each payload that arrives, until `_closed` is set."""
        raise NotImplementedError

    def _hear(self, payload: str | bytes) -> None:
        with suppress(TypeError, ValueError):  # It may be torn.
            sender, _, *messages = json.loads(payload)
            for topic, message in messages if sender != self._name else ():
                super().publish(topic, message)

    def _start(self, thread: threading.Thread) -> bool:
        if thread.ident is None:
            with self._lock, suppress(RuntimeError):  # With no thread to spare, readers only poll.
                thread.start()
        return thread.ident is not None

    def _send(self) -> None:
        while not self._closed.is_set():
            self._has_news.wait()
            self._has_news.clear()
            self._flush()
            self._closed.wait(PAUSE_SECONDS)
        self._flush()

    def _flush(self) -> None:
        """Hints go last, so that no commit is heard of before the deltas that led to it."""
        hints, self._hints = self._hints, {}
        latest = list(hints.items())
        messages = [self._messages.popleft() for _ in range(len(self._messages))]
        # Numbered, because PostgreSQL merges notifications that are alike.
        batches = enumerate(_batches([*messages, *latest]))
        if payloads := [f'["{self._name}",{n},{",".join(each)}]' for n, each in batches]:
            self._transmit(payloads)


def _batches(messages: Iterable[tuple[str, Json]]) -> list[list[str]]:
    batches, size = list[list[str]](), PAYLOAD_BYTES
    for message in messages:
        length = len((text := as_text(message)).encode()) + 1
        if length <= PAYLOAD_BYTES:
            if (size := size + length) > PAYLOAD_BYTES:
                batches.append([])
                size = length
            batches[-1].append(text)
    return batches
