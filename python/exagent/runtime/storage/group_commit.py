"""Group commit: items that arrive together share one call to the store."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from exagent.runtime.host.machine import Host
from exagent.runtime.host.threads import Ending

A = TypeVar("A")
T = TypeVar("T")

MAX_GROUP = 1000
SMALLEST_SPLIT = 50

Receiver: TypeAlias = Callable[[T | BaseException], None]


class Group(Generic[A, T]):
    """Collects the items of one pass of the loop, and those that come while the store is busy."""

    def __init__(
        self,
        call: Callable[[Sequence[A]], list[T]],
        host: Host,
        blocking: bool,
        soon: Callable[[Sequence[A], Callable[[list[T | None]], None]], bool] | None = None,
    ) -> None:
        """`soon` may answer some items without a thread, and leaves the rest to `call`."""
        self._call, self._host, self._blocking, self._soon = call, host, blocking, soon
        self._waiting: list[tuple[A, Receiver[T]]] = []
        self._sent: list[tuple[A, Receiver[T]]] = []
        self._answered = 0
        self._busy_on: asyncio.AbstractEventLoop | None = None
        self.is_batching = False
        """Whether the last group had several items, so that the next probably will."""

    def send(self, item: A, receiver: Receiver[T]) -> None:
        """`receiver` gets the answer or the error, perhaps at once. It must not raise."""
        if not self._blocking:
            answer: T | BaseException
            try:
                (answer,) = self._call([item])
            except Exception as error:
                answer = error
            receiver(answer)
        elif self._busy_on is (loop := asyncio.get_running_loop()):
            self._waiting.append((item, receiver))
        else:
            self._busy_on, self._waiting = loop, [(item, receiver)]
            if self.is_batching:
                loop.call_soon(self._flush)
            else:
                self._flush()

    async def ask(self, item: A) -> T:
        future: asyncio.Future[T | BaseException] = asyncio.get_running_loop().create_future()
        self.send(item, lambda answer: None if future.cancelled() else future.set_result(answer))
        if isinstance(answer := await future, BaseException):
            raise answer
        return answer

    async def until_answered(self) -> None:
        """Wait until every item so far has been answered."""
        target = self._answered + len(self._waiting) + len(self._sent)
        while self._busy_on is asyncio.get_running_loop() and self._answered < target:
            await asyncio.sleep(0.001)

    def _flush(self) -> None:
        # With no thread, the loop can work on one half while the store has the other.
        size = max(SMALLEST_SPLIT, len(self._waiting) // 2) if self._soon else MAX_GROUP
        self._sent = self._waiting[: min(size, MAX_GROUP)]
        del self._waiting[: len(self._sent)]
        items = [item for item, _ in self._sent]
        self.is_batching = len(items) > 1
        if not (self._soon and self._soon(items, self._answer_some)):
            self._host.store_thread(partial(self._call, items), self._answer)

    def _answer_some(self, answers: list[T | None]) -> None:
        if None not in answers:
            self._answer((answers, None))
            return
        sent, self._sent = self._sent, []
        for each, answer in zip(sent, answers, strict=True):
            if answer is None:
                self._sent.append(each)
            else:
                each[1](answer)
                self._answered += 1
        self._host.store_thread(partial(self._call, [item for item, _ in self._sent]), self._answer)

    def _answer(self, ending: Ending) -> None:
        answers, error = ending
        for index, (_, receiver) in enumerate(self._sent):
            receiver(answers[index] if error is None else error)
        self._answered += len(self._sent)
        if self._waiting:
            self._flush()
        else:
            self._busy_on = None
