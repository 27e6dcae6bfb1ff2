"""The kinds of record: how each folds, and what its head says about it."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Generic, TypeAlias, TypeVar

from attrs import frozen

from exagent.core import EMPTY, State, fold
from exagent.core.encoding import names
from exagent.core.multi_run import account, conversation, session
from exagent.core.multi_run.account import AccountState
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.journal.store import Listing
from exagent.values.runs import FINAL

AnyState: TypeAlias = State | ConversationState | SessionState | AccountState

S = TypeVar("S", bound=AnyState)


@frozen
class Kind(Generic[S]):
    """A kind of record: a run, a conversation, a session or an account."""

    name: str
    empty: S
    """The state before the first event."""
    events: dict[str, Any]
    """Its events, by their stored names."""
    fold: Callable[[S, Iterable[Any]], S]
    listing: Callable[[S], Listing]


def run_listing(state: State) -> Listing:
    owner = state.owner if state.status == "running" else None
    return Listing(
        lifetime=state.lifetime,
        kind="run",
        name=state.root.name,
        status=state.status,
        reason=state.reason,
        pending=len(state.pending),
        # A background call stays due for a worker until its conversation has the outcome.
        alarm=state.stopped_ms if state.owes_outcome and state.status in FINAL else state.alarm,
        owner=owner,
        link=state.parent,
    )


def _unowned_listing(kind: str, name: str, state: ConversationState | SessionState) -> Listing:
    return Listing(
        lifetime=state.lifetime,
        kind=kind,
        name=name,
        status=state.status,
        reason=None,
        pending=0,
        alarm=state.alarm if isinstance(state, ConversationState) else None,
        owner=None,
        link=state.run,
    )


RUN = Kind(name="run", empty=EMPTY, events=names.EVENTS, fold=fold, listing=run_listing)
CONVERSATION = Kind(
    name="conversation",
    empty=ConversationState(),
    events=names.CONVERSATION_EVENTS,
    fold=lambda state, events: reduce(conversation.reduce, events, state),
    listing=lambda state: _unowned_listing("conversation", state.agent, state),
)
SESSION = Kind(
    name="session",
    empty=SessionState(),
    events=names.SESSION_EVENTS,
    fold=lambda state, events: reduce(session.reduce, events, state),
    listing=lambda state: _unowned_listing("session", "", state),
)
ACCOUNT = Kind(
    name="account",
    empty=AccountState(),
    events=names.ACCOUNT_EVENTS,
    fold=account.fold,
    listing=lambda state: Listing(state.lifetime, "account", "", state.status, None, 0, None, None),
)
KINDS: dict[str, Kind[Any]] = {kind.name: kind for kind in (RUN, CONVERSATION, SESSION, ACCOUNT)}
_BY_STATE = {type(kind.empty): kind for kind in KINDS.values()}


def kind_of(state: S) -> Kind[S]:
    return _BY_STATE[type(state)]
