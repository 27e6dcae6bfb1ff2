"""Publishing to topics. A message may be lost, so exagent uses one only to look sooner."""

import threading
from collections.abc import Callable
from typing import Protocol, Self

from exagent.values.feed import Feed
from exagent.values.normalise import Json

BUFFER = 1024
HINT = "exagent\n"
"""The prefix of the topics on which a runtime says that it has committed."""


class Subscription(Feed[Json]):
    """The messages of one topic, for a blocking or an async loop.

    When `buffer` of them are waiting, the older half is dropped.
    """

    def __init__(self, hub: "MemoryPubSub", topic: str, buffer: int) -> None:
        super().__init__(max(1, buffer), self._drop)
        self._hub, self.topic = hub, topic
        self.dropped = 0
        self.receive: Callable[[Json], object] = self.put
        """Called with each message, on the thread that has it. By default it is queued."""

    def close(self) -> None:
        self._hub.unsubscribe(self)
        self.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drop(self, messages: list[Json]) -> list[Json]:
        kept = messages[(len(messages) + 1) // 2 :]
        self.dropped += len(messages) - len(kept)
        return kept


class PubSub(Protocol):
    """Carries messages to subscribers.

    For another transport, subclass `MemoryPubSub`, and call its `publish` with what arrives.
    """

    def publish(self, topic: str, message: Json) -> None:
        """Send a message, from any thread. This never waits and never raises."""

    def subscribe(self, topic: str, *, buffer: int = BUFFER) -> Subscription: ...


class MemoryPubSub:
    """A `PubSub` within one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: dict[str, tuple[Subscription, ...]] = {}
        """Subscribers are told in the order in which they came, so that a simulation repeats."""

    def publish(self, topic: str, message: Json) -> None:
        for subscription in self._topics.get(topic, ()):
            if subscription.has_ended:  # Its reader has left without closing it.
                self.unsubscribe(subscription)
            subscription.receive(message)

    def subscribe(self, topic: str, *, buffer: int = BUFFER) -> Subscription:
        subscription = Subscription(self, topic, buffer)
        with self._lock:
            self._topics[topic] = (*self._topics.get(topic, ()), subscription)
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        with self._lock:
            present = self._topics.get(subscription.topic, ())
            if others := tuple(each for each in present if each is not subscription):
                self._topics[subscription.topic] = others
            else:
                self._topics.pop(subscription.topic, None)
