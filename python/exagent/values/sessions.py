"""Conversations and sessions, as users read them."""

from collections.abc import Sequence
from typing import Generic, Literal, TypeAlias, TypeVar

from attrs import field, frozen

from exagent.values.budget import Usage
from exagent.values.normalise import Json

SessionStatus: TypeAlias = Literal["open", "paused", "closed"]

S_co = TypeVar("S_co", covariant=True)


@frozen
class ConversationInfo:
    id: str
    status: str
    """idle; ready, with messages that wait; or busy, with a turn open."""
    run_id: str | None
    """The open turn's."""
    queued: tuple[str, ...]
    """The ids of the messages that wait, in order."""
    turns: int
    usage: Usage
    """Of all its turns, the open one included."""


@frozen
class Member:
    name: str
    agent: str | None
    """The name of the agent or flow. A person has none."""
    initiative: float
    seat: int
    """How many had joined before."""


@frozen
class Remark:
    by: str
    turn: int
    content: Json


@frozen
class SessionInfo(Generic[S_co]):
    id: str
    status: SessionStatus
    state: S_co
    current: str | None
    turn: int
    participants: tuple[Member, ...]
    remarks: Sequence[Remark] = field(repr=False)
    run_id: str | None
    """Of an agent's turn that is under way."""
    usage: Usage
