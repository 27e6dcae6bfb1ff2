"""Who has the next turn in a session."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from attrs import frozen

from exagent.values.sessions import Member


@frozen
class Table:
    """What a policy chooses from."""

    participants: tuple[Member, ...]
    """The participants, in the order in which they joined. There is at least one."""
    last: Member | None
    """The participant whose turn has just ended, and who may have left."""
    before_last: Member | None
    state: Any


@runtime_checkable
class TurnPolicy(Protocol):
    """Chooses who has the next turn in a session."""

    def next(self, table: Table) -> str:
        """Return a participant's name.

        It must be pure and quick, since a lost race asks it again.
        """


@frozen
class RoundRobin:
    """Participants take turns in the order in which they joined."""

    def next(self, table: Table) -> str:
        return _after(table.last, table.participants, _seat)


@frozen
class Initiative:
    """Participants take turns by falling initiative, and then in the order of joining."""

    def next(self, table: Table) -> str:
        return _after(table.last, table.participants, lambda each: (-each.initiative, each.seat))


@frozen
class Supervisor:
    """The supervisor has every other turn. Unless it hands off, the others go round robin."""

    name: str

    def next(self, table: Table) -> str:
        others = [each for each in table.participants if each.name != self.name]
        had_turn = table.last is not None and table.last.name == self.name
        if len(others) < len(table.participants) and not (had_turn and others):
            return self.name
        return _after(table.before_last if had_turn else table.last, others, _seat)


def _seat(member: Member) -> tuple[float, ...]:
    return (member.seat,)


def _after(
    last: Member | None, members: Sequence[Member], rank: Callable[[Member], tuple[float, ...]]
) -> str:
    later = [each for each in members if last is not None and rank(each) > rank(last)]
    return min(later or members, key=rank).name
