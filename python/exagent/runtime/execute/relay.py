"""Sends the deltas of the runs that are driven here to readers anywhere, through the `PubSub`.

An owner writes its run's deltas to a text in memory, as one line of JSON each. Nothing is sent
until a reader asks. A reader says how much of the text it has, and gets the rest and all that
follows, in pieces that say where they belong. So a piece may be lost or repeated, and a reader may
come at any time. `runtime/follower.py` is the other end.

Each line begins with the number of decisions that were stored before it, by which a reader puts it
among the commits.
"""

import json
import threading
from collections import deque
from typing import NamedTuple

from exagent.core import Job, State
from exagent.journal.pubsub import PubSub, Subscription
from exagent.journal.store import Key
from exagent.runtime.execute.deltas import Deltas, OutputForm
from exagent.runtime.execute.stream_events import BACKLOG
from exagent.runtime.host.machine import Host
from exagent.values.normalise import Json

ASKING = "exagent asks"
"""The topic on which readers ask."""
WANTED_MS = 30_000
"""How long deltas are sent after a reader has asked."""
PIECE = 2500
"""The characters in one message, which still fits a notification when it has been escaped."""
KEPT = 8 << 20
"""The most characters that an owner keeps for readers who come late."""


class Ask(NamedTuple):
    """A reader's wish for the deltas of a run, or for those of a conversation's coming turns."""

    namespace: str
    id: str
    fence: int = 0
    offset: int = 0
    """How much it has of the text of the owner with that fence."""


class Piece(NamedTuple):
    """A part of one owner's text."""

    run: str
    fence: int
    kept_from: int
    """Where the text that the owner still has begins."""
    offset: int
    text: str


def deltas_topic(namespace: str, run: State) -> str:
    """A turn has its conversation's topic, so that a reader can be there before the turn is."""
    return topic_for(Key(namespace, run.id if run.owes_outcome else run.parent or run.id))


def topic_for(key: Key) -> str:
    return f"exagent deltas\n{key.namespace}\n{key.id}"


class Relay:
    """Hears what readers ask of one runtime. Any thread may call it."""

    def __init__(self, pubsub: PubSub, host: Host) -> None:
        self.pubsub, self._host = pubsub, host
        self.broadcasts: dict[Key, Broadcast] = {}
        self._wanted: dict[Key, int] = {}
        """Until when each record's deltas are wanted, earliest first."""
        self._lock = threading.Lock()
        self._asks: Subscription | None = None

    def listen(self) -> None:
        if self._asks is None:
            self._asks = self.pubsub.subscribe(ASKING)
            self._asks.receive = self._hear

    def close(self) -> None:
        if self._asks:
            self._asks.close()

    def ask(self, ask: Ask) -> None:
        self.listen()  # This process may itself become the owner.
        self.pubsub.publish(ASKING, [*ask])

    def expect_turns(self, conversation: Key) -> Subscription:
        """Have the owners of a conversation's next turns send their deltas from the start."""
        pieces = self.pubsub.subscribe(topic_for(conversation), buffer=BACKLOG)
        self.ask(Ask(*conversation))
        return pieces

    def is_wanted(self, key: Key) -> bool:
        return (until := self._wanted.get(key)) is not None and self._host.time().steady < until

    def _hear(self, message: Json) -> None:
        ask, now = Ask(*message), self._host.time().steady
        key = Key(ask.namespace, ask.id)
        with self._lock:
            self._wanted.pop(key, None)
            self._wanted[key] = now + WANTED_MS
            while self._wanted[oldest := next(iter(self._wanted))] < now:
                del self._wanted[oldest]
        if broadcast := self.broadcasts.get(key):
            broadcast.send_again(ask)


class Broadcast:
    """The text of one owner."""

    def __init__(self, relay: Relay, key: Key, *, is_always_on: bool, has_stream: bool) -> None:
        """With `has_stream`, the run has a reader in this process, who needs no relay."""
        self._relay, self._key = relay, key
        self._is_always_on, self._has_stream = is_always_on or has_stream, has_stream
        self._lock = threading.RLock()
        self._lines: deque[str] = deque()
        self._start = self._end = self._fence = 0
        self._topic, self._is_closed = "", False
        self._parent = key
        """The conversation whose readers want this text too, if there is one."""
        self._writers: set[int] = set()
        """The jobs that have written to the text since it was last emptied."""
        relay.listen()

    def is_on(self, run: State) -> bool:
        """Whether anybody reads the run's deltas, or may come to."""
        relay, key = self._relay, self._key
        if self._is_always_on or relay.is_wanted(key):
            return True
        return run.parent is not None and relay.is_wanted(Key(key.namespace, run.parent))

    def begin(self, run: State, job: Job, form: OutputForm | None, local: Deltas | None) -> "Tap":
        """The `Emit` for the present attempt of a model job."""
        self._prepare(run, job)
        self.write([run.decisions, "begin", job.id, job.attempts, form])
        return Tap(self, job, local)

    def emitted(self, run: State, job: Job | None, path: str, value: Json, call_id: str) -> None:
        self._prepare(run, job)
        self.write([run.decisions, "emitted", job and job.id, path, value, call_id])

    def close(self, run: State) -> None:
        """Tell readers that no delta is to come before the last commit."""
        if self._topic:
            self.write([run.decisions, "end"])
            if self._relay.broadcasts.get(self._key) is self:
                del self._relay.broadcasts[self._key]
        self._is_closed = True
        self._lines.clear()

    def write(self, row: list[Json]) -> None:
        line = json.dumps(row) + "\n"
        with self._lock:
            if self._is_closed:
                return
            if self._relay.is_wanted(self._key) or self._relay.is_wanted(self._parent):
                self._send(self._end, line)
            self._lines.append(line)
            self._end += len(line)
            while self._end - self._start > KEPT:
                self._start += len(self._lines.popleft())

    def send_again(self, ask: Ask) -> None:
        with self._lock:
            offset = max(self._start, ask.offset if ask.fence == self._fence else 0)
            if offset < self._end:
                self._send(offset, "".join(self._lines)[offset - self._start :])

    def _prepare(self, run: State, job: Job | None) -> None:
        """Drop the text if all that it has is of attempts that have ended."""
        with self._lock:
            if not (self._topic or self._is_closed):
                self._topic, self._fence = deltas_topic(self._key.namespace, run), run.fence
                if run.parent and not (self._has_stream or run.owes_outcome):
                    self._parent = Key(self._key.namespace, run.parent)
                self._relay.broadcasts[self._key] = self
            if job and not any(id in run.jobs and run.jobs[id].intent for id in self._writers):
                self._lines.clear()
                self._start, self._writers = self._end, set()
            if job:
                self._writers.add(job.id)

    def _send(self, offset: int, text: str) -> None:
        for at in range(0, len(text), PIECE):
            piece = Piece(
                self._key.id, self._fence, self._start, offset + at, text[at : at + PIECE]
            )
            self._relay.pubsub.publish(self._topic, [*piece])


class Tap:
    """An `Emit` that writes to a broadcast, and passes on to a stream of this process."""

    def __init__(self, broadcast: Broadcast, job: Job, local: Deltas | None) -> None:
        self._write, self._attempt, self._local = broadcast.write, (job.id, job.attempts), local

    def text(self, text: str) -> None:
        self._write([0, "text", *self._attempt, text])
        if self._local:
            self._local.text(text)

    def thinking(self, text: str) -> None:
        self._write([0, "thinking", *self._attempt, text])
        if self._local:
            self._local.thinking(text)

    def arguments(self, index: int, tool: str, text: str) -> None:
        self._write([0, "arguments", *self._attempt, index, tool, text])
        if self._local:
            self._local.arguments(index, tool, text)
