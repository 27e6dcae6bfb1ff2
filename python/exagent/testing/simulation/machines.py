"""The state machines and the strategy that users run against their own agents and stores."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from difflib import get_close_matches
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
from exagent.runtime.api.inputs import RunOptions, StartOptions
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
MOST_PLACES = 200
MEMBERS = ("root", "input", "options", "make_deps", "decide", "settled", "make_store", "connect")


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
        if cls.__module__ != __name__:
            _refuse_what_would_never_run(cls)

    def make_store(self, clock: Clock, folder: Path) -> Store:
        """An empty store, whose leases run on this clock."""
        return IN_MEMORY.make(clock, folder)

    def connect(self, store: Store, clock: Clock, folder: Path) -> Store:
        """Another process's connection to that store. By default they all share the one."""
        return store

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


def _refuse_what_would_never_run(machine: type) -> None:
    """Such a mistake would otherwise make a test that cannot fail."""
    for name, member in vars(machine).items():
        meant = "make_deps" if name == "deps" else "settled" if name == "teardown" else None
        meant = meant or next(iter(get_close_matches(name, MEMBERS, cutoff=0.85)), name)
        if meant != name and not name.startswith("_"):
            raise DefinitionError(f"{machine.__name__} has `{name}`. Call it `{meant}`.")
        if name in MEMBERS and name != "decide" and inspect.iscoroutinefunction(member):
            raise DefinitionError(f"{machine.__name__}.{name} must not be async.")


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

    _has_been_swept: ClassVar[bool]

    def __init__(self) -> None:
        super().__init__()
        self.deps = self.make_deps()

    def make_deps(self) -> Any:
        """A new outside world, which tools get as `ctx.deps`. It outlasts the processes."""
        return None

    async def decide(self, rt: AsyncRuntime, request: Request) -> None:
        """What the operator does. By default it approves, and leaves other requests undecided."""
        await approve_all(rt, request)

    def settled(self, run: Run[Any]) -> None:
        """Called when the faults are over, and the run has gone as far as it can."""

    @rule(move=moves.own_faults)
    def disturb(self, move: Move) -> None:
        if "_has_been_swept" not in vars(type(self)):
            self._sweep()
            type(self)._has_been_swept = True
        move.make(self.world or self._begin())

    def _begin(self) -> OwnWorld:
        """This is no `@initialize`, so that it comes after all of the user's."""
        if (root := inspect.getattr_static(self, "root", None)) is None:
            raise DefinitionError(f"{type(self).__name__} needs a root: an agent, flow or tool.")
        database, options = Database(self.make_store, self.connect), self.options or {}
        self.world = world = OwnWorld(
            database, as_runnable(root), self.input, options, self.deps, self.decide
        )
        return world

    def _sweep(self) -> None:
        """Chance alone would often miss the one line of a tool at which a crash does harm.

        A machine that draws its own beginning cannot be copied, and is left to chance.
        """
        initializers = self.setup_state().initializers
        if any(each.arguments for each in initializers):
            return
        for places in (None, *range(MOST_PLACES)):
            copy = type(self)()
            try:
                for each in initializers:
                    each.function(copy)
                world = copy._begin()
                if places is not None and not world.crash_inside_a_tool(places):
                    return
            finally:
                copy.teardown()
            is_in_vain = world.run.status == "failed" or not world.run.usage.tool_calls
            if places is None and is_in_vain and type(self).settled is AgentMachine.settled:
                raise DefinitionError(
                    "Even with no faults the run fails or calls no tool, so it tests nothing. If "
                    f"that is meant, say so in `settled`. {tell(world.notes)}"
                )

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
        **options: Unpack[StartOptions],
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
