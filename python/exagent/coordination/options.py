"""The options that conversations and sessions have in common."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from exagent._native import canonical
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.core.multi_run.shared_budget import NO_TAGS, Funded, Tagged, funded, tagged
from exagent.runtime.api.inputs import (
    checked_accounts,
    checked_context,
    checked_labels,
    checked_limits,
)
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
    accounts: Iterable[str] | None
    """The accounts that turns draw on, as well as on any that earlier handles have given."""
    labels: Mapping[str, str | int] | None
    """The labels that later turns get, as well as any others that earlier handles have given."""


def funds_of(options: SharedOptions, by: str | None = None) -> Funded:
    limits = checked_limits(options.get("budget"))
    return funded(limits, checked_limits(options.get("turn_budget")), by)


def tags_of(options: SharedOptions) -> Tagged:
    accounts, labels = (
        checked_accounts(options.get("accounts")),
        checked_labels(options.get("labels")),
    )
    return Tagged([*accounts], labels) if accounts or labels else NO_TAGS


def agree(
    state: ConversationState | SessionState, options: SharedOptions, funds: Funded, tags: Tagged
) -> list[Funded | Tagged]:
    """The events that bring a stored record in line with a new handle's options."""
    context = checked_context(options["context"]).json if "context" in options else state.context
    if context is not state.context and canonical(context) != canonical(state.context):
        raise RunConflict(f"{state.id!r} already exists with another context.")
    for event in (new_tags := tagged(state.tags, tags)):  # Together they may be too many.
        checked_accounts(event.accounts)
        checked_labels(event.labels)
    return [*state.budget.lowered_by_handle(funds), *new_tags]
