"""A world that runs the user's own agent, and can kill its process inside a tool."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, TypeAlias

from exagent.async_runtime import AsyncRuntime
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.journal.store import Key
from exagent.runtime.api.inputs import StartOptions
from exagent.testing.simulation.process import EPOCH, LEASE, Halt, Process
from exagent.testing.simulation.stage import Database
from exagent.testing.simulation.tripwire import Tripwire
from exagent.testing.simulation.world import REFUSALS, World
from exagent.testing.trials import is_settling
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.runs import FINAL, Request, Run

Decider: TypeAlias = Callable[[AsyncRuntime, Request], Awaitable[object]]

MOST_STEPS_TO_A_TOOL = 200
MOST_ROUNDS = 1000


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
        options: StartOptions,
        deps: object,
        decide: Decider,
    ) -> None:
        if not inspect.iscoroutinefunction(decide):
            raise DefinitionError("`decide` must be async, since it gets an AsyncRuntime.")
        self._root, self._input, self._deps, self._decide = root, input, deps, decide
        self._options: StartOptions = {**options, "id": (id := options.get("id") or "simulated")}
        if isinstance(deadline := options.get("deadline"), datetime) and deadline.tzinfo:
            left = deadline - datetime.now(UTC)
            self._options["deadline"] = datetime.fromtimestamp(EPOCH / 1000, UTC) + left
        self.run: Run[Any]
        """What a driver was last given."""
        super().__init__(database, 0, Key("default", id.strip()))

    def spawn(self, number: int) -> Process:
        return Process(number, self, deps=self._deps, agents=[self._root])

    def begin(self, rt: AsyncRuntime, version: int) -> Coroutine[Any, Any, Any]:
        start: Any = rt.run if isinstance(self._root, AgentOrFlow) else rt.call

        async def drive() -> None:
            self.run = await start(self._root, self._input, **self._options)

        return drive()

    def attend(self) -> None:
        async def decide_each(rt: AsyncRuntime) -> None:
            for request in await rt.pending():
                await self._decide(rt, request)

        self.operate(decide_each)

    def wait(self, seconds: float) -> None:
        self._start_threads()
        super().wait(seconds)

    def freeze(self, number: int, how: Halt = "frozen") -> None:
        self._start_threads()
        super().freeze(number, how)

    def crash_inside_a_tool(self, places: int) -> bool:
        """Go on, and kill a process when tools have passed so many places. Says if they did."""
        with Tripwire(places, self._kill_the_busy_process) as tripwire:
            for _ in range(MOST_STEPS_TO_A_TOOL):
                if tripwire.has_tripped or self.state.status in FINAL:
                    break
                self.go_on(1)
            return tripwire.has_tripped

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
            alarm = self.state.alarm if is_settling(self.state) else None
            ms = alarm - EPOCH - self.ms if alarm else self.ms_to_next_timer() or 0
            self.wait(max(LEASE + 1, ms / 1000))
            for _ in list(self.unproven):
                self.declare()
                self.run_dry()
            self.attend()
            self.run_dry()
            self.drive(0)
            self.run_dry()
            state = self.state
            standing = state.status, state.job_count, set(state.pending)
            is_still = standing == earlier and not (is_settling(state) or self.ms_to_next_timer())
            if is_still or (state.status in FINAL and not state.pending):
                return self.witness.finish()
            earlier = standing
        raise AssertionError(f"The run still goes on after {MOST_ROUNDS} rounds of decisions.")

    def _start_threads(self) -> None:
        """A tool is slow to end, and not to get its thread."""
        for call in self.calls():
            if call.kind == "user" and call.ending is None and call in self.calls():
                self.step(self.calls().index(call), whole=False)

    def _kill_the_busy_process(self, where: str) -> None:
        process = next(each for each in self.processes if each.doing or each.loop.is_running())
        self.note("crashed", process, with_proof=True, where=where)
        process.is_dead = True
