"""An approver's changes to a call's arguments."""

from exagent.core import State
from exagent.core.results import Approve
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json, clip, normalise


def edited_arguments(state: State, request_id: str, changes: object) -> Json:
    """All the arguments after the changes, checked against the stored schema."""
    changed = normalise(changes)
    if not isinstance(changed, dict):
        raise InvalidInput(f"args must be an object, not {clip(repr(changes), 80)}.")
    pending = state.pending.get(request_id)
    if pending is None:
        return _repeated(state, request_id, changed)
    schema = pending.raised.schema
    if schema is None:
        return changed
    shown = pending.request.args if isinstance(pending.request.args, dict) else {}
    closed = schema.get("additionalProperties") is False
    # An argument that the tool no longer has cannot be kept.
    args = {k: v for k, v in shown.items() if not closed or k in schema.get("properties", ())}
    args |= changed

    import jsonschema_rs

    if errors := list(jsonschema_rs.validator_for(schema, offline=True).iter_errors(args)):
        problems = "; ".join(
            f"{'.'.join(map(str, each.instance_path)) or 'args'}: {each.message}" for each in errors
        )
        raise InvalidInput(
            f"The arguments do not fit {pending.request.tool}. {clip(problems, 500)}"
        )
    return args


def _repeated(state: State, request_id: str, changed: Json) -> Json:
    """The same changes, sent again, must come to the same decision."""
    earlier = state.decided.get(request_id)
    if earlier and isinstance(earlier.verdict, Approve) and earlier.verdict.args is not None:
        return earlier.verdict.args | changed
    return changed
