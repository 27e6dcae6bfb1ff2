"""Ends a wait when it is over, or when its tool has given it up."""

from exagent.core.decide.admission import emit_if_fits
from exagent.core.decide.attempts import UNFINISHED
from exagent.core.decide.draft import Draft
from exagent.core.rules import waits
from exagent.core.rules.reentry import is_left_behind
from exagent.core.types.events import Failed, PutBack, Succeeded
from exagent.core.types.node import WaitNode
from exagent.core.types.waits import WaitReason
from exagent.values.runs import moment


def advance(draft: Draft, node: WaitNode) -> None:
    state = draft.state
    job = None if node.job is None else state.jobs.get(node.job)
    if job is None or job.done or is_left_behind(state, node):
        give_up(draft, node)
    elif draft.draining:  # It is about to be cancelled, and must not take a signal with it.
        return
    elif not waits.is_over(state, node):
        if node.until is not None:
            draft.wake_at(node.until, backs_off=node.in_place)
        draft.stall(waits.reason_of(node), _description(node))
    elif node.signal is None or waits.signal_for(state, node):
        draft.emit(Succeeded(node.id))
    else:
        draft.emit(Failed(node.id, "timeout", f"No signal {node.signal!r} came{_until(node)}."))


def give_up(draft: Draft, node: WaitNode) -> None:
    """A signal that the wait has taken goes to the next one."""
    if node.status == "open":
        draft.emit(Failed(node.id, "cancelled", UNFINISHED))
        draft.agenda = draft.agenda.visiting(node.id)
    elif node.taken:
        emit_if_fits(draft, PutBack(node.id))


def stall_until_start(draft: Draft, starts_at: int) -> None:
    draft.wake_at(starts_at)
    draft.stall(WaitReason.SCHEDULED, about_start(starts_at))


def about_start(starts_at: int) -> str:
    return f"It starts at {moment(starts_at):%F %T} UTC."


def _description(node: WaitNode) -> str:
    what = "sleeps" if node.signal is None else f"waits for the signal {node.signal!r}"
    return f"It {what}{_until(node)}."


def _until(node: WaitNode) -> str:
    return "" if node.until is None else f" until {moment(node.until):%F %T} UTC"
