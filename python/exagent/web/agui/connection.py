"""One AG-UI run: takes a client's input, and then follows its thread until there is an outcome."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Any

from ag_ui import core as agui
from ag_ui.encoder import EventEncoder

from exagent import AlreadyDecided, AsyncConversation, ConversationSeen, ExAgentError
from exagent.values.normalise import normalise
from exagent.web.access import Access
from exagent.web.agui import interrupts
from exagent.web.agui.driving import Drivers, can_move
from exagent.web.agui.messages import is_known, new_message
from exagent.web.agui.narration import Events, Narration

logger = logging.getLogger("exagent")

LOOK_SECONDS = 1
"""How often a quiet connection looks whether the thread still has somebody to drive it."""
ENCODER = EventEncoder()


class Connection:
    """It begins to watch before it changes anything, so that it misses nothing that follows."""

    def __init__(
        self,
        access: Access,
        chat: AsyncConversation[Any],
        agent: str,
        given: agui.RunAgentInput,
        drivers: Drivers,
    ) -> None:
        self._access, self._chat, self._given, self._drivers = access, chat, given, drivers
        self._sent = new_message(given)
        self._narration = Narration(agent, self._sent)
        self._watch: AsyncGenerator[Any] = chat.watch()
        self._seen: ConversationSeen
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}

        self._refusal: ExAgentError | None = None
        self._driver: asyncio.Task[None] | None = None
        self._has_seen_a_turn = self._has_said_that_it_waits = False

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
        if sent or decisions or can_move(seen):
            self._driver = await self._drivers.start(self._access.rt, self._chat)

    async def frames(self) -> AsyncIterator[bytes]:
        yield _encoded([agui.RunStartedEvent(**self._ids, protocol_version=agui.PROTOCOL_VERSION)])
        if self._refusal:
            await self._watch.aclose()
            code = type(self._refusal).__name__
            yield _encoded([agui.RunErrorEvent(message=str(self._refusal), code=code)])
            return
        yield _encoded(self._narration.begin(self._seen))
        coming, event = asyncio.ensure_future(anext(self._watch)), self._seen
        try:
            while True:
                if event is self._seen:
                    if ending := [*self._ending()]:
                        yield _encoded(ending)
                        return
                    if notice := _encoded(self._notice_of_waiting()):
                        yield notice
                event = await self._when_done(coming)
                coming = asyncio.ensure_future(anext(self._watch))
                self._seen = event if isinstance(event, ConversationSeen) else self._seen
                if frames := _encoded(self._narration.tell(event)):
                    yield frames
        except Exception as error:  # Its text is for operators.
            trace = None if isinstance(error, ExAgentError) else error
            logger.error("The chat %s was cut off: %s", self._chat.id, error, exc_info=trace)
            code, message = type(error).__name__, "The assistant is unavailable. Try again later."
            ending = [*self._narration.end(self._seen, [])]
            yield _encoded([*ending, agui.RunErrorEvent(message=message, code=code)])
        finally:
            if not coming.cancel():
                coming.exception()

    async def _when_done(self, coming: asyncio.Future[Any]) -> Any:
        """Wait for the next event, and meanwhile see to it that somebody drives the thread."""
        while not (await asyncio.wait([coming], timeout=LOOK_SECONDS))[0]:
            await self._keep_moving(self._seen)
        if isinstance(event := coming.result(), ConversationSeen):
            await self._keep_moving(event)
        return event

    async def _keep_moving(self, seen: ConversationSeen) -> None:
        if self._driver and self._driver.done():
            self._driver.result()  # If it has failed, another would too.
        if can_move(seen) and (self._driver is None or self._driver.done()):
            self._driver = await self._drivers.start(self._access.rt, self._chat)

    @property
    def _is_paused(self) -> bool:
        """Whether a turn waits, and not for anything that this input has given it."""
        seen, by = self._seen, self._access.by
        pending = seen.run.pending if seen.run else ()
        is_behind = any(each.id in self._decided and each.awaits(by) for each in pending)
        return seen.status == "busy" and not (can_move(seen) or is_behind)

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
        result = normalise(run.output) if run else None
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


def _encoded(events: Iterable[agui.BaseEvent]) -> bytes:
    now = time.time_ns() // 1_000_000
    stamped = (event.model_copy(update={"timestamp": now}) for event in events)
    return "".join(map(ENCODER.encode, stamped)).encode()
