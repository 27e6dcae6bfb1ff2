"""The agenda lists the nodes that wait for something other than their own effects.

With it, a decision need not visit every node of a large tree. It is only a cache: it is not stored,
takes no part in comparing states, and is dropped whenever events come from elsewhere. It is then
rebuilt by visiting every open node, as it also is before a run stops. So a mistake here could
change the order of work, but never stop a run wrongly.
"""

from typing import NamedTuple

from rpds import HashTrieMap, HashTrieSet

from exagent.values.log import Log


class ReadyCalls(NamedTuple):
    """The calls at the end of a batch that are authorised, and wait only for their turn."""

    jobs: range
    may_join: bool
    """Whether the calls that are in flight allow others beside them."""


class Agenda(NamedTuple):
    """What the owner remembers, from one decision to the next, about which nodes to visit."""

    computing: "HashTrieSet[int]" = HashTrieSet()
    """The nodes that wait for the answer to a computation."""
    backing_off: "HashTrieSet[int]" = HashTrieSet()
    """The nodes that wait for the time of a retry."""
    sleepers: "HashTrieMap[int, int]" = HashTrieMap()
    """When each of these nodes wants another visit."""
    alarm: int | None = None
    """A time that is no later than the earliest in `sleepers`."""
    queues: "HashTrieMap[int, tuple[Log[int], int]]" = HashTrieMap()
    """For each node with a limit: the nodes that wait under it, and the index of the first."""
    queued: "HashTrieSet[tuple[int, int]]" = HashTrieSet()
    """Every pair of a waiting node and a limiting node that is in `queues`."""
    judging: int | None = None
    """The node that last asked about a call that runs alone."""
    ready_calls: "HashTrieMap[int, ReadyCalls]" = HashTrieMap()
    """The ready calls of each node. See `decide/tools/ready_calls.py`."""
    unheard: "HashTrieSet[int]" = HashTrieSet()
    """The jobs in `ctx.run` that have been asked whether they have anything left to do."""
    idle: "HashTrieMap[int, int]" = HashTrieMap()
    """For each that has said no: how many of its children had ended by then."""

    @property
    def is_busy(self) -> bool:
        """Whether some node will move by itself, so that the run must not stop yet."""
        return bool(self.computing or self.backing_off)

    def without_nodes(self) -> "Agenda":
        """Only what tools have been asked and have said, which no visit could find out again."""
        return Agenda(unheard=self.unheard, idle=self.idle) if self.unheard or self.idle else BLANK

    def after_hearing(self, job: int, seen: int | None) -> "Agenda":
        if seen is None and job not in self.unheard and job not in self.idle:
            return self
        idle = self.idle.discard(job) if seen is None else self.idle.insert(job, seen)
        return self._replace(unheard=self.unheard.discard(job), idle=idle)

    def visiting(self, node: int) -> "Agenda":
        """Forget what the node waited for. Its visit will note again whatever still holds."""
        if not (node in self.computing or node in self.sleepers):
            return self
        return self._replace(
            computing=self.computing.discard(node),
            backing_off=self.backing_off.discard(node),
            sleepers=self.sleepers.discard(node),
        )

    def with_ready_calls(self, node: int, calls: ReadyCalls | None) -> "Agenda":
        others = self.ready_calls.discard(node)
        return self._replace(ready_calls=others.insert(node, calls) if calls else others)

    def with_computation(self, node: int) -> "Agenda":
        return self._replace(computing=self.computing.insert(node))

    def with_sleeper(self, node: int, until: int, *, backs_off: bool) -> "Agenda":
        return self._replace(
            sleepers=self.sleepers.insert(node, min(until, self.sleepers.get(node, until))),
            backing_off=self.backing_off.insert(node) if backs_off else self.backing_off,
            alarm=until if self.alarm is None else min(until, self.alarm),
        )

    def due(self, now: int) -> tuple[list[int], "Agenda"]:
        """The sleepers that are due, and the agenda with its alarm set for the others."""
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
