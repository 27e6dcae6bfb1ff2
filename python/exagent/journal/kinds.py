"""The three kinds of record: how each folds, and what its head says about it."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Generic, TypeAlias, TypeVar

from attrs import frozen

from exagent.core import EMPTY, State, fold
from exagent.core.encoding import names
from exagent.core.multi_run import conversation, session
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.journal.store import Listing

AnyState: TypeAlias = State | ConversationState | SessionState

S = TypeVar("S", bound=AnyState)


@frozen
class Kind(Generic[S]):
    name: str
    empty: S
    events: dict[str, Any]
    fold: Callable[[S, Iterable[Any]], S]
    listing: Callable[[S], Listing]


def run_listing(state: State) -> Listing:
    owner = state.owner if state.status == "running" else None
    about = (state.status, state.reason, len(state.pending), state.alarm, owner, state.parent)
    return Listing(state.lifetime, "run", state.root.name, *about)


def _conversation_listing(state: ConversationState) -> Listing:
    about = (state.status, None, 0, None, None, state.run)
    return Listing(state.lifetime, "conversation", state.agent, *about)


def _session_listing(state: SessionState) -> Listing:
    return Listing(state.lifetime, "session", "", state.status, None, 0, None, None, state.run)


RUN = Kind("run", EMPTY, names.EVENTS, fold, run_listing)
CONVERSATION = Kind(
    "conversation",
    ConversationState(),
    names.CONVERSATION_EVENTS,
    lambda state, events: reduce(conversation.reduce, events, state),
    _conversation_listing,
)
SESSION = Kind(
    "session",
    SessionState(),
    names.SESSION_EVENTS,
    lambda state, events: reduce(session.reduce, events, state),
    _session_listing,
)
KINDS: dict[str, Kind[Any]] = {kind.name: kind for kind in (RUN, CONVERSATION, SESSION)}
_BY_STATE = {type(kind.empty): kind for kind in KINDS.values()}


def kind_of(state: S) -> Kind[S]:
    return _BY_STATE[type(state)]
