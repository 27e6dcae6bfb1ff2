"""The runtime's side of `ctx.run`: it keeps a tool waiting until the core has news of its
children."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import Factory, define
from rpds import HashTrieMap

from exagent._native import digest
from exagent.core import (
    Attempt,
    CallTool,
    Child,
    Continue,
    Definition,
    Node,
    RejectChild,
    Spawn,
    State,
    Suspend,
    ToolJob,
)
from exagent.core.rules.reentry import is_same_child
from exagent.core.types.work import ChildNotice, Hold, Redirect
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog, declared_by
from exagent.definitions.delegation import Runnable
from exagent.definitions.flows import StepLike, as_runnable
from exagent.definitions.tool_protocols import Toolbox, Toolset
from exagent.definitions.tree import definitions_in, identify
from exagent.definitions.typed_values import Typed, keep, restore
from exagent.runtime.execute.uncaught import ChildFailure, uncaught
from exagent.runtime.host.machine import Host
from exagent.values.errors import DefinitionError, RunError
from exagent.values.text import name

IDLE_SECONDS = 2
"""A tool that has waited this long for nothing but children that are held has fallen idle."""


class Suspension(BaseException):
    """Unwinds a tool whose child cannot go on now. Do not catch it: the tool is entered again."""


class _Redirected(Exception):
    """The child is to be asked for again under the key that is this exception's argument."""


@define
class Waits:
    """The calls of `ctx.run` that one attempt has made."""

    futures: list[tuple[Child, asyncio.Future[Node]]] = Factory(list)
    unsent: list[Child] = Factory(list)
    asked: "HashTrieMap[str, Child]" = HashTrieMap()
    held: set[str] = Factory(set)
    """The keys of the children that the core will not open yet."""
    idle_timer: asyncio.TimerHandle | None = None
    uses: Counter[str] = Factory(Counter)
    """How often it has asked for each child with no key of its own."""
    given_up: dict[str, list[str]] = Factory(dict)
    """For each such child: the keys under which it was asked for, and then no longer awaited."""
    calls: int = 0
    failures: list[ChildFailure] = Factory(list)
    seconds: float = 0
    """How long it has waited, not counting the wait that began at `since`."""
    since: float = 0
    suspended: bool = False

    def key_for(self, child: str) -> str:
        """Asking again for the same thing runs it again, unless a wait for it was given up."""
        if keys := self.given_up.get(child):
            return keys.pop(0)
        self.uses[child] += 1
        return child if self.uses[child] == 1 else f"{child}#{self.uses[child]}"


class ChildWaits:
    """The tools of one run that wait in `ctx.run`."""

    def __init__(self, catalog: Catalog, host: Host, open: Callable[[Toolset], Toolbox]) -> None:
        self._catalog, self._host, self._open = catalog, host, open
        self._waits: dict[tuple[int, int], Waits] = {}
        self._scopes: dict[str, list[Definition]] = {}
        self.deliver: Callable[[Spawn], None] | None = None
        """Takes observations to the owner. It is None once the owner has left."""

    async def run(self, work: CallTool, child: StepLike, input: object, key: str | None) -> Any:
        """Carry out one `ctx.run`."""
        if work.effect == "write":
            raise DefinitionError(
                f"{work.call.name} cannot use ctx.run: it may be entered again while its child "
                "waits, so it must be a read or idempotent."
            )
        runnable, stored = as_runnable(child), keep(input)
        waits = self._waits.setdefault((work.job, work.attempt), Waits())
        same = digest([identify(runnable), stored.json])[:8] if key is None else ""
        key, node = name("The key", waits.key_for(same) if same else str(key)), None
        waits.calls += 1
        while node is None:
            try:
                node = await self._wait_for(work, waits, runnable, stored, key)
            except _Redirected as redirect:
                key = key if redirect.args[0] in waits.asked else redirect.args[0]
            except asyncio.CancelledError:
                if same:
                    waits.given_up.setdefault(same, []).append(key)
                raise
        if node.status != "succeeded":
            error = RunError(f"{node.label} failed ({node.reason}): {node.detail}")
            waits.failures.append(ChildFailure(node.id, error, asyncio.current_task(), waits.calls))
            raise error
        if isinstance(runnable, Agent) and runnable.typed and node.kind == "agent":
            return runnable.typed.load(node.output, node.recipe, node.output_types)

        def declared(name: str) -> Any:
            below = definitions_in(runnable).values()
            return declared_by(below, name) or self._catalog.declared(name)

        return restore(node.output, node.output_types, declared)

    async def _wait_for(
        self, work: CallTool, waits: Waits, runnable: Runnable, stored: Typed, key: str
    ) -> Node:
        scope = _scope(work.job, key)
        if scope not in self._scopes and not waits.suspended:
            # The tools of its servers are listed in a catalog apart, so that the owner never
            # finds an agent that still lacks them.
            brought = Catalog(None)
            await brought.discover(keys := brought.add(runnable, scope), self._open)
            self._scopes[scope] = keys
            self._catalog.update(brought)
        if waits.suspended or self.deliver is None:
            raise Suspension
        loop = asyncio.get_running_loop()
        waits.since = waits.since if waits.futures else loop.time()
        child = Child(key, identify(runnable), scope, input=stored.json, types=stored.types)
        future: asyncio.Future[Node] = loop.create_future()
        waits.futures.append((child, future))
        if not waits.unsent:  # Sending waits a moment, so that one `gather` is one `Spawn`.
            loop.call_soon(self._send, work.job, work.attempt, waits)
        waits.unsent.append(child)
        if key not in waits.asked:
            waits.asked = waits.asked.insert(key, child)
        return await future

    def _send(self, job: int, attempt: int, waits: Waits, is_idle: bool = False) -> None:
        if waits.idle_timer:
            waits.idle_timer.cancel()
        waiting = waits.futures if waits.held else ()
        held = [child for child, future in waiting if child.key in waits.held and not future.done()]
        children, waits.unsent, waits.held = (*waits.unsent, *held), [], set()
        if self.deliver and children:
            self.deliver(Spawn(self._host.time(), job, attempt, children, waits.asked, is_idle))

    def notify(self, notice: ChildNotice, state: State) -> None:
        """Wake the calls of `ctx.run` that this notice settles."""
        waits = self._waits.get((notice.job, notice.attempt))
        if waits is None or not waits.futures:
            return
        if isinstance(notice, Hold):
            waits.held.add(notice.key)
            return
        waits.suspended = isinstance(notice, Suspend)
        waits.futures = [
            (child, future)
            for child, future in waits.futures
            if not (future.done() or self._settle(notice, state, child, future))
        ]
        loop = asyncio.get_running_loop()
        if not waits.futures and isinstance(notice, Continue) and notice.waited:
            waits.seconds += loop.time() - waits.since
        if waits.futures and all(child.key in waits.held for child, _ in waits.futures):
            if waits.idle_timer:
                waits.idle_timer.cancel()
            idle = partial(self._send, notice.job, notice.attempt, waits, is_idle=True)
            waits.idle_timer = loop.call_later(IDLE_SECONDS, idle)

    def _settle(
        self, notice: ChildNotice, state: State, child: Child, future: asyncio.Future[Node]
    ) -> bool:
        """End one call of `ctx.run` if the notice is about it. Returns whether it was."""
        job, node, is_its_own = state.jobs.get(notice.job), None, False
        if isinstance(job, ToolJob) and child.key in job.children:
            node = state.nodes[job.children[child.key]]
            is_its_own = notice.attempt == 1 or is_same_child(job, node, child)
        ended = node is not None and node.status != "open"
        if isinstance(notice, Suspend):
            future.set_exception(Suspension())
        elif isinstance(notice, RejectChild | Redirect) and notice.key == child.key:
            future.set_exception(
                notice.error if isinstance(notice, RejectChild) else _Redirected(notice.to)
            )
        elif not (node and ended and is_its_own and isinstance(notice, Continue)):
            return False
        else:
            future.set_result(node)
        if ended or (node is None and isinstance(notice, RejectChild | Redirect)):
            self._catalog.remove(self._scopes.pop(child.scope, []))
        return True

    def asked_by(self, work: Attempt) -> Mapping[str, Child]:
        return self._waits.get((work.job, work.attempt), Waits()).asked

    def causes_of(self, work: Attempt, error: BaseException) -> tuple[int, ...]:
        waits = self._waits.get((work.job, work.attempt), Waits())
        return uncaught(error, waits.failures, waits.calls)

    def seconds_waited(self, work: Attempt) -> float:
        """The time that the attempt has spent in `ctx.run`, which does not count towards its
        timeout."""
        waits = self._waits.get((work.job, work.attempt))
        if waits is None:
            return 0
        return waits.seconds + (
            asyncio.get_running_loop().time() - waits.since if waits.futures else 0
        )

    def forget(self, work: Attempt) -> None:
        self._waits.pop((work.job, work.attempt), None)

    def close(self) -> None:
        self.deliver = None
        for waits in self._waits.values():
            for _, future in waits.futures:
                if not future.done():
                    future.set_exception(Suspension())


def _scope(job: int, key: str) -> str:
    return f"{job}.{digest(key)[:12]}/"
