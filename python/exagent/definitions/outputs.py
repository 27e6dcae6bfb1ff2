"""An agent's output type: its schema, its validation, and its way back from stored JSON."""

import copy
import json
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, to_json

from exagent._native import digest
from exagent.core import Accepted
from exagent.core.types.results import Returned
from exagent.definitions.adapting import Unchecked, adapt
from exagent.definitions.arguments import CONFIG, MarksDecimals, Untitled, has_type, problems
from exagent.definitions.mending import json_in, mend, without_reasoning
from exagent.definitions.tools import over
from exagent.definitions.typed_values import types_of
from exagent.definitions.unset_fields import UNSET, unset_in, with_unset
from exagent.values.digits import with_digits
from exagent.values.errors import DefinitionChanged, DefinitionError, InvalidInput
from exagent.values.messages import OUTPUT_TOOL, WRAPPER, ToolCall, ToolSpec
from exagent.values.normalise import Json, as_text, normalise
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelRetry
from exagent.values.type_notes import Types

DESCRIPTION = "Give your final answer by calling this, once you need no other tool."
PROSE = ("description", "title", "examples")


class Output:
    """An output type, with the means to validate an answer, store it as JSON and load it again."""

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
        self.is_wrapped = schema.get("type") != "object"
        self.spec = ToolSpec(OUTPUT_TOOL, DESCRIPTION, self._as_object(schema))
        self._guide = self.spec.schema
        if has_type(adapter.core_schema, "decimal"):
            self._guide = self._as_object(adapter.json_schema(schema_generator=MarksDecimals))

    def _as_object(self, schema: Json) -> Json:
        if not self.is_wrapped:
            return schema
        definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        properties = {"properties": {WRAPPER: schema}, "required": [WRAPPER]}
        return {"type": "object", **properties, **definitions}

    def accept(self, answer: str | ToolCall | Returned, is_for_code: bool = False) -> Accepted:
        """Validate an answer and return what to store. Raises `ModelRetry` if it is not valid.

        One that `is_for_code` other than the run's caller, such as a flow's, gets its types.
        """
        answer = without_reasoning(answer) if isinstance(answer, str) else answer
        by_name = isinstance(answer, Returned) or None  # Code has made it, and not a model.
        if self.takes_text and isinstance(answer, str) and not self._is_structured(answer):
            return Accepted(answer)
        try:
            value = self._validator.validate_json(
                to_json(given := self._read(answer)), by_name=by_name
            )
            if self.is_wrapped and given and _has_taken_nothing(value, given):
                # In a union, a class with no required field would accept any wrong answer.
                value = self._validator.validate_json(
                    to_json(given), by_name=by_name, extra="forbid"
                )
        except ValidationError as error:
            raise ModelRetry(f"The answer is not valid. {problems(error)}") from None
        stored = normalise(value)
        types = types_of(value, stored) if is_for_code else None
        if unset := unset_in(value):
            types = (types or {}) | {UNSET: unset}
        if self._loads_as(value, stored):
            return Accepted(stored, types=types)
        # The stored JSON alone does not rebuild the value, because of a serialiser, an initialiser
        # or a union. So store a recipe to validate again on loading: what the model gave, if
        # possible with any defaults that were generated.
        for recipe in (over(stored, given), given):
            with suppress(Exception):
                again = self.load(stored, recipe)
                if again == value or (_has_no_eq(value) and normalise(again) == stored):
                    return Accepted(stored, recipe, types)
        raise TypeError(f"{self._type!r} cannot be stored: it validates differently each time")

    def check(self, stored: Json) -> None:
        """Raise `InvalidInput` unless this JSON, which came from the program, is valid."""
        try:
            self._validator.validate_json(to_json(stored), by_name=True, extra="ignore")
        except (ModelRetry, ValidationError) as error:
            why = problems(error) if isinstance(error, ValidationError) else error
            raise InvalidInput(f"It is no valid {self._type.__name__}. {why}") from None

    def build(self, fields: object, *, checked: bool) -> Any:
        """Make a value of Python values. The user's validators run only if it is `checked`."""
        validator = self._validator if checked else self._unchecked
        extra: Any = "ignore" if checked else None
        return validator.validate_python(fields, strict=False, by_name=True, extra=extra)

    def load(self, stored: Json, recipe: Json = None, types: Types = None) -> Any:
        """Rebuild a stored value. The user's validators run only if there is a `recipe`."""
        if type(types) is dict:
            return with_unset(self.load(stored, recipe), types.get(UNSET))
        try:
            if recipe is not None:
                return self._validator.validate_json(to_json(recipe), by_name=True)
            return self._unchecked.validate_json(to_json(stored), by_name=True)
        except (ModelRetry, ValueError) as error:
            raise DefinitionChanged(f"The stored value is no {self._type!r} now: {error}") from None

    def _loads_as(self, value: object, stored: Json) -> bool:
        with suppress(Exception):
            return bool(self.load(stored) == value)
        return False

    def _is_structured(self, text: str) -> bool:
        with suppress(RecursionError, ValueError):
            return isinstance(given := json.loads(text), dict) and given.keys() == {WRAPPER}
        return False

    def _read(self, answer: str | ToolCall | Returned) -> Json:
        if isinstance(answer, Returned):
            return answer.value
        if isinstance(answer, ToolCall):
            if not isinstance(given := with_digits(answer.args, answer.digits), dict):
                raise ModelRetry(
                    f"The answer must be a JSON object, not: {clip(as_text(given), 200)}"
                )
        else:
            try:
                given = json_in(answer)
            except ValueError:
                how = (
                    "as JSON in the given schema" if self.is_native else f"by calling {OUTPUT_TOOL}"
                )
                raise ModelRetry(f"Give your answer {how}, not as plain text.") from None
        if not self.is_wrapped:
            return normalise(mend(self._guide, given))
        is_wrapped = isinstance(given, dict) and given.keys() == {WRAPPER}
        return normalise(mend(self._guide, given if is_wrapped else {WRAPPER: given})[WRAPPER])

    @cached_property
    def _unchecked(self) -> SchemaValidator:
        schema = _without_checks(_adapter(adapt(self._type, checked=False)).core_schema)
        return SchemaValidator(schema, {"val_json_bytes": "base64"}, _use_prebuilt=False)


def _has_taken_nothing(value: object, given: Json) -> bool:
    if not isinstance(given, dict):
        return False
    taken = getattr(value, "model_fields_set", None)
    stored = normalise(value)
    return not taken if taken is not None else type(stored) is dict and not stored.keys() & given


def _has_no_eq(value: object) -> bool:
    """Whether the value, or a part of it, has no `__eq__`, so that even a copy is not equal."""
    return copy.deepcopy(value) != value


@lru_cache(maxsize=256)
def output_for(type: Any) -> Output:
    return Output(type, native=False)


def _adapter(type: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(type, config=CONFIG)
    except PydanticUserError as error:
        if error.code != "type-adapter-config-unused":
            raise
        return TypeAdapter(type)


def _without_prose(schema: Json) -> Json:
    """Return the schema without its prose, so that a reworded docstring is not a new type."""
    if isinstance(schema, list):
        return [*map(_without_prose, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if k not in PROSE or isinstance(v, dict)}
    return {key: _without_prose(value) for key, value in kept.items()}


def _without_checks(schema: Any) -> Any:
    """Return a core schema without the user's validators or limits that depend on the time."""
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
        # Allow extra keys, because computed fields are stored although they are not inputs.
        if key != "now_op" and not (str(key).startswith("extra_") and value == "forbid")
    }
