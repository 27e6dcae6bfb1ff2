"""Judges a record's commits, whoever has written them, and says what they fold to."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from exagent import _native
from exagent.core import Auditor, State
from exagent.core.encoding import codec
from exagent.core.encoding.names import NAMES
from exagent.core.multi_run.account import AccountState
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.journal.kinds import KINDS, RUN, AnyState
from exagent.journal.record import MALFORMED
from exagent.values.errors import IllegalEvent, InvariantViolated, NewerFormat

Fault: TypeAlias = Literal["corrupt", "newer", "illegal"]


class Refusal(NamedTuple):
    """The first commit, or event, that is wrong."""

    error: Fault
    where: str
    why: str


def judge(kind: str, lifetime: str, commits: Sequence[bytes]) -> AnyState | Refusal:
    """Verify the chain, fold it, and hold a run to every invariant at every event."""
    record, auditor, tip = KINDS[kind], Auditor(), _native.origin(lifetime)
    state: AnyState = record.empty
    where = "commit 1"
    try:
        for revision, commit in enumerate(commits, 1):
            where = f"commit {revision}"
            tip, (body,) = _native.verify(tip, [commit])
            for number, event in enumerate(codec.decode(body, record.events), 1):
                where = f"commit {revision}, event {number} ({NAMES[type(event)]})"
                if record is RUN:
                    auditor.event(event)
                state = auditor.state if record is RUN else record.fold(state, [event])
            where = f"commit {revision}"
            if state.lifetime != lifetime:
                raise IllegalEvent(f"it does not create a {kind} of the lifetime {lifetime}")
            if record is RUN:
                auditor.commit([])
        auditor.finish()
    except _native.CommitRejected as refusal:
        code, why = refusal.args
        return Refusal("newer" if code == "newer" else "corrupt", where, why)
    except NewerFormat as error:
        return Refusal("newer", where, str(error))
    except (IllegalEvent, InvariantViolated) as error:
        return Refusal("illegal", where, str(error))
    except MALFORMED as error:
        return Refusal("corrupt", where, f"an event is malformed ({error!r})")
    return state


def summary(state: AnyState) -> dict[str, Any]:
    """What another implementation's fold must agree on."""
    if isinstance(state, ConversationState):
        waiting = [message.id for message in state.queue]
        return _shared(state) | {"queue": waiting, "runs": state.runs, "messages": state.length}
    if isinstance(state, SessionState):
        whose, members = state.current and state.current.name, [m.name for m in state.members]
        return _shared(state) | {"state": state.state, "members": members, "current": whose}
    if isinstance(state, AccountState):
        spent, reserved = (
            {k: v for k, v in it.items() if v} for it in (state.spent, state.reserved)
        )
        return {
            "limits": state.limits,
            "ends_at": state.ends_at,
            "spent": spent,
            "reserved": reserved,
        }
    return _of_run(state)


def _shared(state: ConversationState | SessionState) -> dict[str, Any]:
    return {"status": state.status, "run": state.run, "spent": codec.describe(state.budget.spent)}


def _of_run(state: State) -> dict[str, Any]:
    root, nodes = state.root, (state.nodes[id] for id in range(len(state.nodes)))
    history = getattr(root, "history", ())
    return {
        "status": state.status,
        "reason": state.reason,
        "fence": state.fence,
        "active_ms": state.active_ms,
        "spent": codec.describe(root.spent),
        "held": codec.describe(root.reserved),
        "pending": {id: state.pending[id].raised.kind for id in sorted(state.pending)},
        "history": [getattr(message, "status", message.role) for message in history],
        "output": root.output,
        "nodes": [[state.path(node), node.status] for node in nodes],
    }
