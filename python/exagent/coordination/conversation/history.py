"""A conversation's history, gathered from its runs and kept while the process is warm."""

from bisect import bisect_right
from collections.abc import Sequence

from attrs import evolve

from exagent.core import ROOT, State
from exagent.core.multi_run.conversation import ConversationState, Turn
from exagent.core.multi_run.history import (
    LEFT_OUT,
    UNGUARDED,
    first_needed,
    messages_of,
    refused,
    unguarded,
)
from exagent.core.rules.call_results import as_said
from exagent.core.rules.left_out import with_other_content
from exagent.core.rules.repeats import unknown_writes
from exagent.journal.record import damaged
from exagent.journal.store import Key
from exagent.runtime.engine import Engine
from exagent.values.log import Concatenated, Log
from exagent.values.messages import Cut, Message, ModelResponse, ToolResult

PAGE = 200


class HistoryCache:
    """The messages of the turns from `first` up to `end`. Earlier turns are not loaded."""

    def __init__(self, first: int, offset: int) -> None:
        self.first, self.end, self._offset = first, first, offset
        self._messages: Log[Message] = Log()
        self._guarded: Log[Message] = Log()
        self.said: list[Message] = []
        """The messages as people read them, including those that requests leave out."""
        self.places: list[tuple[int, int]] = []
        """For each turn: where in `said` it begins, and where the message that it answers is."""
        self.cuts: dict[str, Cut] = {}
        self.call_ids: set[str] = set()
        self.last: State | None = None
        self.doubtful: dict[str, int] = {}
        """For each run that had writes unknown when it was added: how many."""

    @property
    def messages(self) -> Sequence[Message]:
        """The messages as a request shows them, each at its position in the whole history."""
        return Concatenated((), self._offset, self._messages) if self._offset else self._messages

    @property
    def guarded_messages(self) -> Sequence[Message]:
        """The same, for an agent that has an input guard."""
        return Concatenated((), self._offset, self._guarded) if self._offset else self._guarded

    def continues(self, turns: Sequence[Turn]) -> bool:
        """Whether these turns begin with the cached ones. After a reset they do not."""
        last = self.last.id if self.last else None
        return self.end <= len(turns) and last == (turns[self.end - 1].run if self.end else None)

    def add(self, run: State, messages: Sequence[Message]) -> None:
        hidden, restated = refused(run, messages), run.agent(ROOT).restated
        unjudged = unguarded(run)
        self.places.append((len(self.said), len(self.said) + run.agent(ROOT).imported))
        self.said += as_said(run.agent(ROOT), messages)
        for index, message in enumerate(messages):
            if restated and index == restated[-1].start:  # What a filter has dropped is not read.
                self.cuts = {}
            if index in hidden:
                message = (
                    with_other_content(message, LEFT_OUT)
                    if type(message) is ToolResult
                    else evolve(message, content=LEFT_OUT)
                )
            self._messages = self._messages.plus(message)
            self._guarded = self._guarded.plus(UNGUARDED if index in unjudged else message)
            if type(message) is ModelResponse:
                self.call_ids.update(call.id for call in message.calls)
            elif type(message) is ToolResult and message.cut:
                self.cuts[message.call_id] = message.cut
        if unknown := unknown_writes(run):
            self.doubtful[run.id] = len(unknown)
        self.end, self.last = self.end + 1, run


async def load_history(
    engine: Engine,
    namespace: str,
    state: ConversationState,
    cache: HistoryCache | None,
    *,
    summarises: bool | None,
) -> HistoryCache:
    """Load the history up to the last finished turn, going on from `cache` if that is valid.

    If `summarises` is None all of it is loaded. Otherwise only what the next turn needs is, which
    depends on whether the agent summarises.
    """
    turns = state.turns
    cache = cache if cache and cache.continues(turns) else None
    first = 0
    if turns and summarises is not None:
        last = cache.last if cache and cache.end == len(turns) else None
        last = last or (await engine.load(Key(namespace, turns[-1].run))).state
        first = bisect_right(turns, first_needed(last, summarises=summarises), key=_start) - 1
    if cache is None or not cache.first <= first <= cache.end:
        cache = HistoryCache(first, turns[first].start if turns else 0)
    while cache.end < len(turns):
        page = turns[cache.end : cache.end + PAGE]
        for turn, run in zip(
            page, await engine.load_all([Key(namespace, t.run) for t in page]), strict=True
        ):
            if turn.start != len(cache.messages):
                raise damaged(Key(namespace, state.id), f"its turn {turn.run!r} is out of place")
            cache.add(run, messages_of(run))
    return cache


def _start(turn: Turn) -> int:
    return turn.start
