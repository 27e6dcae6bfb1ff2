"""The live side of `ctx.run`: tools that wait for their children."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from attrs import Factory, define

from exagent._native import digest
from exagent.core import State
from exagent.core.types.observations import Child, Spawn
from exagent.core.types.policy import Definition
from exagent.core.types.state import Node
from exagent.core.types.work import Attempt, CallTool, Continue, RejectChild, Suspend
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
    """Of one attempt."""

    futures: list[tuple[str, asyncio.Future[Node]]] = Factory(list)
    unsent: list[Child] = Factory(list)
    uses: Counter[str] = Factory(Counter)
    seconds: float = 0
    since: float = 0
    suspended: bool = False


class ChildWaits:
    def __init__(self, catalog: Catalog, host: Host, open: Callable[[Toolset], Toolbox]) -> None:
        self._catalog, self._host, self._open = catalog, host, open
        self._waits: dict[tuple[int, int], Waits] = {}
        self._scopes: dict[str, list[Definition]] = {}
        self.deliver: Callable[[Spawn], None] | None = None
        """Set for as long as there is an owner."""

    async def run(self, work: CallTool, child: StepLike, input: object, key: str | None) -> Any:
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
            # Apart, so that the owner never finds an agent that still lacks its servers' tools.
            brought = Catalog(None)
            await brought.discover(keys := brought.add(runnable, scope), self._open)
            self._scopes[scope] = keys
            self._catalog.update(brought)
        if waits.suspended or self.deliver is None:
            raise Suspension
        loop = asyncio.get_running_loop()
        waits.since = waits.since if waits.futures else loop.time()
        waits.futures.append((key, future := loop.create_future()))
        if not waits.unsent:  # So that those of one `gather` go together.
            loop.call_soon(self._send, work, waits)
        waits.unsent.append(Child(key, definition, scope, stored))
        node = await future
        if isinstance(runnable, Agent) and runnable.typed:
            return runnable.typed.load(node.output, node.recipe)
        return copy_json(node.output)

    def _send(self, work: CallTool, waits: Waits) -> None:
        children, waits.unsent = tuple(waits.unsent), []
        if self.deliver:
            self.deliver(Spawn(self._host.time(), work.job, work.attempt, children))

    def signal(self, signal: Continue | RejectChild | Suspend, state: State) -> None:
        waits = self._waits.get((signal.job, signal.attempt))
        if waits is None or not waits.futures:
            return
        waits.suspended = isinstance(signal, Suspend)
        job, left = state.jobs.get(signal.job), []
        for key, future in waits.futures:
            node = state.nodes[job.children[key]] if job and key in job.children else None
            ended = node is not None and node.status != "open"
            if future.done():
                continue
            if waits.suspended:
                future.set_exception(Suspension())
            elif isinstance(signal, RejectChild) and signal.key == key:
                future.set_exception(signal.error)
            elif not (node and ended and isinstance(signal, Continue)):
                left.append((key, future))
                continue
            elif node.status == "succeeded":
                future.set_result(node)
            else:
                future.set_exception(
                    RunError(f"{node.label} failed ({node.reason}): {node.detail}")
                )
            if ended or (node is None and isinstance(signal, RejectChild)):
                self._catalog.remove(self._scopes.pop(_scope(signal.job, key), []))
        waits.futures = left
        if not left and isinstance(signal, Continue) and signal.waited:
            waits.seconds += asyncio.get_running_loop().time() - waits.since

    def seconds_waited(self, work: Attempt) -> float:
        """These do not count towards the attempt's timeout."""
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
