"""One AG-UI run: takes a client's input, and then follows its thread until there is an outcome."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from ag_ui import core as agui
from ag_ui.encoder import EventEncoder

from exagent import AlreadyDecided, AsyncConversation, ConversationSeen, ExAgentError, Run
from exagent.values.rendering import rendered
from exagent.values.runs import FINAL, MOVING
from exagent.web.access import Access
from exagent.web.agui import interrupts
from exagent.web.agui.driving import Driver
from exagent.web.agui.messages import is_known, new_message
from exagent.web.agui.narration import Events, Narration

logger = logging.getLogger("exagent")

BACKLOG = 256
ENCODER = EventEncoder()


class Connection:
    """It begins to watch before it changes anything, so that it misses nothing that follows."""

    def __init__(
        self,
        access: Access,
        chat: AsyncConversation[Any],
        agent: str,
        given: agui.RunAgentInput,
        driver: Driver,
    ) -> None:
        self._access, self._chat, self._given, self._driver = access, chat, given, driver
        self._sent = new_message(given)
        self._narration = Narration(agent, self._sent)
        self._watch: AsyncGenerator[Any] = chat.watch()
        self._seen: ConversationSeen
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}

        self._refusal: ExAgentError | None = None
        self._has_ended = self._has_seen_a_turn = self._has_said_that_it_waits = False

        # No outcome counts until the watcher has seen what this input has changed.
        self._least_turns = 0
        self._decided: set[str] = set()

        props = given.forwarded_props
        self._waits = (isinstance(props, dict) and props.get("wait") is True) or any(
            entry.interrupt_id == interrupts.WAIT for entry in given.resume or ()
        )

    async def take_input(self) -> None:
        """Store the answers and the message. What AG-UI has no error for is raised."""
        self._seen = seen = await anext(self._watch)
        sent = None if self._sent is None or is_known(self._sent, seen) else self._sent
        if self._sent and seen.ids:  # A message that is sent again gets its turn's outcome again.
            self._has_seen_a_turn = seen.ids[max(seen.ids)] == self._sent.id
        try:
            decisions = await interrupts.decisions_in(
                self._given, seen, self._access, has_message=sent is not None
            )
            for decide in decisions.values():
                await decide()
        except (interrupts.BadResume, AlreadyDecided) as error:
            self._refusal = error
            return
        self._decided = {*decisions}
        if sent:
            await self._chat.send(sent.content, id=sent.id)
            info = await self._chat.get()
            self._least_turns = info.turns + (sent.id in info.queued)
        if sent or seen.status != "idle":
            await self._driver.start()

    async def frames(self) -> AsyncIterator[bytes]:
        yield _encoded([agui.RunStartedEvent(**self._ids, protocol_version=agui.PROTOCOL_VERSION)])
        if self._refusal:
            await self._watch.aclose()
            code = type(self._refusal).__name__
            yield _encoded([agui.RunErrorEvent(message=str(self._refusal), code=code)])
            return
        queue: asyncio.Queue[Any] = asyncio.Queue(BACKLOG)
        events = [*self._narration.begin(self._seen), *self._consequences()]
        sources = partial(self._watch_into, queue), self._driver.keep_moving
        tasks = [asyncio.create_task(_reporting_to(queue, each)) for each in sources]
        try:
            while not self._has_ended:
                if events:
                    yield _encoded(events)
                events = [*self._events_of(await queue.get())]
                while not (queue.empty() or self._has_ended):
                    events += self._events_of(queue.get_nowait())
            yield _encoded(events)
        finally:
            for task in tasks:
                task.cancel()

    async def _watch_into(self, queue: asyncio.Queue[Any]) -> None:
        async with aclosing(self._watch):
            async for event in self._watch:
                await queue.put(event)

    def _events_of(self, news: object) -> Events:
        if isinstance(news, Exception):  # Its text is for operators.
            trace = None if isinstance(news, ExAgentError) else news
            logger.error("The chat %s was cut off: %s", self._chat.id, news, exc_info=trace)
            message = "The assistant is unavailable. Try again later."
            yield from self._narration.end(self._seen, [])
            yield agui.RunErrorEvent(message=message, code=type(news).__name__)
            self._has_ended = True
        else:
            yield from self._narration.tell(news)
        if isinstance(news, ConversationSeen):
            self._seen = news
            self._driver.see(news)
            yield from self._consequences()

    def _consequences(self) -> list[agui.BaseEvent]:
        """The end of the AG-UI run, or word of a pause that it stays through."""
        self._has_ended = bool(ending := [*self._ending()])
        return ending or [*self._notice_of_waiting()]

    @property
    def _is_paused(self) -> bool:
        """Whether a turn waits, and not for anything that this input has given it."""
        seen, by = self._seen, self._access.by
        pending = seen.run.pending if seen.run else ()
        is_behind = any(each.id in self._decided and each.awaits(by) for each in pending)
        return seen.status == "busy" and _has_stopped(seen.run) and not is_behind

    def _ending(self) -> Events:
        """The last events, if the thread has come to an outcome."""
        seen = self._seen
        self._has_seen_a_turn |= seen.status == "busy"
        is_quiet = seen.status == "idle" or (seen.status == "waiting" and not self._waits)
        if is_quiet and seen.turns >= self._least_turns:
            yield from self._narration.end(seen, [])
            yield self._outcome_of_last_turn()
        elif self._is_paused:
            yield from self._pause()

    def _outcome_of_last_turn(self) -> agui.BaseEvent:
        run = self._seen.run if self._has_seen_a_turn else None
        if run and run.status == "failed":
            return agui.RunErrorEvent(message="The assistant could not answer.", code=run.reason)
        if run and run.status == "cancelled":
            return agui.RunFinishedEvent(**self._ids, outcome=agui.RunFinishedCancelledOutcome())
        result = rendered(run.output) if run else None
        outcome = agui.RunFinishedSuccessOutcome()
        return agui.RunFinishedEvent(**self._ids, result=result, outcome=outcome)

    def _pause(self) -> Events:
        seen, narration = self._seen, self._narration
        asked = [
            interrupts.interrupt_for(
                each,
                narration.call_id(each.path, seen.call_ids.get(each.id, "")),
                narration.agent_id(each.path),
            )
            for each in interrupts.open_to(self._access.user, seen)
        ]
        outcome: agui.RunFinishedOutcome
        if asked:
            outcome = agui.RunFinishedInterruptOutcome(interrupts=asked)
        elif calls := interrupts.client_calls(seen):
            outcome = agui.RunFinishedSuccessOutcome(pending_tool_call_ids=[*calls])
        elif seen.run and not self._waits:
            asked = [interrupts.waiting(seen.run)]
            outcome = agui.RunFinishedInterruptOutcome(interrupts=asked)
        else:
            return
        yield from narration.end(seen, asked)
        yield agui.RunFinishedEvent(**self._ids, outcome=outcome)

    def _notice_of_waiting(self) -> Events:
        """A client that stays through a pause hears when it begins, and when it is over."""
        if (is_paused := self._is_paused) != self._has_said_that_it_waits:
            self._has_said_that_it_waits, run = is_paused, self._seen.run
            message = interrupts.waiting(run).message if is_paused and run else None
            yield agui.CustomEvent(name="exagent.waiting", value={"message": message})


def _has_stopped(run: Run[Any] | None) -> bool:
    return run is not None and run.status not in MOVING | FINAL


async def _reporting_to(queue: asyncio.Queue[Any], work: Callable[[], Awaitable[None]]) -> None:
    try:
        await work()
    except Exception as error:
        await queue.put(error)


def _encoded(events: Sequence[agui.BaseEvent]) -> bytes:
    for event in events:
        event.timestamp = time.time_ns() // 1_000_000
    return "".join(map(ENCODER.encode, events)).encode()
