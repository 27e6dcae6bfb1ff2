"""What the three wire formats share."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from exagent.models.model import CAPS
from exagent.values.files import File
from exagent.values.messages import Message, ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.normalise import Json, as_text

T = TypeVar("T")

EMPTY = "(empty)"
"""Providers refuse an empty text, even one that their own model sent."""
NEED_TOOLS = ("tool_choice", "parallel_tool_calls")
"""Settings that are refused in a request with no tools."""


class Assembler(Protocol):
    """Builds from a stream's events the reply that the same request would get without streaming."""

    def feed(self, event: Json) -> None: ...

    def reply(self, *, said_done: bool) -> Json | None:
        """None if the stream ended early."""


class Encodings(Generic[T]):
    """Encodes each message once, for as long as it lives, so that a request only joins bytes."""

    def __init__(self, encode: Callable[[Message], T]) -> None:
        self._encode = encode
        self._known: dict[int, tuple[T, object]] = {}

    def of(self, messages: Iterable[Message]) -> list[T]:
        known = self._known
        return [(known.get(id(message)) or self._add(message))[0] for message in messages]

    def _add(self, message: Message) -> tuple[T, object]:
        known, key = self._known, id(message)
        known[key] = entry = self._encode(message), weakref.ref(message, lambda _: known.pop(key))
        return entry


def items(values: Iterable[Json]) -> bytes:
    """As in a JSON array, without its brackets."""
    return as_text(list(values))[1:-1].encode()


def with_array(body: dict[str, Json], key: str, pieces: Iterable[bytes]) -> bytes:
    opening = f'{as_text(body)[:-1]},"{key}":['.encode()
    return b"%b%b]}" % (opening, b",".join(filter(None, pieces)))


def body_of(settings: Mapping[str, Any]) -> dict[str, Json]:
    """The SDKs' `extra_body` needs no wrapper here, but is understood."""
    merged = {**settings, **settings.get("extra_body", {})}
    return {key: value for key, value in merged.items() if key not in (*CAPS, "extra_body")}


def parts(message: UserMessage | ToolResult) -> list[str | File]:
    """Texts that are not blank, images and PDFs. There is at least one."""
    found: list[str | File] = []
    for part in message.parts:
        if isinstance(part, File) and part.is_text:
            part = f"{part}\n{part.data.decode('utf-8-sig')}"
        if isinstance(part, File) or part.strip():
            found.append(part)
    if isinstance(message, ToolResult) and message.status != "succeeded":
        first = found.pop(0) if found and isinstance(found[0], str) else ""
        found.insert(0, f"[{message.status}] {first}")
    return found or [EMPTY]


def data_url(file: File) -> str:
    return file.url or f"data:{file.media_type};base64,{file.base64}"


def legal(call: ToolCall) -> tuple[str, dict[str, Json]]:
    """Servers refuse a history that has an illegal name or broken arguments, even the model's."""
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unnamed"
    return name, call.args if isinstance(call.args, dict) else {}


def native_for(origin: str, response: ModelResponse) -> Json:
    """Reasoning goes back only to the model that it came from."""
    native = response.native
    return native["data"] if isinstance(native, dict) and native.get("to") == origin else None


def weave(layout: Json, response: ModelResponse) -> Iterator[tuple[Json, str | ToolCall | None]]:
    """A response's blocks in their order, each with the text or the call that belongs in it.

    A layout has the provider's own blocks, with the length of each text in place of it and nothing
    of the calls. So a text that a hook has changed cannot come back through it.
    """
    text, calls = response.content, iter(response.calls)
    texts = sum("length" in entry for entry in layout or ())
    if text.strip() and not texts:
        layout = list(layout or ())
        first_call = next((i for i, entry in enumerate(layout) if "call" in entry), len(layout))
        layout.insert(first_call, {"block": {}, "length": 0})
        texts = 1
    for entry in layout or ():
        if "length" in entry:
            length = entry["length"] if (texts := texts - 1) else len(text)
            piece, text = text[:length], text[length:]
            if piece.strip():
                yield entry["block"], piece
        elif "call" not in entry:
            yield entry["block"], None
        elif call := next(calls, None):
            yield entry["block"], call
    for call in calls:
        yield {}, call


def strict(schema: Json) -> Json | None:
    """The schema as OpenAI's strict mode wants it, or None if it has an object of free keys."""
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
