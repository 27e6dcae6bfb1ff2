"""Rewrites JSON schemas into forms that providers accept.

A call's arguments are still checked against the tool's original schema.
"""

from exagent.models import quirks
from exagent.values.messages import ToolSpec
from exagent.values.normalise import Json, as_text

MAPS = ("properties", "$defs", "definitions", "patternProperties")
CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def portable(spec: ToolSpec) -> tuple[str, Json]:
    """Return a description and a schema for the tool that every provider accepts.

    One refused schema would fail every request. Whatever has to be removed from the schema is added
    to the description, so that the model still reads it.
    """
    schema = {"type": "object", "properties": {}} | _with_items(spec.schema)
    if "$ref" in schema:
        schema = schema | _referred(schema, {"$ref": schema.pop("$ref")})
    moved = {key: schema.pop(key) for key in quirks.NOT_AT_THE_ROOT if key in schema}
    properties = dict(schema["properties"])
    for branch in (each for key in ("anyOf", "oneOf", "allOf") for each in moved.get(key, ())):
        for name, value in _referred(schema, branch).get("properties", {}).items():
            # Branches may disagree about a property, as they do about a discriminator.
            earlier = properties.setdefault(name, value)
            if earlier != value and name not in schema["properties"]:
                properties[name] = {"anyOf": [earlier, value]}
    if odd := [name for name in properties if not quirks.PROPERTY_NAME.fullmatch(name)]:
        moved["properties"] = {name: properties.pop(name) for name in odd}
        moved["required"] = required = schema.pop("required", [])
        schema["required"] = [name for name in required if name not in odd]
        schema.pop("additionalProperties", None)
    note = f"\n\nThe arguments must also fit this JSON schema: {as_text(moved)}" if moved else ""
    return (spec.description + note).lstrip(), schema | {"type": "object", "properties": properties}


def target_of(ref: str, root: Json) -> Json:
    """Return the schema that `ref` names in `root`, or else True, which accepts any value."""
    target = root if ref.startswith("#") else True
    for step in ref.split("/")[1:]:
        target = target.get(step, True) if isinstance(target, dict) else True
    return target


def _referred(root: Json, schema: Json) -> dict[str, Json]:
    """Return `schema`, or the definition in `root` that it refers to if it is a `$ref`."""
    if isinstance(schema, dict) and "$ref" in schema:
        schema = target_of(schema["$ref"], root)
    return schema if isinstance(schema, dict) else {}


def _with_items(schema: Json) -> Json:
    """Return a copy in which every array has `items`.

    OpenAI otherwise refuses the schema with 'array schema missing items'.
    """
    if isinstance(schema, list):
        return [*map(_with_items, schema)]
    if not isinstance(schema, dict):
        return schema
    copy = schema | {key: _with_items(schema[key]) for key in CHILDREN if key in schema}
    for key in MAPS:
        if key in schema:
            copy[key] = {name: _with_items(each) for name, each in schema[key].items()}
    if "array" in (kind if isinstance(kind := schema.get("type"), list) else [kind]):
        copy.setdefault("items", {})
    return copy


def strict(schema: Json) -> Json | None:
    """Return the schema in the form of OpenAI's strict mode, or None if it has no such form.

    Strict mode cannot express an object with arbitrary keys, a tuple or an untyped value.
    """
    try:
        return _closed(schema)
    except ValueError:
        return None


def _closed(schema: Json) -> Json:
    if "$ref" in schema and "$defs" not in schema:
        return {"$ref": schema["$ref"]}
    closed = {
        key: value for key, value in schema.items() if key not in ("default", "discriminator")
    }
    if "oneOf" in closed:
        closed["anyOf"] = closed.pop("oneOf")
    if not closed.keys() & {"type", "anyOf", "enum", "const"} or "prefixItems" in closed:
        raise ValueError("it takes any value, or is a tuple")
    for key in closed.keys() & {"properties", "$defs"}:
        closed[key] = {name: _closed(each) for name, each in closed[key].items()}
    if "anyOf" in closed:
        closed["anyOf"] = [*map(_closed, closed["anyOf"])]
    if closed.get("type") == "array":
        closed["items"] = _closed(closed.get("items", {}))
        closed.pop("uniqueItems", None)
    if closed.get("type") == "object":
        if "properties" not in closed:
            raise ValueError("its keys are free")
        closed |= {"additionalProperties": False, "required": list(closed["properties"])}
    return closed


def json_schema_format(schema: Json) -> dict[str, Json]:
    closed = strict(schema)
    return {"name": "output", "schema": closed or schema, "strict": closed is not None}
