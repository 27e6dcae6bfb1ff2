"""Makes a form of a call's arguments and its tool's schema, and reads the changes back.

Only a field that was changed is read, so no value is altered by its trip through a browser.
"""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, Literal, TypeAlias

from attrs import frozen

from exagent import InvalidInput
from exagent.values.files import MARK
from exagent.values.normalise import Json, as_text
from exagent.values.patches import keys_left_out
from exagent.values.rendering import rendered
from exagent.values.text import safe
from exagent.values.typed_text import count, json_or_text
from exagent.web.pages.render import as_json, in_lines

Kind: TypeAlias = Literal["choice", "integer", "number", "line", "text", "json"]

MAX_FIELDS = 200
LINE = 80
_ABSENT: Any = object()


@frozen(kw_only=True)
class Field:
    """One argument, or one field of an argument that is an object."""

    path: tuple[str, ...]
    kind: Kind
    text: str
    """What it has at first."""
    description: str
    choices: dict[str, Json]
    takes_null: bool
    value: Json

    @property
    def label(self) -> str:
        return " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} ".join(self.path)

    def value_of(self, text: str) -> Json:
        if self.kind == "choice" and text in self.choices:
            return self.choices[text]
        if self.takes_null and not text.strip():
            return None
        if self.kind in ("line", "text"):
            return text.strip() if self.kind == "line" else text
        if self.kind == "integer":
            return count(text)
        if self.kind == "number":
            return _number(text.strip())
        # An edit is merged into the call, so what was deleted here would run all the same.
        if (
            lacking := next(keys_left_out(self.value, value := json_or_text(text)), None)
        ) is not None:
            raise InvalidInput(f"{lacking!r} cannot be removed or renamed. Deny the call instead")
        return value


def fields_of(args: Json, schema: Json) -> list[Field]:
    """A call that has too many fields for a form has none."""
    schema = schema or {}
    found = [*islice(_fields((), rendered(args), schema, schema), MAX_FIELDS + 1)]
    return found if len(found) <= MAX_FIELDS else []


def changes_in(form: Mapping[str, str], fields: list[Field]) -> dict[str, Json]:
    """What `approve` takes as `args`. The form names each field by its place."""
    changes: dict[str, Json] = {}
    for place, field in enumerate(fields):
        if (text := form.get(f"field-{place}", field.text).replace("\r\n", "\n")) == field.text:
            continue
        holder = changes
        for name in field.path[:-1]:
            holder = holder.setdefault(name, {})
        try:
            holder[field.path[-1]] = field.value_of(text)
        except InvalidInput as error:
            raise InvalidInput(f"{field.label}: {error}.") from None
    return changes


def _fields(path: tuple[str, ...], value: Json, schema: Json, root: Json) -> Iterator[Field]:
    forms = _alternatives(schema, root)
    objects = [each["properties"] for each in forms if "properties" in each]
    is_object = isinstance(value, dict) and MARK not in value
    if is_object and (len(objects) == 1 or not path):
        declared = objects[0] if len(objects) == 1 else {}
        for name in {**declared, **value}:
            yield from _fields((*path, name), value.get(name, _ABSENT), declared.get(name), root)
    elif path and (value is _ABSENT or MARK not in as_text([value])):  # A file has no field.
        yield _field(path, value, forms, _as_object(schema).get("description"))


def _field(path: tuple[str, ...], value: Json, forms: list[Json], described: Json) -> Field:
    takes_null = any(each.get("type") == "null" for each in forms)
    others = [each for each in forms if each.get("type") != "null"]
    types = {as_text(each.get("type")) for each in others}
    is_empty = value is _ABSENT or value is None
    text, choices = "" if is_empty else as_text(value), _choices(others)
    kind: Kind
    if choices and (is_empty or value in choices.values()):
        kind, text = "choice", safe(text)
        choices |= {"": None} if takes_null or is_empty else {}
    elif types in ({"integer"}, {"number"}, {"number", "string"}) and text.isprintable():
        kind = "integer" if types == {"integer"} else "number"
    elif types == {"string"} and in_lines(text) == text:
        is_line = len(text) <= LINE and text.isprintable() and text == text.strip()
        kind = "line" if is_line else "text"
    else:  # JSON can also hold a text's hidden characters, as escapes.
        kind, text = "json", "" if value is _ABSENT else in_lines(as_json(value))
    description = described or next((it["description"] for it in forms if "description" in it), "")
    return Field(
        path=path,
        kind=kind,
        text=text,
        description=as_text(description),
        choices=choices,
        takes_null=takes_null,
        value=value,
    )


def _choices(forms: list[Json]) -> dict[str, Json]:
    """The values by their labels, if they can all be listed and told apart."""
    values: list[Json] = []
    for each in forms:
        if not (listed := [True, False] if each.get("type") == "boolean" else each.get("enum")):
            return {}
        values += listed
    labelled = {" ".join(safe(as_text(each)).split()): each for each in values}
    return labelled if len(labelled) == len(values) and "" not in labelled else {}


def _alternatives(schema: Json, root: Json, depth: int = 0) -> list[Json]:
    """The plain schemas of which a value must fit one. A schema may refer to itself."""
    schema = _as_object(schema)
    if depth < 5 and isinstance(reference := schema.get("$ref"), str):
        named = _as_object(root.get("$defs")).get(reference.removeprefix("#/$defs/"))
        return _alternatives(named, root, depth + 1)
    if depth < 5 and (members := schema.get("anyOf") or schema.get("oneOf")):
        return [it for each in members for it in _alternatives(each, root, depth + 1)]
    if isinstance(types := schema.get("type"), list):
        return [schema | {"type": each} for each in types]
    return [schema]


def _as_object(schema: Json) -> dict[str, Json]:
    return schema if isinstance(schema, dict) else {}


def _number(text: str) -> Json:
    """One that a float would round stays text, which a `Decimal` is read from."""
    if not re.fullmatch(r"-?([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?", text):
        raise InvalidInput(f"{text!r} is not a number such as 12.50")
    if re.fullmatch(r"-?[1-9]\d{0,2}\.\d\d0", text):
        raise InvalidInput(f"{text!r} could mean thousands, so leave out the dot or the last zero")
    exact = Decimal(text.replace(",", ""))
    if "." not in text:
        return int(exact)
    return float(exact) if Decimal(repr(float(exact))) == exact else str(exact)
