"""The options that conversations and sessions have in common."""

from collections.abc import Mapping
from typing import Any, TypedDict

from exagent._native import canonical
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.core.multi_run.shared_budget import Funded, funded
from exagent.runtime.api.inputs import checked_context, checked_limits
from exagent.values.budget import Budget
from exagent.values.errors import RunConflict


class SharedOptions(TypedDict, total=False):
    """Options that are stored when a conversation or a session is created."""

    context: Mapping[str, Any] | None
    """The context of every turn's run. If it is given again, even as None, it must be the same."""
    budget: Budget | None
    """The limits for all turns together."""
    turn_budget: Budget | None
    """The limits for each turn."""


def funds_of(options: SharedOptions, by: str | None = None) -> Funded:
    limits = checked_limits(options.get("budget"))
    return funded(limits, checked_limits(options.get("turn_budget")), by)


def agree(
    state: ConversationState | SessionState, options: SharedOptions, funds: Funded
) -> list[Funded]:
    """The events that bring a stored record in line with a new handle's options."""
    context = checked_context(options["context"]).json if "context" in options else state.context
    if context is not state.context and canonical(context) != canonical(state.context):
        raise RunConflict(f"{state.id!r} already exists with another context.")
    return state.budget.lowered_by_handle(funds)
