"""A world that runs the user's own agent, and can kill its process inside a tool."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from types import FrameType
from typing import Any, TypeAlias

from exagent.async_runtime import AsyncRuntime
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.journal.store import Key
from exagent.runtime.api.inputs import RunOptions
from exagent.testing.simulation.process import LEASE, Halt, Process
from exagent.testing.simulation.stage import Database
from exagent.testing.simulation.world import REFUSALS, World
from exagent.values.errors import InvalidInput
from exagent.values.runs import FINAL, Request, Run

Decider: TypeAlias = Callable[[AsyncRuntime, Request], Awaitable[object]]

MOST_STEPS_TO_A_TOOL = 200
MOST_ROUNDS = 1000


class Killed(BaseException):
    """Unwinds a tool whose process has been killed."""


async def approve_all(rt: AsyncRuntime, request: Request) -> None:
    if request.kind == "approval":
        await rt.approve(request.id, by="simulation")


class OwnWorld(World):
    """Its tools and its model act on whatever the user has put in `deps`."""

    refusals = tuple(each for each in REFUSALS if each is not InvalidInput)

    def __init__(
        self,
        database: Database,
        root: Runnable,
        input: Any,
        options: RunOptions,
        deps: object,
        decide: Decider,
    ) -> None:
        self._root, self._input, self._deps, self._decide = root, input, deps, decide
        self._options: RunOptions = {**options, "id": (id := options.get("id") or "simulated")}
        catalog = Catalog(root)
        tools = [tool for each in catalog.tools.values() for tool in each.values()]
        self._settle_ms = max((tool.policy.settle_ms or 0 for tool in tools), default=0)
        functions = (inspect.unwrap(tool.function) for tool in tools if hasattr(tool, "function"))
        self._codes = {each.__code__ for each in functions if hasattr(each, "__code__")}
        self._lines_left = 0
        self.run: Run[Any]
        """What a driver was last given."""
        super().__init__(database, 0, Key("default", id.strip()))

    def spawn(self, number: int) -> Process:
        return Process(number, self, deps=self._deps)

    def begin(self, rt: AsyncRuntime, version: int) -> Coroutine[Any, Any, Any]:
        start: Any = rt.run if isinstance(self._root, AgentOrFlow) else rt.call

        async def drive() -> None:
            self.run = await start(self._root, self._input, **self._options)

        return drive()

    def attend(self) -> None:
        async def decide_each(rt: AsyncRuntime) -> None:
            for request in await rt.pending():
                if inspect.isawaitable(decided := self._decide(rt, request)):
                    await decided

        self.operate(decide_each)

    def wait(self, seconds: float) -> None:
        self._start_threads()
        super().wait(seconds)

    def freeze(self, number: int, how: Halt = "frozen") -> None:
        self._start_threads()
        super().freeze(number, how)

    def crash_inside_a_tool(self, lines: int) -> bool:
        """Go on, and kill the process that has run so many more lines of tools' own functions.

        Returns whether they ran that many.
        """
        self._lines_left, before = lines, sys.gettrace()
        sys.settrace(lambda frame, *_: self._count if frame.f_code in self._codes else None)
        try:
            for _ in range(MOST_STEPS_TO_A_TOOL):
                if self._lines_left < 0 or self.state.status in FINAL:
                    break
                self.go_on(1)
            return self._lines_left < 0
        finally:
            sys.settrace(before)
            self._lines_left = -1

    def check(self) -> None:
        for process in self.processes:
            if process.is_dead:
                self.replace(process.number)
        super().check()

    def settle(self) -> None:
        """Go on until the run is final, or waits for what `decide` leaves undecided."""
        self.calm_down()
        earlier = None
        for _ in range(MOST_ROUNDS):
            self.wait(max(LEASE, self._settle_ms / 1000) + 1)
            for _ in list(self.unproven):
                self.declare()
                self.run_dry()
            self.attend()
            self.run_dry()
            self.drive(0)
            self.run_dry()
            state = self.state
            standing = state.status, state.job_count, set(state.pending)
            if standing == earlier or (state.status in FINAL and not state.pending):
                return self.witness.finish()
            earlier = standing
        raise AssertionError(f"The run still goes on after {MOST_ROUNDS} rounds of decisions.")

    def _start_threads(self) -> None:
        """A tool is slow to end, and not to get its thread."""
        for call in self.calls():
            if call.kind == "user" and call.ending is None and call in self.calls():
                self.step(self.calls().index(call), whole=False)

    def _count(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and self._lines_left >= 0:
            self._lines_left -= 1
            if self._lines_left < 0:
                process = next(
                    each for each in self.processes if each.doing or each.loop.is_running()
                )
                where = f" inside {frame.f_code.co_name}, before line {frame.f_lineno}"
                self.note("crashed", process, with_proof=True, where=where)
                process.is_dead = True
                raise Killed
        return self._count
