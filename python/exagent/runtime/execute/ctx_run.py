"""The runtime's side of `ctx.run`: it keeps a tool waiting until the core has news of its
children."""

import asyncio
from collections import Counter
from collections.abc import Callable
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
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.definitions.flows import StepLike, as_runnable
from exagent.definitions.tools import Toolbox, Toolset
from exagent.definitions.tree import identify
from exagent.runtime.host.machine import Host
from exagent.values.errors import DefinitionError, RunError
from exagent.values.normalise import copy_json, normalise
from exagent.values.text import name


class Suspension(BaseException):
    """Unwinds a tool whose child cannot go on now. Do not catch it: the tool is entered again."""


@define
class Waits:
    """The calls of `ctx.run` that one attempt has made."""

    futures: list[tuple[str, asyncio.Future[Node]]] = Factory(list)
    unsent: list[Child] = Factory(list)
    uses: Counter[str] = Factory(Counter)
    """How often it has asked for each child with no key of its own."""
    seconds: float = 0
    """How long it has waited, not counting the wait that began at `since`."""
    since: float = 0
    suspended: bool = False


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
        runnable, stored = as_runnable(child), normalise(input)
        definition = identify(runnable)
        waits = self._waits.setdefault((work.job, work.attempt), Waits())
        if key is None:  # Asking again for the same thing runs it again.
            waits.uses[key := digest([definition, stored])[:8]] += 1
            key += f"#{waits.uses[key]}" if waits.uses[key] > 1 else ""
        key = name("The key", str(key))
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
        waits.futures.append((key, future := loop.create_future()))
        if not waits.unsent:  # Sending waits a moment, so that one `gather` is one `Spawn`.
            loop.call_soon(self._send, work, waits)
        waits.unsent.append(Child(key=key, definition=definition, scope=scope, input=stored))
        node = await future
        if isinstance(runnable, Agent) and runnable.typed:
            return runnable.typed.load(node.output, node.recipe)
        return copy_json(node.output)

    def _send(self, work: CallTool, waits: Waits) -> None:
        children, waits.unsent = tuple(waits.unsent), []
        if self.deliver:
            self.deliver(
                Spawn(at=self._host.time(), job=work.job, attempt=work.attempt, children=children)
            )

    def notify(self, notice: Continue | RejectChild | Suspend, state: State) -> None:
        """Wake the calls of `ctx.run` that this notice settles."""
        waits = self._waits.get((notice.job, notice.attempt))
        if waits is None or not waits.futures:
            return
        waits.suspended = isinstance(notice, Suspend)
        job, left = state.jobs.get(notice.job), []
        children = job.children if isinstance(job, ToolJob) else HashTrieMap()
        for key, future in waits.futures:
            node = state.nodes[children[key]] if key in children else None
            ended = node is not None and node.status != "open"
            if future.done():
                continue
            if waits.suspended:
                future.set_exception(Suspension())
            elif isinstance(notice, RejectChild) and notice.key == key:
                future.set_exception(notice.error)
            elif not (node and ended and isinstance(notice, Continue)):
                left.append((key, future))
                continue
            elif node.status == "succeeded":
                future.set_result(node)
            else:
                future.set_exception(
                    RunError(f"{node.label} failed ({node.reason}): {node.detail}")
                )
            if ended or (node is None and isinstance(notice, RejectChild)):
                self._catalog.remove(self._scopes.pop(_scope(notice.job, key), []))
        waits.futures = left
        if not left and isinstance(notice, Continue) and notice.waited:
            waits.seconds += asyncio.get_running_loop().time() - waits.since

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
