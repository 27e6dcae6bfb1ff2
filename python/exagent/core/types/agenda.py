"""Which nodes wait for something other than their own effects, so that a turn visits no others.

This is only a cache. It is not stored, takes no part in comparing states, and is dropped whenever
events come from elsewhere. It is then rebuilt by visiting every open node, as it also is before a
run stops: so a mistake here could misorder its work, but never stop it wrongly.
"""

from typing import NamedTuple

from rpds import HashTrieMap, HashTrieSet

from exagent.values.log import Log


class ReadyCalls(NamedTuple):
    jobs: range
    may_join: bool
    """Whether the calls in flight are such as may have others beside them."""


class Agenda(NamedTuple):
    computing: "HashTrieSet[int]" = HashTrieSet()
    """With `backing_off`: the nodes that will move by themselves, and so keep the run going."""
    backing_off: "HashTrieSet[int]" = HashTrieSet()
    sleepers: "HashTrieMap[int, int]" = HashTrieMap()
    """When each of these nodes wants another visit. `alarm` is no later than the first."""
    alarm: int | None = None
    queues: "HashTrieMap[int, tuple[Log[int], int]]" = HashTrieMap()
    """For each node with a limit: who has waited for room under it, and where the front is."""
    queued: "HashTrieSet[tuple[int, int]]" = HashTrieSet()
    lines: "HashTrieMap[int, ReadyCalls]" = HashTrieMap()
    """By node. See `core.line`."""

    @property
    def is_busy(self) -> bool:
        return bool(self.computing or self.backing_off)

    def visiting(self, node: int) -> "Agenda":
        """The visit will say again whatever still holds."""
        if not (node in self.computing or node in self.sleepers):
            return self
        return self._replace(
            computing=self.computing.discard(node),
            backing_off=self.backing_off.discard(node),
            sleepers=self.sleepers.discard(node),
        )

    def with_line(self, node: int, line: ReadyCalls | None) -> "Agenda":
        lines = self.lines.insert(node, line) if line else self.lines.discard(node)
        return self._replace(lines=lines)

    def with_computation(self, node: int) -> "Agenda":
        return self._replace(computing=self.computing.insert(node))

    def with_sleeper(self, node: int, until: int, *, backs_off: bool) -> "Agenda":
        return self._replace(
            sleepers=self.sleepers.insert(node, min(until, self.sleepers.get(node, until))),
            backing_off=self.backing_off.insert(node) if backs_off else self.backing_off,
            alarm=until if self.alarm is None else min(until, self.alarm),
        )

    def ring(self, now: int) -> tuple[list[int], "Agenda"]:
        """The sleepers that are due."""
        later = [time for time in self.sleepers.values() if time > now]
        due = sorted(node for node, time in self.sleepers.items() if time <= now)
        return due, self._replace(alarm=min(later, default=None))

    def with_queued(self, node: int, limiter: int) -> "Agenda":
        if (node, limiter) in self.queued:
            return self
        queue, front = self.queues.get(limiter, (Log(), 0))
        queues = self.queues.insert(limiter, (queue.plus(node), front))
        return self._replace(queues=queues, queued=self.queued.insert((node, limiter)))

    def first(self, limiter: int) -> int:
        queue, front = self.queues[limiter]
        return queue[front]

    def without_first(self, limiter: int) -> "Agenda":
        queue, front = self.queues[limiter]
        queues = self.queues.remove(limiter)
        if front + 1 < len(queue):
            queues = queues.insert(limiter, (queue, front + 1))
        return self._replace(queues=queues, queued=self.queued.remove((queue[front], limiter)))


BLANK = Agenda()
