"""The JSON form of what users read. The command line's `--json` and the web API both give it."""

from collections.abc import Sequence
from typing import Any

import attrs

from exagent.values.files import File
from exagent.values.fleet import Attention
from exagent.values.normalise import Json, normalise
from exagent.values.runs import NodeInfo

PROPERTIES = ("role", "tokens", "created_at", "expires_at", "max_usd")


def rendered(value: Any) -> Json:
    """Convert a value to JSON, with those of the `PROPERTIES` that it has.

    An item that needs attention gets the fields of its request among its own.
    """
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [rendered(item) for item in value]
    if isinstance(value, dict):
        return {key: rendered(item) for key, item in value.items()}
    if not attrs.has(type(value)) or isinstance(value, File):
        return normalise(value)
    if isinstance(value, NodeInfo) and value.is_screened:
        value = attrs.evolve(value, output=None, evidence=None, messages=())
    names = [field.name for field in attrs.fields(type(value))]
    names += [name for name in PROPERTIES if hasattr(value, name)]
    fields = {name.lstrip("_"): rendered(getattr(value, name)) for name in names}
    request = fields.pop("request") if isinstance(value, Attention) else None
    return fields | (request or {})
