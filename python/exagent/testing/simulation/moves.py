"""The faults of a simulation, as values that Hypothesis can draw and shrink."""

from typing import Any, NamedTuple

from hypothesis import strategies as st

from exagent.testing.simulation.stage import PAUSES
from exagent.testing.simulation.world import World


class Move(NamedTuple):
    """One thing that befalls a run, after some steps in which nothing goes wrong."""

    after: int
    name: str
    """The method of the world that makes it."""
    args: tuple[Any, ...]

    def make(self, world: World) -> None:
        world.go_on(self.after)
        getattr(world, self.name)(*self.args)


def move(name: str, *args: st.SearchStrategy[Any]) -> st.SearchStrategy[Move]:
    return st.builds(Move, st.integers(0, 12), st.just(name), st.tuples(*args))


drivers, choices = st.integers(0, 1), st.integers(0, 7)
halts = st.sampled_from(["frozen", "asleep"])

faults = st.one_of(
    move("step", choices),
    move("lose", st.sampled_from(["lost_ack", "lost_request"])),
    move("crash", st.integers(0, 2), st.sampled_from([None, 0, 1]), st.sampled_from([True, False])),
    move("drive", drivers),
    move("freeze", drivers, halts),
    move("stall", choices, st.integers(0, 3), halts),
    move("thaw", drivers, st.booleans()),
    move("jam", drivers),
    move("wait", st.sampled_from(PAUSES)),
    move("wait_for_edge", choices, st.integers(-1, 1)),
    move("interrupt", drivers),
    move("declare"),
)
"""What can happen in any world."""

_lines = st.integers(0, 3) | st.integers(0, 30)
_inside_a_tool = st.builds(Move, st.just(0), st.just("crash_inside_a_tool"), st.tuples(_lines))

own_faults = st.sampled_from([faults, faults, _inside_a_tool]).flatmap(lambda chosen: chosen)
"""What can happen to a user's own agent."""

interventions = st.one_of(
    move("attend", choices, st.sampled_from(["approve", "edit", "deny", "stop"])),
    move("look", choices),
    move("hang", choices),
    move("work", drivers),
    st.sampled_from(["decide", "extend", "limit", "retry", "cancel", "signal"]).flatmap(move),
)
"""What workers and the operator can do in a world that has a bank."""
