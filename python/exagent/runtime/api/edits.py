"""Checks an approver's changes to a call's arguments."""

from exagent.core import State
from exagent.core.rules.authority import with_changes
from exagent.definitions.schemas import SchemaCheck
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json, normalise
from exagent.values.text import clip


def checked_changes(state: State, request_id: str, changes: object) -> Json:
    """The changes as JSON, if the call still fits its stored schema with them."""
    changed = normalise(changes)
    if not isinstance(changed, dict):
        raise InvalidInput(f"args must be an object, not {clip(repr(changes), 80)}.")
    pending = state.pending.get(request_id)
    if pending is None or (schema := pending.raised.schema) is None:
        return changed
    args = with_changes(pending.request.args, changed, schema)
    if problems := SchemaCheck(schema).problems(args):
        raise InvalidInput(f"The arguments do not fit {pending.request.tool}. {problems}")
    return changed
