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
    """A snapshot of one conversation."""

    id: str
    status: str
    """The status is "idle", "ready" if messages are waiting, or "busy" if a turn is open."""
    run_id: str | None
    """The id of the run of the open turn, if there is one."""
    queued: tuple[str, ...]
    """The ids of the messages that wait, in order."""
    turns: int
    usage: Usage
    """What all the turns have spent, including the open turn."""
    agent: str = ""
    """The name of the agent that has the conversation."""
    state: Json = field(factory=dict, repr=False)
    background: tuple[str, ...] = ()
    """The ids of the runs of its background calls that have not ended."""


@frozen
class Member:
    """A participant in a session: a person, an agent or a flow."""

    name: str
    agent: str | None
    """The name of the agent or flow. A person has none."""
    initiative: float
    seat: int
    """The member's position in the order of joining, counted from 0."""


@frozen
class Remark:
    """Something that a participant said in a session, and the turn in which it was said."""

    by: str
    turn: int
    content: Json


@frozen
class SessionInfo(Generic[S_co]):
    """A snapshot of one session."""

    id: str
    status: SessionStatus
    state: S_co
    current: str | None
    turn: int
    participants: tuple[Member, ...]
    remarks: Sequence[Remark] = field(repr=False)
    run_id: str | None
    """The id of the run in which an agent is taking its turn, if there is one."""
    usage: Usage
