"""The children of one attempt: it asks the core for them, and waits until they have ended."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rpds import HashTrieMap

from exagent.core import (
    Attempt,
    Child,
    Continue,
    Node,
    RejectChild,
    Result,
    Spawn,
    State,
    Suspended,
    Time,
)
from exagent.core.rules.reentry import is_same_child
from exagent.core.types.job import ParentJob
from exagent.core.types.work import ChildNotice, Hold, Redirect
from exagent.definitions.delegation import Runnable
from exagent.runtime.execute.in_order import Ask, InOrder
from exagent.runtime.execute.scopes import Scopes

IDLE_SECONDS = 2
"""A tool has fallen idle when its children are held for this long, and no others can move."""
LINGER_SECONDS = 0.05
"""How long the tasks of a tool get to ask for more before the run stops, as after a thread."""


class Redirected(Exception):
    """The child is to be asked for again under the key that is this exception's argument."""


class OwnerLink(NamedTuple):
    """What a tool's children need of the run's owner."""

    state: Callable[[], State]
    time: Callable[[], Time]
    deliver: Callable[[Spawn], None]
    interrupt: Callable[[asyncio.Task[object], Result], None]


class Children:
    """The runtime's side of `core/decide/tree/ctx_run.py`, for one attempt."""

    def __init__(
        self, work: Attempt, task: asyncio.Task[object], owner: OwnerLink, scopes: Scopes
    ) -> None:
        """`task` is the one that runs the tool."""
        self._work, self._task, self._owner, self._scopes = work, task, owner, scopes
        self._loop = asyncio.get_running_loop()
        job = self._job()
        self._is_over = job is None
        """Whether the attempt has ended or has lost its owner, so that it may ask for nothing."""
        self.is_suspended = False
        self.order = InOrder(job.began_at if job else 0, self._when_quiet)
        self.asked: HashTrieMap[str, Child] = HashTrieMap()
        self.must_answer = False
        """Whether the core waits to hear that the tool has nothing left to do."""

        self._unsent: list[Ask] = []
        self._given_up: list[str] = []
        self._unanswered = 0
        self._held: set[str] = set()
        """The keys of the children that the core will not open yet."""
        self._may_open_held = False
        self._unread_waits: set[str] = set()

        self._waiting = 0
        """How many calls wait for a child that had not ended when it was asked for."""
        self._waited, self._since = 0.0, 0.0
        if job:
            self._learn(job)

    @property
    def seconds_waited(self) -> float:
        return self._waited + (self._loop.time() - self._since if self._waiting else 0)

    async def ended(self, child: Child, runnable: Runnable | None) -> Node:
        """Ask for the child, and return its node when that has ended. A wait has no `runnable`."""
        is_replayed = self._has_ended(child)
        if runnable and not (is_replayed or self._is_over):
            if child.scope not in self._scopes or child.key not in self.asked:
                await self._scopes.add(child.scope, runnable)
            is_replayed = self._has_ended(child)
        if self._is_over:
            self.suspend()
            raise asyncio.CancelledError
        self.order.is_concurrent |= asyncio.current_task() is not self._task
        ask, self._may_open_held = self.order.add(child), True
        if child.key not in self.asked:
            self.asked = self.asked.insert(child.key, child)
        if is_replayed:
            self.order.settle(ask)
        else:
            self._send_soon()
            self._unsent.append(ask)
            self._begin_waiting()
        if runnable is None:
            self._unread_waits.add(child.key)
        try:
            return await ask.future
        except asyncio.CancelledError:
            if runnable is None and self._may_have_taken(child.key):
                self._send_soon()
                self._given_up.append(child.key)
            raise
        finally:
            self._unread_waits.discard(child.key)
            self.order.remove(ask)
            if not is_replayed:
                self._end_waiting()

    def notify(self, notice: ChildNotice) -> None:
        match notice:
            case Continue():
                self._unanswered -= notice.is_reply
                self.must_answer |= notice.must_answer
                if job := self._job():
                    self._learn(job)
                    self.order.go_on()
            case Hold():
                self._held.add(notice.key)
                self.order.expects_all = False
            case RejectChild():
                self._refuse(notice.key, notice.error)
            case Redirect():
                self._refuse(notice.key, Redirected(notice.to))
            case _:
                self.suspend()

    def suspend(self) -> None:
        """Cancel the tool, which will be entered again."""
        if not (self.is_suspended or self._task.cancelling() or self._task.done()):
            self._owner.interrupt(self._task, Suspended())
        self._is_over = self.is_suspended = True
        self.order.cancel_all()

    def lose_owner(self) -> None:
        self._is_over = True
        if self.order.asks:
            self.suspend()

    def finish(self, *, has_succeeded: bool) -> None:
        """The attempt ends. A signal that it has not read is left for other waits of the run."""
        if has_succeeded and (unread := [*self._given_up, *sorted(self._unread_waits)]):
            self._unsent, self._held, self._given_up = [], set(), unread
            self._send()
        self._is_over = True
        self.order.cancel_all()

    def _job(self) -> ParentJob | None:
        """The job, for as long as this attempt is the one that it has in flight."""
        job = self._owner.state().jobs.get(self._work.job)
        is_current = job and job.intent and job.intent.attempt == self._work.attempt
        return job if is_current and isinstance(job, ParentJob) else None

    def _has_ended(self, child: Child) -> bool:
        node = self.order.ended(child.key)
        return bool(node and (job := self._job()) and is_same_child(job, node, child))

    def _may_have_taken(self, key: str) -> bool:
        node = self.order.ended(key)
        return not self._is_over and (node is None or node.status == "succeeded")

    def _learn(self, job: ParentJob) -> None:
        for node in self.order.learn(job.ended, self._owner.state().nodes.__getitem__):
            self._scopes.remove(node.scope if node.kind != "wait" else "")
            self._may_open_held = True
            for ask in self.order.asks.get(node.key or "", ()):
                is_the_first = self._work.attempt == 1 and ask.child is self.asked[ask.child.key]
                if is_the_first or is_same_child(job, node, ask.child):
                    self.order.settle(ask)

    def _refuse(self, key: str, error: Exception) -> None:
        job = self._job()
        is_open = job is not None and job.children.get(key, -1) in job.open_children
        for ask in self.order.asks.get(key, ()):
            if not ask.future.done():
                ask.future.set_exception(error)
            if not is_open:
                self._scopes.remove(ask.child.scope)

    def _send_soon(self) -> None:
        """Sending waits a moment, so that one `gather` is one `Spawn`."""
        if not (self._unsent or self._given_up):
            self._loop.call_soon(self._send)

    def _send(self, *, is_idle: bool = False, seen: int | None = None) -> None:
        asks = [*self._held_asks(), *self._unsent]
        children = tuple(ask.child for ask in asks if not ask.future.done())
        given_up, self._unsent, self._given_up = tuple(self._given_up), [], []
        if self._is_over or not (children or given_up or seen is not None):
            return
        self._held.clear()
        self._unanswered += 1
        self.must_answer = self._may_open_held = False
        job, attempt, now = self._work.job, self._work.attempt, self._owner.time()
        self._owner.deliver(Spawn(now, job, attempt, children, self.asked, is_idle, given_up, seen))

    def _held_asks(self) -> list[Ask]:
        outstanding = self.order.asks.items() if self._held else ()
        return [ask for key, asks in outstanding if key in self._held for ask in asks]

    def _when_quiet(self) -> None:
        asks = self.order.asks
        if self._unanswered or self._unsent or self._is_over or not asks:
            return
        held = self._held_asks()
        if held and self._may_open_held:
            self._send()
        elif held and (self.must_answer or asks.keys() <= self._held):
            self.order.later(IDLE_SECONDS, partial(self._send, is_idle=True))
        elif self.must_answer:
            self.order.later(LINGER_SECONDS * self.order.is_concurrent, self._say_idle)

    def _say_idle(self) -> None:
        """Held children are sent again only when something has changed."""
        held, self._held = self._held, set()
        self._send(seen=self.order.seen)
        self._held = held

    def _begin_waiting(self) -> None:
        if not self._waiting:
            self._since = self._loop.time()
        self._waiting += 1

    def _end_waiting(self) -> None:
        self._waiting -= 1
        if not self._waiting:
            self._waited += self._loop.time() - self._since
