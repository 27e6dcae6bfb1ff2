"""The audit's books of waits and signals, for the invariants `delivered-once` and `not-early`."""

from copy import copy
from typing import NamedTuple, Self

from rpds import HashTrieMap, HashTrieSet

from exagent.core.audit.violations import require
from exagent.core.types.events import Opened, Signalled
from exagent.core.types.node import Node


class Letter(NamedTuple):
    """A signal, with its place among all that the run has had."""

    number: int
    at: int
    event: Signalled


class Wait(NamedTuple):
    """A wait, with the time at which it began and the signal that it has taken."""

    signal: str | None
    length: int | None
    since: int
    taken: Letter | None = None

    def has_passed(self, time: int) -> bool:
        return self.length is not None and time >= self.since + self.length


class Signals:
    """What has become of each signal of a run."""

    def __init__(self) -> None:
        self._ids: HashTrieSet[tuple[str, str | None]] = HashTrieSet()
        self._kept: tuple[Letter, ...] = ()
        self._waits: HashTrieMap[int, Wait] = HashTrieMap()
        self._count = 0

    def copy(self) -> Self:
        return copy(self)

    def arrive(self, event: Signalled, now: int) -> None:
        is_new = event.id is None or (event.name, event.id) not in self._ids
        require(is_new, "delivered-once", f"the signal {event.id} has counted twice")
        self._ids, self._count = self._ids.insert((event.name, event.id)), self._count + 1
        self._kept += (Letter(self._count, now, event),)

    def open(self, event: Opened, now: int) -> None:
        wait = Wait(event.input["signal"], event.input["ms"], since=now)
        self._waits = self._waits.insert(event.node, wait)

    def begin_again(self, id: int, now: int) -> None:
        self._waits = self._waits.insert(id, self._waits[id]._replace(since=now))

    def end(self, node: Node, now: int) -> None:
        """Check a wait that has just ended."""
        wait, about = self._waits[node.id], f"wait {node.id}"
        first = next((each for each in self._kept if each.event.name == wait.signal), None)
        in_time = first if first and not wait.has_passed(first.at - 1) else None
        if node.status == "succeeded" and wait.signal is not None:
            is_due = in_time is not None and node.output == in_time.event.value
            require(is_due, "delivered-once", f"{about} has not taken the signal that was due")
            self._kept = tuple(each for each in self._kept if each is not in_time)
            self._waits = self._waits.insert(node.id, wait._replace(taken=in_time))
        elif node.reason != "cancelled":
            require(wait.has_passed(now), "not-early", f"{about} has ended before its time")
            require(not in_time, "delivered-once", f"{about} has timed out beside its signal")

    def put_back(self, id: int) -> None:
        wait = self._waits[id]
        self._kept = tuple(sorted(filter(None, (*self._kept, wait.taken))))
        self._waits = self._waits.insert(id, wait._replace(taken=None))

    def compare(self, kept: int) -> None:
        require(kept == len(self._kept), "delivered-once", "a signal was lost or doubled")
