"""An agent's output type: its schema, its validation, and its way back from stored JSON."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, to_json

from exagent._native import digest
from exagent.definitions.adapting import Unchecked, adapt
from exagent.definitions.arguments import CONFIG, Untitled, problems
from exagent.definitions.tools import over
from exagent.values.errors import DefinitionError
from exagent.values.messages import OUTPUT_TOOL, ToolCall, ToolSpec
from exagent.values.normalise import Json, as_text, clip, normalise
from exagent.values.signals import ModelRetry

WRAPPER = "response"
"""Providers want an object, so any other type is its one property."""
DESCRIPTION = "Give your final answer by calling this, once you need no other tool."
PROSE = ("description", "title", "examples")


class Output:
    def __init__(self, type: Any, *, native: bool) -> None:
        self._type, self.is_native = type, native
        try:
            adapter = _adapter(adapt(type))
            schema = normalise(adapter.json_schema(schema_generator=Untitled))
        except (PydanticUserError, NameError, TypeError) as error:
            why = str(error).splitlines()[0]
            raise DefinitionError(f"The output type {type!r} has no JSON schema. {why}") from error
        self._validator = adapter.validator
        self.contract = digest(_without_prose(schema))[:32]
        self.takes_text = {"type": "string"} in schema.get("anyOf", ())
        self._is_wrapped = schema.get("type") != "object"
        if self._is_wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            properties = {"properties": {WRAPPER: schema}, "required": [WRAPPER]}
            schema = {"type": "object", **properties, **definitions}
        self.spec = ToolSpec(OUTPUT_TOOL, DESCRIPTION, schema)

    def accept(self, answer: str | ToolCall) -> Json:
        """What to store of a valid answer. Raises `ModelRetry`."""
        try:
            given = self._read(answer)
            value = self._validator.validate_json(to_json(given))
        except (ModelRetry, ValidationError) as error:
            if self.takes_text and isinstance(answer, str):
                return answer
            if isinstance(error, ModelRetry):
                raise
            raise ModelRetry(f"The answer is not valid. {problems(error)}") from None
        # The validated form, unless a serialiser of the user's has made it unreadable.
        loadable = []
        for stored in (normalise(value), over(given, normalise(value)), given):
            with suppress(Exception):
                if self.load(stored) == value:
                    return stored
                loadable.append(stored)
        return loadable[0] if loadable else given

    def load(self, stored: Json) -> Any:
        """An accepted output is not checked again, unless only its validators can rebuild it."""
        data = to_json(stored)
        try:
            return self._unchecked.validate_json(data, by_name=True)
        except ValidationError:
            return self._validator.validate_json(data)

    def _read(self, answer: str | ToolCall) -> Json:
        if isinstance(answer, ToolCall):
            if not isinstance(given := answer.args, dict):
                raise ModelRetry(
                    f"The answer must be a JSON object, not: {clip(as_text(given), 200)}"
                )
        else:
            fenced = re.fullmatch(r"\s*```\w*\n(.*)```\s*", answer, re.S)
            try:
                given = normalise(json.loads(fenced[1] if fenced else answer))
            except (RecursionError, ValueError):
                how = (
                    "as JSON in the given schema" if self.is_native else f"by calling {OUTPUT_TOOL}"
                )
                raise ModelRetry(f"Give your answer {how}, not as plain text.") from None
        is_wrapped = self._is_wrapped and isinstance(given, dict) and given.keys() == {WRAPPER}
        return given[WRAPPER] if is_wrapped else given

    @cached_property
    def _unchecked(self) -> SchemaValidator:
        schema = _without_checks(_adapter(adapt(self._type, checked=False)).core_schema)
        return SchemaValidator(schema, {"val_json_bytes": "base64"}, _use_prebuilt=False)


def _adapter(type: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(type, config=CONFIG)
    except PydanticUserError as error:
        if error.code != "type-adapter-config-unused":
            raise
        return TypeAdapter(type)


def _without_prose(schema: Json) -> Json:
    """A reworded docstring is no new type."""
    if isinstance(schema, list):
        return [*map(_without_prose, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if k not in PROSE or isinstance(v, dict)}
    return {key: _without_prose(value) for key, value in kept.items()}


def _without_checks(schema: Any) -> Any:
    """A core schema without the user's validators, or any limit that moves with the clock."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_without_checks, schema))
    if type(schema) is not dict:
        return schema
    if schema.get("type") in ("function-before", "function-after", "function-wrap"):
        function = schema["function"]["function"]
        is_ours = isinstance(getattr(function, "__self__", None), Unchecked)
        if not (is_ours or (getattr(function, "__module__", "") or "").startswith("pydantic.")):
            ref = {"ref": schema["ref"]} if "ref" in schema else {}
            return _without_checks(schema["schema"]) | ref
    return {
        key: value if key == "default" and "schema" in schema else _without_checks(value)
        for key, value in schema.items()
        # Computed fields are stored, though they are no input.
        if key != "now_op" and not (str(key).startswith("extra_") and value == "forbid")
    }
