"""Tells a tool of its children's ends one at a time, in the order of their commits.

The tool's tasks react to one end before they hear of the next, whether the ends come live or from
the journal. So a race between children has the same winner every time that the tool is entered.

An event loop does not say when some of its tasks have nothing left to do. A reaction is taken to be
over when the loop has gone round a number of times with no new call of `ctx`.
"""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from itertools import count

from attrs import define

from exagent.core import Child, Node
from exagent.core.types.job import Ended

PASSES = 16
"""An end takes three passes of the loop to climb one `gather`, `wait` or task group."""
PASSES_ALONE = 2
"""With one call outstanding, it is enough that the tasks which were just made have begun."""
LAG_SECONDS = 1
"""How long a later end is kept back for a task that has yet to ask again for an earlier child."""


@define(eq=False)
class Ask:
    """One call of `ctx.run`, `ctx.sleep` or `ctx.wait_for` that has not returned."""

    child: Child
    future: asyncio.Future[Node]


class InOrder:
    """The outstanding calls of one attempt, and the ends that they have yet to be given."""

    def __init__(self, began_at: int, when_quiet: Callable[[], None]) -> None:
        """`when_quiet` is called whenever the tool has reacted to all that it can be told."""
        self._loop, self._when_quiet = asyncio.get_running_loop(), when_quiet
        self.now = began_at
        """The time of the latest end that the tool has been told of."""
        self.told = 0
        """How far among the ends that one is, counting from 1."""
        self.asks: dict[str, list[Ask]] = {}
        self.expects_all = True
        """Whether the attempt is expected to ask again for every child of the earlier ones."""
        self.is_concurrent = False
        """Whether a task other than the tool's own has made a call."""
        self._ends: dict[str, tuple[int, int, Node]] = {}
        """The place, the time and the node of each end, by the child's key."""
        self._unasked: dict[str, int] = {}
        """The places of the ends that no call has asked for, earliest first."""
        self._asked: set[str] = set()
        self._due: list[tuple[int, int, Ask]] = []
        self._tie_breaker = count()
        self._passes_left, self._is_ticking = 0, False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def seen(self) -> int:
        return len(self._ends)

    def ended(self, key: str) -> Node | None:
        return self._ends[key][2] if key in self._ends else None

    def learn(self, ended: Sequence[Ended], node: Callable[[int], Node]) -> list[Node]:
        """Take in the ends that are new, and return their nodes."""
        new = []
        for place in range(len(self._ends), len(ended)):
            new.append(child := node(ended[place].node))
            self._ends[key := child.key or ""] = place, ended[place].at, child
            if key not in self._asked:
                self._unasked[key] = place
        return new

    def add(self, child: Child) -> Ask:
        ask = Ask(child, self._loop.create_future())
        self.asks.setdefault(child.key, []).append(ask)
        self._asked.add(child.key)
        self._unasked.pop(child.key, None)
        self._stir(PASSES if len(self.asks) > 1 else PASSES_ALONE)
        return ask

    def remove(self, ask: Ask) -> None:
        others = [each for each in self.asks.pop(ask.child.key, ()) if each is not ask]
        if others:
            self.asks[ask.child.key] = others
        if self.asks:
            self._stir(PASSES)

    def settle(self, ask: Ask) -> None:
        """Give the call its child, which has ended, when its turn comes."""
        heapq.heappush(self._due, (self._ends[ask.child.key][0], next(self._tie_breaker), ask))

    def go_on(self) -> None:
        if not self._is_ticking:
            self._cancel_timer()
            self._release_next()

    def later(self, seconds: float, callback: Callable[[], None]) -> None:
        """Call back after this long, unless anything happens first."""
        self._cancel_timer()
        self._timer = self._loop.call_later(seconds, callback)

    def cancel_all(self) -> None:
        self._cancel_timer()
        for asks in self.asks.values():
            for ask in asks:
                ask.future.cancel()

    def _stir(self, passes: int) -> None:
        self._cancel_timer()
        self._passes_left = max(self._passes_left, passes)
        if not self._is_ticking:
            self._is_ticking = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._passes_left -= 1
        if self._passes_left > 0:
            self._loop.call_soon(self._tick)
        else:
            self._is_ticking = False
            self._release_next()

    def _release_next(self) -> None:
        while self._due and self._due[0][2].future.done():
            heapq.heappop(self._due)
        if not self._due:
            self._when_quiet()
        elif self._must_wait_for_an_earlier_end():
            self.later(LAG_SECONDS, self._stop_expecting)
        else:
            ask = heapq.heappop(self._due)[2]
            place, at, node = self._ends[ask.child.key]
            self.now, self.told = max(self.now, at), max(self.told, place + 1)
            ask.future.set_result(node)
            if len(self.asks) > 1 or self._due:
                self._stir(PASSES)

    def _must_wait_for_an_earlier_end(self) -> bool:
        if not (self._unasked and self.is_concurrent and self.expects_all):
            return False
        return next(iter(self._unasked.values())) < self._due[0][0]

    def _stop_expecting(self) -> None:
        self.expects_all = False
        self._release_next()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
