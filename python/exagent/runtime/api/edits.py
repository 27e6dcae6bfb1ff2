"""Checks an approver's changes to a call's arguments."""

from attrs import evolve

from exagent.core.rules.authority import with_changes
from exagent.core.types.state import Pending
from exagent.definitions.mending import unknown_fields
from exagent.definitions.schemas import SchemaCheck
from exagent.definitions.typed_values import Typed, keep
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json
from exagent.values.runs import Request
from exagent.values.text import clip


def checked_changes(changes: object) -> Typed:
    changed = keep(changes)
    if not isinstance(changed.json, dict):
        raise InvalidInput(f"args must be an object, not {clip(repr(changes), 80)}.")
    return changed


def edited(pending: Pending, changes: Json) -> Request:
    """The request with its call as it would run, if that still fits the stored schema."""
    request, schema = pending.request, pending.raised.schema
    args = with_changes(request.args, changes, schema, shown=request.args)
    if schema is not None and (problems := SchemaCheck(schema).problems(args)):
        raise InvalidInput(f"The arguments do not fit {request.tool}. {problems}")
    if schema is not None and (unknown := next(unknown_fields(schema, changes), None)):
        raise InvalidInput(
            f"{request.tool} has no argument {unknown!r}, so that would change nothing."
        )
    return evolve(request, args=args)
