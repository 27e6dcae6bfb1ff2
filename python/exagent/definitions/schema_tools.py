"""`Tool.from_schema`: a tool whose arguments a JSON schema describes, in place of type hints."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from exagent._native import canonical
from exagent.definitions.arguments import Arguments, as_object
from exagent.definitions.schemas import SchemaCheck
from exagent.definitions.signatures import Signature, label
from exagent.definitions.tool_options import Options
from exagent.definitions.tools import FunctionTool
from exagent.definitions.typed_values import Declared
from exagent.values.errors import DefinitionError
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelRetry
from exagent.values.type_notes import Types

OPENERS = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
"""With any of these, a schema may allow arguments that its own `properties` lack."""


class SchemaTool(FunctionTool[..., Any]):
    """A tool that is as any other, but for where its schema comes from."""

    def __init__(self, function: Callable[..., Any], schema: Json, options: Options) -> None:
        if not callable(function):
            raise DefinitionError("Tool.from_schema takes a function first, and then its schema.")
        if not (isinstance(schema, Mapping) and schema.get("type", "object") == "object"):
            raise DefinitionError(
                f"The schema of {options.get('name', label(function))} must be that of an object, "
                f'as in {{"type": "object", "properties": {{...}}}}, not {clip(repr(schema), 80)}.'
            )
        if "properties" not in schema and schema.keys() & {
            "parameters",
            "input_schema",
            "function",
        }:
            raise DefinitionError("Give Tool.from_schema the schema of the parameters alone.")
        self._schema = {"type": "object", "properties": {}} | normalise(schema)
        super().__init__(function, **options)
        self.is_bare = False

    def _read(self, function: Callable[..., Any]) -> Arguments:
        return SchemaArguments(function, self._schema)


class SchemaArguments(Arguments):
    """Arguments that stay JSON. A name that the schema lacks is refused unless it allows others."""

    def __init__(self, function: Callable[..., Any], schema: Json) -> None:
        signature, self._check = Signature(function), SchemaCheck(schema)
        self.schema = self.guide = schema
        self.names, self.bound = [*schema["properties"]], signature.bound
        self.description = schema.get("description") or inspect.getdoc(function) or ""
        self.is_plain, self.are_scalars, self.takes_bytes = True, False, False
        self._aliases = {}

        contexts = [each.name for each in signature.parameters if signature.is_context(each)]
        self.takes_context, self._reserved = bool(contexts), {*contexts, *self.bound}
        if taken := self._reserved.intersection(self.names):
            raise DefinitionError(
                f"The schema of {label(function)} has {min(taken)!r}, which no model may give."
            )
        own = {"args" if p.kind is p.VAR_KEYWORD else p.name for p in signature.parameters}
        if "args" not in own and (unused := {*self.names} - own):
            raise DefinitionError(f"{label(function)} does not take {min(unused)!r} of its schema.")
        self._is_open = any(schema.get(keyword, False) is not False for keyword in OPENERS)
        if self._is_open:  # Any of the function's own parameters would be open to the model.
            self._reserved |= own - {*self.names}
            self.names.append("*")  # So that only a function with `**arguments` gets the others.
        self._defaults = {
            name: field["default"]
            for name, field in schema["properties"].items()
            if isinstance(field, dict) and "default" in field
        }

    def parse(
        self, args: Json, types: Types = None, declared: Declared | None = None
    ) -> dict[str, Any]:
        args = as_object(args)
        unknown = args.keys() & self._reserved if self._is_open else args.keys() - {*self.names}
        if unknown:
            raise ModelRetry(f"Invalid arguments. There is no argument {min(unknown)!r}.")
        # A default need not fit its own schema, and is given back when a stored call is rebuilt.
        given = {
            k: v for k, v in args.items() if canonical(v) != canonical(self._defaults.get(k, [v]))
        }
        if (problems := self._check.problems(args)) and self._check.problems(given):
            raise ModelRetry(f"Invalid arguments. {problems}")
        values: dict[str, Any] = copy_json(self._defaults | args)
        return values
