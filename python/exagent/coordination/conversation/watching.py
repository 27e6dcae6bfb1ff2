"""Follows a conversation from turn to turn, for a reader who drives nothing."""

import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from exagent.coordination.conversation.record import ConversationRecord
from exagent.core import ROOT, State, ToolJob
from exagent.core.multi_run.conversation import ConversationState, Queued
from exagent.core.multi_run.shared_budget import run_id
from exagent.core.types.job import VerifyJob
from exagent.journal.pubsub import Subscription
from exagent.runtime.execute.relay import Ask, Piece
from exagent.runtime.execute.stream_events import BACKLOG, StreamEmitter
from exagent.runtime.follower import (
    ASK_MS,
    LOOK_MS,
    Backoff,
    Follower,
    Since,
)
from exagent.runtime.storage.client import topic_of
from exagent.values.feed import Feed
from exagent.values.messages import Message, UserMessage
from exagent.values.normalise import Json, copy_json
from exagent.values.stream import ConversationSeen
from exagent.values.transcripts import messages_in

TURNS_AHEAD = 8
"""A reader who is further behind than this gets the responses of those turns whole."""


class Watcher:
    """One reader's place in a conversation, which need not exist yet."""

    def __init__(
        self, record: ConversationRecord, first_history: list[Json] | None, first_state: Json
    ) -> None:
        self._record, self._engine = record, record.engine
        self._first_history, self._first_state = first_history, first_state
        self._inboxes: dict[str, Feed[Json]] = {}
        """What the relay has brought for each of the latest turns, which may be ahead of this."""
        self._lock = threading.Lock()
        host = record.engine.host
        self._looks, self._asks = Backoff(host, LOOK_MS), Backoff(host, ASK_MS)

    async def batches(self) -> AsyncGenerator[list[Any]]:
        record, pubsub = self._record, self._engine.client.pubsub
        with (
            self._engine.relay.expect_turns(record.key) as pieces,
            pubsub.subscribe(topic_of(record.key), buffer=2) as hints,
        ):
            pieces.receive = lambda piece: self._inbox_of(Piece(*piece).run).put(piece)
            state, told = await record.refresh(), None
            number = state.count if state.run else state.count + 1
            since: Since = "now" if state.run else "start"
            while True:
                if number <= state.count:
                    async with aclosing(self._turn(state, number, since)) as batches:
                        async for batch in batches:
                            yield batch
                    number, since = number + 1, "start"
                elif state is told or state.run:  # The last turn's result has yet to be taken.
                    await self._wait(hints)
                else:
                    yield [await self._between_turns(told := state)]
                state = await record.refresh()

    def _inbox_of(self, run: str) -> Feed[Json]:
        with self._lock:
            if run not in self._inboxes:
                self._inboxes[run] = Feed(BACKLOG, lambda pieces: pieces[BACKLOG // 2 :])
            if len(self._inboxes) > TURNS_AHEAD:
                del self._inboxes[next(iter(self._inboxes))]
            return self._inboxes[run]

    async def _wait(self, hints: Subscription) -> None:
        while not self._looks.is_due():
            if self._asks.is_due():
                self._engine.relay.ask(Ask(*self._record.key))
            if await hints.batch(self._looks.seconds):
                return

    async def _turn(
        self, state: ConversationState, number: int, since: Since
    ) -> AsyncGenerator[list[Any]]:
        """The turn may have ended already, if the reader is slow."""
        engine, key = self._engine, self._record.run_key(run_id(state.id, state.lifetime, number))
        finished = state.count - bool(state.run)
        index = max(0, len(state.turns) - (finished - number + 1))
        past, ids = await self._before(state, index)
        asked = state.turns[index].message if index < len(state.turns) else None
        asked = asked or (state.asked.id if state.asked else "")

        def seen(run: State) -> ConversationSeen:
            view, root = engine.view(key.namespace, run), run.agent(ROOT)
            return ConversationSeen(
                status="busy",
                turns=number,
                messages=(*past, *view.messages),
                ids=ids | {len(past) + root.imported: asked},
                queued=_queued(self._record.state, but=asked),
                state=view.state,
                run=view,
                call_ids=_call_ids(run),
            )

        emitter = StreamEmitter()
        emitter.pieces = self._inbox_of(key.id)
        with Follower(engine.client, engine.host, key, emitter) as follower:
            await follower.join(since)
            if follower.state.lifetime:
                yield [seen(follower.state)]
            elif state.run == key.id:
                yield [await self._between_turns(state)]
            while not follower.state.is_over:
                engine.check_open()
                yield await follower.news(seen)

    async def _between_turns(self, state: ConversationState) -> ConversationSeen:
        """A message whose turn has no run yet counts as queued."""
        past, ids = await self._before(state, len(state.turns))
        last = (await self._record.history(state)).last if state.turns else None
        imported = state.imported if state.lifetime else self._first_history
        return ConversationSeen(
            status="ready" if state.run else state.status,
            turns=state.count,
            messages=tuple(past if state.turns else messages_in(imported or ())),
            ids=ids,
            queued=_queued(state),
            state=copy_json(state.user_state if state.lifetime else self._first_state or {}),
            run=self._engine.view(self._record.key.namespace, last) if last else None,
        )

    async def _before(
        self, state: ConversationState, index: int
    ) -> tuple[list[Message], dict[int, str]]:
        """The messages of the first `index` turns, and the ids of those that opened one."""
        history = await self._record.history(state)
        end = history.places[index][0] if index < len(history.places) else None
        opened = zip(history.places[:index], state.turns, strict=False)
        return history.said[:end], {place: turn.message for (_, place), turn in opened}


def _call_ids(run: State) -> dict[str, str]:
    def is_for_a_judge(job: ToolJob) -> bool:
        parents = (node.job for node in run.lineage(run.nodes[job.node]) if node.job is not None)
        return any(isinstance(run.jobs.get(id), VerifyJob) for id in parents)

    jobs = {id: run.jobs[each.raised.job] for id, each in run.pending.items()}
    calls = {id: job for id, job in jobs.items() if isinstance(job, ToolJob)}
    return {id: job.call.id for id, job in calls.items() if not is_for_a_judge(job)}


def _queued(state: ConversationState, but: str = "") -> dict[str, UserMessage]:
    waiting: list[Queued] = [*filter(None, [state.asked]), *state.queue]
    return {
        it.id: UserMessage(it.content, background_run=it.id if it.id in state.outcomes else None)
        for it in waiting
        if it.id != but
    }
