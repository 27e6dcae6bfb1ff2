"""What to do next about a run that has not succeeded."""

from exagent.core.rules.left_out import MAX_LISTED, SHOWN_ARGUMENTS
from exagent.core.rules.repeats import writes_made
from exagent.core.types.state import State
from exagent.core.types.waits import WaitReason
from exagent.values.normalise import as_text
from exagent.values.runs import FINAL
from exagent.values.text import clip

VERBS = {"approval": "Approve or deny", "uncertain": "Resolve"}
SEND_A_MESSAGE = "Its conversation {!r} has gone on: send that a message."


def next_step(state: State) -> str:
    steps = []
    if state.pending:
        request = state.pending[min(state.pending)].request
        then = "" if state.status in FINAL else ", then resume the run"
        if request.approvers > 1:
            then = f" (it has {len(request.votes)} of {request.approvers} approvals){then}"
        steps.append(f"{VERBS.get(request.kind, 'Answer')} request {request.id}{then}.")
    if state.status in FINAL or not steps:
        steps.append(_for_status(state))
    return " ".join(filter(None, steps))


def about_starting_again(state: State) -> str:
    """The only place that advises a new id, since it says which writes that would repeat."""
    calls = writes_made(state)
    if not calls:
        return "It has written nothing, so you can start it again under a new id."
    listed = [
        f"{each.name} {clip(as_text(each.args), SHOWN_ARGUMENTS)}" for each in calls[:MAX_LISTED]
    ]
    more = f"; and {len(calls) - MAX_LISTED} more" if len(calls) > MAX_LISTED else ""
    return f"Starting it again under a new id would repeat these writes: {'; '.join(listed)}{more}."


def _for_status(state: State) -> str:
    if state.status == "succeeded":
        return ""
    if state.may_retry:
        when = "" if state.deadline is None else " before its deadline"
        return f"Fix the cause, then call retry({state.id!r}, by=...){when}, and resume it."
    if state.sealed and state.sealed.by is None:
        return SEND_A_MESSAGE.format(state.parent)
    if state.is_over:
        by = f", since {state.sealed.by} has cancelled it" if state.sealed else ""
        return f"It is final{by}." + ("" if state.parent else f" {about_starting_again(state)}")
    if state.reason == WaitReason.ACCOUNT.reason:
        return "It goes on when the account's limit is raised with set_account, or its period ends."
    return {
        "running": "Wait for its owner with resume(wait=True).",
        "exhausted": "Extend its budget, then resume it.",
        "ready": "Resume it.",
        "waiting": "Send it the signal. " * (state.reason == "signal")
        + "A worker goes on with it when its wait is over, as does resume.",
    }.get(state.status, "Fix the cause, then resume it.")
