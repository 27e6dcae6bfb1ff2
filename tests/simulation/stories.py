"""Interleavings of one write that random steps seldom find. Each names the branch it reaches."""

from contextlib import closing

from exagent import tool
from exagent.testing.simulation.bank import TIMEOUT
from exagent.testing.simulation.bank_world import bank_tool
from exagent.testing.simulation.process import LEASE
from exagent.testing.simulation.stage import IN_MEMORY
from tests.simulation.traced_write import WriteWorld, write

STORIES = []


def tell(story, database=IN_MEMORY):
    with closing(WriteWorld(database, 0, reconciled=False)) as world:
        story(world)
        world.settle()
        return world.trace


def start(world, behaviour="return"):
    """Up to where the tool's thread is about to work."""
    world.bank.behaviours = {behaviour: 1}
    world.drive(0)
    world.flush()


def time_out(world):
    start(world)
    world.wait(TIMEOUT + 1)
    world.flush()


@STORIES.append
def an_owner_leaves_before_its_timeout_is_committed(world):
    """Reaches: Outcome Crashed running."""
    start(world)
    world.wait(TIMEOUT + 1)
    world.interrupt(0)
    world.step(1, "lost_request")
    world.wait(0.01)
    world.flush()


@STORIES.append
def a_process_dies_after_the_person_has_looked(world):
    """Reaches: Late Lost ended."""
    time_out(world)
    world.look(0)
    world.crash(0)
    world.decide()
    world.flush()


@STORIES.append
def a_person_resolves_while_the_reconciler_looks(world):
    """Reaches: Decided Landed."""
    start(world, "land and raise")
    world.step(0)
    world.flush()
    world.tool = write(reconciled=True)
    world.drive(0)
    world.flush()
    world.look(0)
    world.decide()
    world.flush()
    world.wait(1)
    world.flush()


@STORIES.append
def a_former_owner_dies_while_its_successor_works(world):
    """Reaches: RunBusy."""
    world.tool = bank_tool("write", 0, effect="idempotent")
    world.trace_step = lambda *_, **__: None  # The model has no idempotent calls.
    start(world)
    world.freeze(0)
    world.wait(LEASE + 1)
    world.drive(1)
    for seconds in (0, 2):
        world.wait(seconds)
        world.flush()
    world.crash(0)
    world.freeze(1)
    for seconds in (0, LEASE + 1):
        world.wait(seconds)
        world.drive(0)
        world.flush()


def freeze_before_the_acknowledgement(world):
    world.drive(0)
    while not world.calls()[0].appends:
        world.step(0)
    world.step(0, whole=False)
    world.freeze(0)


@STORIES.append
def a_cancel_arrives_between_an_intent_and_its_acknowledgement(world):
    """Reaches: Outcome NotStarted."""
    freeze_before_the_acknowledgement(world)
    world.cancel()
    world.flush()
    world.wait(1)
    world.thaw(0)
    world.flush()
    assert (world.state.status, world.calls()) == ("cancelled", [])


@STORIES.append
def an_owner_is_deposed_between_an_intent_and_its_acknowledgement(world):
    """Reaches: Late NotStarted."""
    freeze_before_the_acknowledgement(world)
    world.wait(LEASE + 1)
    world.drive(1)
    world.flush()
    world.thaw(0)
    world.flush()
    assert (world.state.status, world.calls()) == ("ready", [])


@STORIES.append
def an_owner_is_declared_dead_between_an_intent_and_its_acknowledgement(world):
    """Reaches: DeclaredDead."""
    freeze_before_the_acknowledgement(world)
    world.wait(LEASE + 1)
    world.unproven.append(world.processes[0].name)
    world.declare()
    world.flush()
    world.thaw(0)
    world.flush()
    assert (world.state.status, world.calls()) == ("ready", [])
    world.crash(0)


@STORIES.append
def an_idle_process_is_declared_dead_and_is_then_asked_to_write(world):
    """Reaches: DeclaredDead."""
    start(world, "refuse")
    world.run_dry()
    world.freeze(0)
    world.wait(LEASE + 1)
    world.unproven.append(world.processes[0].name)
    for act in (world.declare, world.retry):
        act()
        world.flush()
    world.thaw(0)
    start(world)
    assert (world.state.status, world.calls()) == ("ready", [])
    world.crash(0)


@STORIES.append
def a_deposed_owner_is_ready_to_write_before_its_successor(world):
    """Reaches: LeaseLost."""
    world.tool = tool(world.tool, approval=lambda: False)  # Each owner first runs the predicate.
    world.trace_step = lambda *_, **__: None  # The model has no predicates, so there is no trace.
    start(world)
    world.freeze(0)
    world.wait(LEASE + 1)
    world.drive(1)
    world.flush()
    assert world.state.status == "running"
    world.thaw(0)
    world.step(0)
    world.flush()


@STORIES.append
def a_person_finds_nothing_while_the_thread_still_runs(world):
    """Reaches: MayStillLand."""
    time_out(world)
    world.look(0)
    world.decide()
    world.flush()
    world.drive(1)
    world.flush()
    while world.calls():
        world.step(0)


@STORIES.append
def a_forced_resolution_is_contradicted(world):
    """Reaches: Raised disputed."""
    time_out(world)
    world.look(0)
    world.trace_step = lambda *_, **__: None  # The model leaves `force` out.
    world.decide("force")
    world.flush()
    world.step(0)
    world.flush()
