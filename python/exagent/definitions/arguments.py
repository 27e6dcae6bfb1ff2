"""A function's parameters as a JSON schema and a validator, by way of pydantic."""

import inspect
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, get_type_hints

import attrs
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from exagent.definitions.adapting import adapt
from exagent.definitions.declared import classes_in, look_up
from exagent.definitions.docstrings import divide, docstring_of
from exagent.definitions.hints import notes_in, texts_in
from exagent.definitions.mending import DECIMAL
from exagent.definitions.signatures import Signature, label
from exagent.definitions.typed_values import Declared, refuse_stand_ins, restore
from exagent.values.errors import DefinitionError
from exagent.values.foreign import conversion_of
from exagent.values.normalise import Json, as_text, normalise
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelRetry
from exagent.values.type_notes import FROM_MODEL, Types, of_part

# Bytes are base64 wherever exagent stores them.
CONFIG = ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")
NOT_FINITE = re.compile(rb"nan|inf|[\d.]e|[\d_]{300}", re.I)
"""Matches in any JSON that may have a number which is not finite."""


def as_object(args: Json) -> dict[str, Json]:
    """Return a call's arguments, or have the model try again if they are not an object."""
    if not isinstance(args, dict):
        raise ModelRetry(f"The arguments must be a JSON object, not: {clip(as_text(args), 200)}")
    return args


class Arguments:
    """The schema and the validator for the parameters of a tool that a model fills in.

    These exclude the context, and any parameter that is already bound.
    """

    def __init__(self, function: Callable[..., Any], is_compared: bool = False) -> None:
        """If a predicate `is_compared` with them, not even the user's code may pass a NaN."""
        self._is_compared = is_compared
        signature = Signature(function)
        own = [signature.with_type(p) for p in signature.parameters if not signature.is_context(p)]
        for each in own:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise DefinitionError(
                    f"The tool {label(function)} cannot take {each}: name each one."
                )
        self.takes_context = len(own) < len(signature.parameters)
        self.names, self.bound = [each.name for each in own], signature.bound
        try:
            self._collector = _collector(own)
            adapter = TypeAdapter[dict[str, Any]](self._collector, config=CONFIG)
            self.schema: Json = adapter.json_schema(schema_generator=Untitled)
        except (NameError, PydanticUserError) as error:
            if isinstance(error, NameError) or error.code == "class-not-fully-defined":
                raise DefinitionError(
                    f"A class among the parameters of {label(function)} has a field whose type is "
                    f"not imported at run time. {str(error).splitlines()[0]}"
                ) from error
            raise DefinitionError(
                f"A parameter of the tool {label(function)} has no JSON schema. Live objects "
                f"belong in `deps`. {error.message.splitlines()[0]}"
            ) from error
        self._adapter, self._validate = adapter, adapter.validator.validate_json
        core = adapter.core_schema
        self.is_plain = core["type"] == "call" and not _runs_user_code(core["arguments_schema"])
        self._aliases = _aliases(core)
        _rename(self.schema, self._aliases)
        self.guide = self.schema
        """The schema by which a model's arguments are mended."""
        if has_type(core, "decimal"):
            self.guide = adapter.json_schema(schema_generator=MarksDecimals)
            _rename(self.guide, self._aliases)
        self.takes_bytes = has_type(core, "bytes")
        is_scalar = all(each.annotation in (str, int, bool) for each in own)
        self.are_scalars = is_scalar and self.is_plain and not self._aliases
        """True if the validated JSON can be passed to the function without conversion."""
        hints = dict.fromkeys([*signature.all_names, *self._aliases.values()], "")
        hints |= {each.name: str(each.annotation) for each in own}
        self.description, entries = divide(docstring_of(function), hints)
        for each in own:
            key = self._aliases.get(each.name, each.name)
            entry = entries.get(each.name) or entries.get(key, "")
            _describe(self.schema, key, [*notes_in(each.annotation), entry])

    def shown(self, values: dict[str, Any]) -> Json:
        """Return validated values as JSON, under the names that the model knows them by."""
        if self._aliases:
            values = {self._aliases.get(name, name): value for name, value in values.items()}
        return normalise(values)

    def parse(
        self, args: Json, types: Types = None, declared: Declared | None = None
    ) -> dict[str, Any]:
        """Validate arguments. Those from the user's code have `types`, and a model's have None."""
        args = as_object(args)
        text = to_json(args)
        try:
            values: dict[str, Any] | None = None
            if types or (types is not None and self.takes_bytes):
                values = self._from_code(args, types, declared)
            if values is None:
                values = self._validate(text)
        except ValidationError as error:
            raise ModelRetry(f"Invalid arguments. {problems(error)}") from None
        if NOT_FINITE.search(text):
            for name, value in values.items():
                key = self._aliases.get(name, name)
                is_meant = not self._is_compared and b'"float"' in to_json(of_part(types, key))
                if key in args and not is_meant and _is_not_finite(value):
                    raise ModelRetry(f"Invalid arguments. {name}: A number must be finite.")
        return values

    def _from_code(
        self, args: Json, types: Types, declared: Declared | None
    ) -> dict[str, Any] | None:
        """Validate the values that the code passed. None if their JSON is to be tried instead.

        That is for a parameter that asks for another type, such as `str` for a `UUID`. It is never
        done with bytes, whose JSON is not their text.
        """
        passed = {
            key: restore(item, of_part(types, key), declared or self._declared, "stand_in")
            for key, item in args.items()
        }
        adapter = self._adapter if FROM_MODEL in types else self._in_python
        try:
            values: dict[str, Any] = adapter.validate_python(passed, strict=False)
        except ValidationError:
            if self.takes_bytes or b'"bytes"' in to_json(types):
                raise
            return None
        if declared:
            refuse_stand_ins(values)
        return values

    @cached_property
    def _declared(self) -> Declared:
        """What its own hints declare."""
        return partial(look_up, [classes_in(self._collector.__annotations__.values())])

    @cached_property
    def _in_python(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._collector)


def has_type(schema: object, name: str) -> bool:
    """Whether a core schema has a part of this type."""
    if isinstance(schema, dict):
        return schema.get("type") == name or has_type([*schema.values()], name)
    return isinstance(schema, list | tuple) and any(has_type(each, name) for each in schema)


def _is_not_finite(value: Any) -> bool:
    """Whether a value has a NaN, which every comparison lets pass, or an infinity."""
    if isinstance(value, Decimal):
        return not value.is_finite()
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, Mapping):
        return any(map(_is_not_finite, value.values()))
    if isinstance(value, list | tuple | Set | deque):
        return any(map(_is_not_finite, value))
    kind: type = type(value)
    has_fields = attrs.has(kind) or is_dataclass(kind) or hasattr(kind, "__pydantic_fields__")
    return has_fields and _is_not_finite(conversion_of(kind).simplify(value))


def problems(error: ValidationError) -> str:
    places = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
    return "; ".join(f"{place}: {text}" if place else text for place, text in places)


class Untitled(GenerateJsonSchema):
    """A JSON schema generator that omits field titles and describes fields from `Annotated`.

    The titles would only repeat the fields' names.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Json:
        found = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            key = field.validation_alias if isinstance(field.validation_alias, str) else name
            _describe(found, key, [*texts_in(field.metadata), *notes_in(field.annotation)])
        return found

    def dataclass_schema(self, schema: Any) -> Json:
        return _with_notes(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> Json:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))


class MarksDecimals(Untitled):
    """A JSON schema generator that tells a `Decimal` from a choice of a number or a text."""

    def decimal_schema(self, schema: Any) -> Json:
        return {"type": ["number", "string"], DECIMAL: True}


def _with_notes(schema: Json, cls: type | None) -> Json:
    # The hints may use names that only pydantic could resolve.
    with suppress(NameError, TypeError):
        for name, hint in get_type_hints(cls, include_extras=True).items():
            _describe(schema, name, notes_in(hint))
    return schema


def _describe(schema: Json, key: str, texts: Iterable[str]) -> None:
    """Add texts to the description of one property, skipping any that are already there."""
    if (described := schema.get("properties", {}).get(key)) is not None:
        lines = dict.fromkeys(filter(None, [described.get("description"), *texts]))
        if lines:
            described["description"] = "\n".join(lines)


def _rename(schema: Json, aliases: dict[str, str]) -> None:
    """Rename the schema's properties to their aliases.

    Pydantic lists a parameter that has a choice of aliases under its own name, but then refuses
    that name as input.
    """
    properties = schema["properties"]
    names = {name: alias for name, alias in aliases.items() if alias not in properties}
    schema["properties"] = {names.get(name, name): each for name, each in properties.items()}
    if "required" in schema:
        schema["required"] = [names.get(name, name) for name in schema["required"]]


def _aliases(core: Any) -> dict[str, str]:
    """Map the name of each parameter that has aliases to the first of them."""
    core = core["schema"] if core["type"] == "definitions" else core
    aliases = {}
    for parameter in core["arguments_schema"]["arguments_schema"]:
        alias = parameter.get("alias")
        paths = [[alias]] if isinstance(alias, str) else alias or ()
        if name := next((path[0] for path in paths if type(path) is list and len(path) == 1), None):
            aliases[parameter["name"]] = name
    return aliases


def _collector(own: list[inspect.Parameter]) -> Any:
    """Return a function that has these parameters and returns its arguments as a dict."""

    def collect(**values: Any) -> dict[str, Any]:
        return values

    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
    collect.__dict__["__signature__"] = inspect.Signature(keywords)
    collect.__annotations__ = {
        p.name: adapt(p.annotation) for p in own if p.annotation is not p.empty
    }
    return collect


def _runs_user_code(schema: object) -> bool:
    """Whether a core schema calls a validator, a default factory or an initialiser."""
    if isinstance(schema, list | tuple):
        return any(map(_runs_user_code, schema))
    if not isinstance(schema, dict):
        return False
    if any(map(schema.get, ("function", "default_factory", "post_init", "custom_init"))):
        return True
    return any(_runs_user_code(value) for key, value in schema.items() if key != "metadata")
