"""A conversation's history, gathered from its runs and kept while the process is warm."""

from bisect import bisect_right
from collections.abc import Sequence

from attrs import evolve

from exagent.core import State
from exagent.core.multi_run.conversation import ConversationState, Turn
from exagent.core.multi_run.history import LEFT_OUT, first_needed, messages_of, refused
from exagent.journal.record import damaged
from exagent.journal.store import Key
from exagent.runtime.engine import Engine
from exagent.values.log import Concatenated, Log
from exagent.values.messages import Message, ModelResponse

PAGE = 200


class HistoryCache:
    """The messages of the turns from `first` up to `end`. Those before `first` are not loaded."""

    def __init__(self, first: int, offset: int) -> None:
        self.first, self.end, self._offset = first, first, offset
        self._messages: Log[Message] = Log()
        self._refused: dict[int, Message] = {}
        self.call_ids: set[str] = set()
        self.last: State | None = None

    @property
    def messages(self) -> Sequence[Message]:
        """As a request shows them, each at its position in the whole history."""
        return Concatenated((), self._offset, self._messages) if self._offset else self._messages

    def as_said(self) -> list[Message]:
        return [self._refused.get(index, each) for index, each in enumerate(self._messages)]

    def continues(self, turns: Sequence[Turn]) -> bool:
        """Whether these turns begin with its own. After a reset they do not."""
        last = self.last.id if self.last else None
        return self.end <= len(turns) and last == (turns[self.end - 1].run if self.end else None)

    def add(self, run: State, messages: Sequence[Message]) -> None:
        hidden = refused(run, messages)
        for index, message in enumerate(messages):
            if index in hidden:
                self._refused[len(self._messages)] = message
                message = evolve(message, content=LEFT_OUT)
            self._messages = self._messages.plus(message)
            if type(message) is ModelResponse:
                self.call_ids.update(call.id for call in message.calls)
        self.end, self.last = self.end + 1, run


async def recollect(
    engine: Engine,
    namespace: str,
    state: ConversationState,
    known: HistoryCache | None,
    *,
    summarises: bool | None,
) -> HistoryCache:
    """Up to the last finished turn: from where the next needs it, or if None from the start."""
    turns = state.turns
    known = known if known and known.continues(turns) else None
    first = 0
    if turns and summarises is not None:
        last = known.last if known and known.end == len(turns) else None
        last = last or (await engine.load(Key(namespace, turns[-1].run))).state
        first = bisect_right(turns, first_needed(last, summarises=summarises), key=_start) - 1
    if known is None or not known.first <= first <= known.end:
        known = HistoryCache(first, turns[first].start if turns else 0)
    while known.end < len(turns):
        page = turns[known.end : known.end + PAGE]
        for turn, run in zip(
            page, await engine.load_all([Key(namespace, t.run) for t in page]), strict=True
        ):
            if turn.start != len(known.messages):
                raise damaged(Key(namespace, state.id), f"its turn {turn.run!r} is out of place")
            known.add(run, messages_of(run))
    return known


def _start(turn: Turn) -> int:
    return turn.start
