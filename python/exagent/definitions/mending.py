"""Repairs a model's malformed arguments and answers, where only one meaning is possible."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from exagent.models.schemas import target_of
from exagent.values.digits import Written, digits_in, read_number, with_digits
from exagent.values.normalise import Json, normalise

KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    Written: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ANYTHING: dict[str, Json] = {}
DECIMAL = "exagent:decimal"
"""A key that marks the schema of a `Decimal`, in the copy of a schema that guides `mend`."""
REASONING = re.compile(r"\s*<(think|thinking|reasoning)>.*?(</\1>\s*|\Z)", re.S)
FENCED = re.compile(r"\s*```\w*[ \t\r]*\n(.*)```\s*", re.S)
OPENING = re.compile(r"""\{\s*["}]|\[\s*[-\d"{\[\]]""")
"""Matches the start of a JSON object or array, but not the brackets in prose."""
LEAD_IN = re.compile(r"(\A|[:.,!?\n]|```\w*)[\s*`]*\Z")
GOES_ON = re.compile(r"[ \t`]*[a-z,]")
"""Matches the text after a JSON value if that value is only a part of a sentence."""


def mend(root: Json, value: Json) -> Json:
    """Fix two common mistakes of models in `value`, guided by the schema `root`.

    A string is parsed as JSON where the schema takes no string, and `null` is dropped from an
    optional property that cannot be null. A `Written` number that is to be a `Decimal` becomes its
    text. If nothing needs fixing, the same object is returned.
    """
    if type(value) is dict and _is_as_declared(value, root.get("properties", ANYTHING)):
        return value
    mended = _mend(value, [root], root)
    try:
        return value if mended is value else normalise(mended)
    except ValueError:  # With its strings parsed, the value nests too deeply.
        return value


def fields_in(schema: Json) -> set[str]:
    """The names of the properties in a JSON schema, at any depth."""
    if isinstance(schema, dict):
        return {*(schema.get("properties") or ())} | fields_in([*schema.values()])
    return set().union(*map(fields_in, schema)) if isinstance(schema, list) else set()


def unknown_fields(root: Json, value: Json, schemas: list[Json] | None = None) -> Iterator[str]:
    """The paths of the keys in `value` that the schema does not name, and validation would drop."""
    options = [each for schema in schemas or [root] for each in _options(schema, root, ())]
    options = [each for each in options if _takes(each, value)]
    for index, item in enumerate(value if type(value) is list and options else ()):
        yield from (
            f"{index}.{path}" for path in unknown_fields(root, item, _of_item(options, index))
        )
    for key, item in value.items() if type(value) is dict and options else ():
        if any(key in each.get("properties", ()) or _is_open(each) for each in options):
            inner = unknown_fields(root, item, _of_property(options, key))
            yield from (f"{key}.{path}" for path in inner)
        else:
            yield key


def without_reasoning(text: str) -> str:
    """Remove the reasoning that some servers leave in tags before the answer."""
    return text[reasoning.end() :] if (reasoning := REASONING.match(text)) else text


def json_in(text: str) -> Json:
    """Return an answer's one JSON value: the whole text, or what a sentence or a fence introduces.

    Raises `ValueError` if there is no such value, or a broken one, or more than one.
    """
    with suppress(ValueError):
        return _loads(fenced[1] if (fenced := FENCED.fullmatch(text)) else text)
    text = text.rpartition("</think>")[2]  # The opening tag may have been part of the prompt.
    if (opening := OPENING.search(text)) is None:
        return _loads(text)
    start = opening.start()
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    is_led_to = LEAD_IN.search(text[max(0, start - 200) : start])
    if not is_led_to or GOES_ON.match(text, end) or OPENING.search(text, end):
        raise ValueError("it is only mentioned, or is not the only one")
    return _loads(text[start:end])


def _is_as_declared(value: dict[str, Json], properties: dict[str, Json]) -> bool:
    """Whether all arguments are scalars of the declared types. This is the usual, fast case."""
    for key, item in value.items():
        declared, kind = properties.get(key), type(item)
        if (
            kind in (list, dict)
            or type(declared) is not dict
            or declared.get("type") != KINDS[kind]
        ):
            return False
    return True


def _mend(value: Json, schemas: list[Json], root: Json) -> Json:
    """Fix one part of a value. `schemas` are all the schemas that might apply to that part."""
    if type(value) not in (str, list, dict, Written):
        return value
    found = (option for schema in schemas for option in _options(schema, root, ()))
    # Remove duplicates, which a recursive schema produces.
    options = list({id(option): option for option in found}.values())
    if type(value) is Written:
        return value.text if any(DECIMAL in option for option in options) else value
    if type(value) is str:
        if any(_takes(option, value) for option in options):
            return value
        try:
            read = _loads(value)
        except ValueError:
            return value
        fits = any(_takes(option, read) for option in options)
        return _mend(read, options, root) if fits else value
    options = [option for option in options if _takes(option, value)]
    if not options:
        return value
    if type(value) is list:
        items = [_mend(item, _of_item(options, index), root) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    mended, has_changed = {}, False
    for key, item in value.items():
        if item is None and _means_default(key, options, root):
            has_changed = True
        else:
            mended[key] = _mend(item, _of_property(options, key), root)
            has_changed |= mended[key] is not item
    return mended if has_changed else value


def _options(schema: Json, root: Json, seen: tuple[str, ...]) -> Iterator[dict[str, Json]]:
    """Yield the alternatives of a schema, with references and combinators resolved.

    A schema that is not understood is taken to accept anything.
    """
    if not isinstance(schema, dict):
        yield from [ANYTHING] if schema else []
    elif (ref := schema.get("$ref")) and ref not in seen:
        yield from _options(target_of(ref, root), root, (*seen, ref))
    elif "type" not in schema and (keys := schema.keys() & {"anyOf", "oneOf", "allOf"}):
        for branch in (each for key in sorted(keys) for each in schema[key]):
            yield from _options(branch, root, seen)
    else:
        yield schema


def _takes(option: dict[str, Json], value: Json) -> bool:
    """Whether the schema `option` accepts some value of the same JSON type as `value`."""
    kinds = option.get("type")
    if kinds is None:
        listed = [option["const"]] if "const" in option else option.get("enum", [value])
        kinds = [KINDS[type(each)] for each in listed]
    kinds, kind = [kinds] if type(kinds) is str else kinds, KINDS[type(value)]
    if kind == "null" and option.get("nullable"):
        return True
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _is_open(option: dict[str, Json]) -> bool:
    """Whether the schema of an object has a use for keys that it does not name."""
    return not option.get("properties") or any(
        map(option.get, ("additionalProperties", "patternProperties"))
    )


def _of_item(options: list[Json], index: int) -> list[Json]:
    tuples = ((each.get("prefixItems", ()), each.get("items", True)) for each in options)
    return [first[index] if index < len(first) else rest for first, rest in tuples]


def _of_property(options: list[Json], key: str) -> list[Json]:
    declared = [each["properties"][key] for each in options if key in each.get("properties", ())]
    if any("patternProperties" in each for each in options):
        return declared or [True]  # It is not worth finding out which pattern applies.
    return declared or [each.get("additionalProperties", True) for each in options]


def _means_default(key: str, options: list[Json], root: Json) -> bool:
    declaring = [each for each in options if key in each.get("properties", ())]
    if not declaring or any(key in each.get("required", ()) for each in declaring):
        return False
    schemas = _of_property(declaring, key)
    return not any(_takes(each, None) for schema in schemas for each in _options(schema, root, ()))


def _loads(text: str) -> Json:
    """Parse JSON, allowing the unescaped line breaks that models leave in strings."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON")

    try:
        value = json.loads(text, strict=False, parse_constant=refuse, parse_float=read_number)
        return with_digits(normalise(value), digits_in(value))
    except RecursionError:
        raise ValueError("it nests too deeply") from None
