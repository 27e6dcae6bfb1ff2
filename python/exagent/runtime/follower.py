"""Gives a stream the events of a run that somebody else drives.

What is committed comes from the journal, and deltas come from the owner's relay. The journal can be
read before the deltas that led to a commit have arrived. So a commit is told only once the `PubSub`
has brought word of it, which comes after those deltas, or else at the second look that finds it.
"""

import json
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, Self, TypeAlias

from exagent.core import EMPTY, State
from exagent.core.reduce import fold
from exagent.core.types.events import Stopped
from exagent.journal.record import Commit, Record, events_in
from exagent.journal.store import PRUNED, Key
from exagent.runtime.execute.deltas import Deltas, OutputForm
from exagent.runtime.execute.relay import ASKING, WANTED_MS, Ask, Piece, deltas_topic
from exagent.runtime.execute.stream_events import BACKLOG, StreamEmitter
from exagent.runtime.host.machine import Host
from exagent.runtime.storage.client import StoreClient, topic_of
from exagent.values.errors import Pruned
from exagent.values.feed import Feed
from exagent.values.normalise import Json, copy_json
from exagent.values.stream import Emitted

Since: TypeAlias = Literal["start", "last_stop", "now"]

SOON_MS = 100
LOOK_MS = 2000
"""While looks at the store find nothing that was not heard of, they become this rare."""
ASK_MS = WANTED_MS // 3


class Backoff:
    """A time to do something again, which is further off each time."""

    def __init__(self, host: Host, longest_ms: int) -> None:
        self._host, self._longest = host, longest_ms
        self._pause, self._at = SOON_MS, 0

    @property
    def seconds(self) -> float:
        return max(0, self._at - self._host.time().steady) / 1000

    def is_due(self) -> bool:
        """Whether the time has come. If so, the next one is set."""
        if (now := self._host.time().steady) < self._at:
            return False
        self._at, self._pause = now + self._pause, min(2 * self._pause, self._longest)
        return True

    def hurry(self, milliseconds: int = SOON_MS) -> None:
        self._at, self._pause = min(self._at, self._host.time().steady + milliseconds), SOON_MS


class Follower:
    """One reader's place in one run. It does nothing until it has joined."""

    def __init__(self, client: StoreClient, host: Host, key: Key, emitter: StreamEmitter) -> None:
        self._client, self._host, self._key, self._emitter = client, host, key, emitter
        self._on_commits: Callable[[State], object] = lambda _: None
        self.has_joined, self._subscriptions = False, ExitStack()
        self._inbox: Feed[Json]
        """Gets the relay's pieces, and the revisions of commits."""
        self._looks, self._asks = Backoff(host, LOOK_MS), Backoff(host, ASK_MS)

        self.state, self._told = EMPTY, 0
        """The run as far as the stream has told of it, and that revision."""
        self._record, self._untold = Record(key), deque[Commit]()
        self._looked = 0
        """The revision that the last look found."""

        self._fence = self._offset = 0
        self._unfinished: list[str] = []
        self._attempts: dict[int, tuple[int, Deltas]] = {}
        """For each job whose deltas are being passed on: the attempt, and where they go."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._subscriptions.close()

    async def join(self, since: Since) -> None:
        """Begin to follow. A reader who has `pieces` may join a run that does not exist yet."""
        pubsub, pieces = self._client.pubsub, self._emitter.pieces
        if pieces is None or await self._client.head(self._key):
            await self._begin(since)
        if pieces is None:
            topic = deltas_topic(self._key.namespace, self._record.state)
            pieces = self._subscriptions.enter_context(pubsub.subscribe(topic, buffer=BACKLOG))
        hints = self._subscriptions.enter_context(pubsub.subscribe(topic_of(self._key)))
        hints.receive = pieces.put
        self._inbox, self.has_joined = pieces, True

    async def step(self) -> None:
        """Wait for news, for at most `LOOK_MS`, and tell the stream of it."""
        if self._asks.is_due():
            self._client.pubsub.publish(ASKING, [*Ask(*self._key, self._fence, self._offset)])
        seconds = min(self._looks.seconds, self._asks.seconds)
        for message in await self._inbox.batch(seconds) or ():
            if type(message) is int:
                await self._tell(revision=message)
            else:
                await self._take(Piece(*message))
        if self._looks.is_due():
            await self._look()

    async def news(self, seen: Callable[[State], object]) -> list[Any]:
        """Take a step, and return its events. What `seen` makes of the state follows commits."""
        feed, events = self._emitter.feed, list[Any]()
        self._on_commits = lambda state: events.extend([*feed.take(), seen(state)])
        await self.step()
        return [*events, *feed.take()]

    async def follow(self, seconds: float) -> None:
        """Follow for about that long, or until the run has stopped."""
        if not self.has_joined:
            await self.join("start" if self._emitter.is_from_start else "last_stop")
        began, before = self._host.time(), self.state
        while self._host.since(began) < seconds * 1000:
            await self.step()
            if self.state is not before and not self._untold and self.state.status != "running":
                return

    async def catch_up(self, record: Record) -> None:
        """Tell of all that a reader has missed up to here, before it ends or drives the run."""
        if not self.has_joined and self._emitter.is_from_start:
            await self.join("start")
        while self.has_joined and self._told < record.revision:
            self._looks.hurry()
            await self.step()

    async def _begin(self, since: Since) -> None:
        if since == "now":
            self._record = await self._client.read_whole(self._key)
            self.state, self._told = self._record.state, self._record.revision
        else:
            commits: list[Commit] = []
            _, self._record = await self._client.read(self._record, commits)
            stops = (n for n, events in commits if any(map(_is_stop, events)))
            self._told = max(stops, default=0) if since == "last_stop" else 0
            self.state = fold(EMPTY, events_in(commits[: self._told]))
            self._untold.extend(commits[self._told :])
        self._emitter.begin_at(self.state)

    async def _look(self) -> None:
        await self._tell(revision=self._looked)
        head = await self._client.head(self._key)
        if self._record.revision and (head is None or head.listing.status == PRUNED):
            raise Pruned(f"Run {self._key.id!r} was pruned.")
        self._looked = head.revision if head else 0
        if self._told < self._looked:
            self._looks.hurry()

    async def _tell(self, *, revision: int = 0, decisions: int = 0) -> None:
        """Tell of the commits up to that revision, or to that many decisions."""
        before = self.state
        while self._told < revision or self.state.decisions < decisions:
            if not (self._untold or await self._read()):  # A hint may be of a commit that lost.
                break
            self._told, events = self._untold.popleft()
            self.state = self._emitter.tell(self.state, events)
            if self._told == 1:  # A watcher sees what the run was asked before any answer.
                self._on_commits(self.state)
        if self.state.fence > max(before.fence, self._fence):  # It may not know of this reader.
            self._asks.hurry(0)
        if self.state is not before:
            self._on_commits(self.state)

    async def _read(self) -> bool:
        if self._record.revision or await self._client.head(self._key):
            commits: list[Commit] = []
            _, self._record = await self._client.read(self._record, commits)
            self._untold.extend(commits)
        return bool(self._untold)

    async def _take(self, piece: Piece) -> None:
        if piece.run != self._key.id or piece.fence < self._fence:
            return
        if piece.fence > self._fence or piece.kept_from > self._offset:
            self._fence, self._offset, self._unfinished = piece.fence, piece.kept_from, []
            self._attempts.clear()
        if piece.offset > self._offset:  # Something was lost, or came before this reader did.
            self._asks.hurry()
            return
        text = piece.text[self._offset - piece.offset :]
        self._offset += len(text)
        *ends, rest = text.split("\n")
        for end in ends:
            line, self._unfinished = "".join([*self._unfinished, end]), []
            await self._play(*json.loads(line))
        self._unfinished.append(rest)

    async def _play(self, decisions: int, kind: str, id: Json = None, *values: Json) -> None:
        """Pass on one line of the owner's text, unless its attempt is known to have ended."""
        if self.state.decisions < decisions:
            await self._tell(decisions=decisions)
        job = self.state.jobs.get(id)
        match kind, values:
            case "emitted", (path, value, call_id) if id is None or (job and job.intent):
                self._emitter.feed.put(Emitted(path, copy_json(value), call_id))
            case "begin", (attempt, form) if job and job.attempts == attempt:
                self._attempts = {k: it for k, it in self._attempts.items() if it[1].is_open}
                if deltas := self._emitter.deltas(id):
                    deltas.output = form and OutputForm(*form)
                    self._attempts[id] = attempt, deltas
            case _ if id in self._attempts and self._attempts[id][0] == values[0]:
                deltas = self._attempts[id][1]
                receivers: dict[str, Callable[..., None]] = {
                    "text": deltas.text,
                    "thinking": deltas.thinking,
                    "arguments": deltas.arguments,
                }
                receivers[kind](*values[1:])


def _is_stop(event: object) -> bool:
    """A run that is left `ready`, as in a deploy, has not stopped for its reader."""
    return type(event) is Stopped and event.status != "ready"
