"""The state machines and the strategy that users run against their own agents and stores."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Unpack

from attrs import frozen
from hypothesis import currently_in_test_context, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from exagent.async_runtime import AsyncRuntime
from exagent.definitions.delegation import Runnable
from exagent.definitions.flows import as_runnable
from exagent.journal.store import Store
from exagent.runtime.api.inputs import RunOptions
from exagent.testing.simulation import moves
from exagent.testing.simulation.moves import Move
from exagent.testing.simulation.own_agent import Decider, OwnWorld, approve_all
from exagent.testing.simulation.random_agents import AgentWorld, Plan, plans
from exagent.testing.simulation.random_trees import Tree, TreeWorld, trees
from exagent.testing.simulation.stage import IN_MEMORY, Clock, Database
from exagent.testing.simulation.story import tell
from exagent.testing.simulation.world import World
from exagent.values.errors import DefinitionError
from exagent.values.runs import Request, Run

MOST_MOVES = 12
MOST_LINES = 200


@contextmanager
def with_story(world: World) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(tell(world.notes))
        raise


class Machine(RuleBasedStateMachine):
    """Ends the faults after the last move, and requires the run to settle."""

    world: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.TestCase.settings = settings(
            cls.TestCase.settings, stateful_step_count=MOST_MOVES, report_multiple_bugs=False
        )

    def make_store(self, clock: Clock, folder: Path) -> Store:
        """An empty store, whose leases run on this clock."""
        return IN_MEMORY.make(clock, folder)

    def connect(self, store: Store, clock: Clock, folder: Path) -> Store:
        """Another process's connection to that store. By default they all share the one."""
        return store

    def settled(self, run: Run[Any]) -> None:
        """Called when the faults are over, and the run has gone as far as it can."""

    def teardown(self) -> None:
        if self.world is None:
            return
        with closing(self.world):
            if error := sys.exception():
                error.add_note(tell(self.world.notes))
                return
            with with_story(self.world):
                self._settle()

    def _settle(self) -> None:
        self.world.settle()


class StoreMachine(Machine):
    """Runs random agents and trees on a store, and checks every invariant at every step."""

    @initialize(plan=plans, tree=st.none() | trees, seed=st.integers(0, 2**16))
    def begin(self, plan: Plan, tree: "Tree | None", seed: int) -> None:
        if type(self).make_store is Machine.make_store:
            raise DefinitionError(f"{type(self).__name__} needs make_store(self, clock, folder).")
        database = Database(self.make_store, self.connect)
        self.world = (
            TreeWorld(database, seed, plan, tree) if tree else AgentWorld(database, seed, plan)
        )

    @rule(move=st.one_of(moves.faults, moves.interventions))
    def disturb(self, move: Move) -> None:
        move.make(self.world)


class AgentMachine(Machine):
    """Runs `root` on `input`. Say with `@invariant()` what must always be true of `self.deps`."""

    root: ClassVar[Runnable]
    input: ClassVar[Any] = None
    options: ClassVar[RunOptions] = {}
    """Those of `Runtime.run`, such as a budget."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        test_case: Any = cls.TestCase
        explore = test_case.runTest

        @wraps(explore)
        def run_test(case: Any) -> None:
            cls._crash_before_each_line()
            explore(case)

        test_case.runTest = run_test

    def __init__(self) -> None:
        super().__init__()
        self.deps = self.make_deps()

    def make_deps(self) -> Any:
        """A new outside world, which tools get as `ctx.deps`. It outlasts the processes."""
        return None

    async def decide(self, rt: AsyncRuntime, request: Request) -> None:
        """What the operator does. By default it approves, and leaves other requests undecided."""
        await approve_all(rt, request)

    @initialize()
    def begin(self) -> None:
        if (root := inspect.getattr_static(self, "root", None)) is None:
            raise DefinitionError(f"{type(self).__name__} needs a root: an agent, flow or tool.")
        database = Database(self.make_store, self.connect)
        self.world = OwnWorld(
            database, as_runnable(root), self.input, self.options, self.deps, self.decide
        )

    @rule(move=moves.own_faults)
    def disturb(self, move: Move) -> None:
        move.make(self.world)

    @classmethod
    def _crash_before_each_line(cls) -> None:
        """Chance alone would often miss the one line of a tool at which a crash does harm."""
        for lines in range(MOST_LINES):
            machine = cls()
            try:
                machine.begin()
                has_crashed = machine.world.crash_inside_a_tool(lines)
            finally:
                machine.teardown()
            if not has_crashed:
                return

    def _settle(self) -> None:
        super()._settle()
        for each in self.invariants:
            if all(holds(self) for holds in each.preconditions):
                each.function(self)
        self.settled(self.world.run)


@frozen
class Schedule:
    """The faults that are to befall one run."""

    moves: list[Move]

    def run(
        self,
        root: Runnable,
        input: Any,
        *,
        decide: Decider = approve_all,
        deps: object = None,
        **options: Unpack[RunOptions],
    ) -> Run[Any]:
        """Drive a run through the faults, and then as far as it goes without any."""
        world = OwnWorld(IN_MEMORY, as_runnable(root), input, options, deps, decide)
        with closing(world):
            try:
                for each in self.moves:
                    each.make(world)
                world.settle()
            finally:
                if currently_in_test_context():
                    note(tell(world.notes))
            return world.run


def schedules(max_size: int = MOST_MOVES) -> st.SearchStrategy[Schedule]:
    """Crashes, also inside tools, lost commits and acknowledgements, pauses and rival owners."""
    return st.builds(Schedule, st.lists(moves.own_faults, max_size=max_size))
