"""A function's parameters as a JSON schema and a validator, by way of pydantic."""

import inspect
from collections.abc import Callable
from typing import Any

import docstring_parser
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from exagent.definitions.adapting import adapt
from exagent.definitions.signatures import is_context, label, parameters
from exagent.values.errors import DefinitionError
from exagent.values.normalise import Json, as_text
from exagent.values.signals import ModelRetry
from exagent.values.text import clip

# Bytes are base64 wherever exagent stores them.
CONFIG = ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")


class Arguments:
    def __init__(self, function: Callable[..., Any]) -> None:
        own = [each for each in parameters(function) if not is_context(each)]
        for each in own:
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise DefinitionError(
                    f"The tool {label(function)} cannot take {each}: name each one."
                )
        if own and own[0].name in ("self", "cls"):
            raise DefinitionError(
                f"Make a tool of the bound method, as in tool(shop.{label(function)})."
            )
        self.names = [each.name for each in own]
        try:
            adapter = TypeAdapter[dict[str, Any]](_collector(own), config=CONFIG)
            self.schema: Json = adapter.json_schema(schema_generator=Untitled)
        except PydanticUserError as error:
            raise DefinitionError(
                f"A parameter of the tool {label(function)} has no JSON schema. Live objects "
                f"belong in `deps`. {error.message.splitlines()[0]}"
            ) from error
        self._validate = adapter.validator.validate_json
        core = adapter.core_schema
        self.is_plain = core["type"] == "call" and not _runs_user_code(core["arguments_schema"])
        self.are_scalars = (
            all(each.annotation in (str, int, bool) for each in own) and self.is_plain
        )
        """Then the validated JSON is what the function takes."""
        self.description = _document(function, self.schema)

    def parse(self, args: Json) -> dict[str, Any]:
        if not isinstance(args, dict):
            raise ModelRetry(
                f"The arguments must be a JSON object, not: {clip(as_text(args), 200)}"
            )
        try:
            values: dict[str, Any] = self._validate(to_json(args))
        except ValidationError as error:
            raise ModelRetry(f"Invalid arguments. {problems(error)}") from None
        return values


def problems(error: ValidationError) -> str:
    places = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
    return "; ".join(f"{place}: {text}" if place else text for place, text in places)


class Untitled(GenerateJsonSchema):
    """Titles only repeat the names, and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _collector(own: list[inspect.Parameter]) -> Any:
    """A function with these parameters, which returns what it is given."""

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


def _document(function: Callable[..., Any], schema: Json) -> str:
    """Describe each parameter in the schema from the docstring, and give the rest of it."""
    doc = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
    for param in doc.params:
        if param.description and param.arg_name in schema["properties"]:
            schema["properties"][param.arg_name].setdefault("description", param.description)
    return (doc.description or "").strip()
