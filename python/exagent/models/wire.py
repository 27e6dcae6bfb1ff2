"""Encoding helpers shared by the Messages, Chat Completions and Responses adapters."""

import json
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from exagent._native import digest
from exagent.models import quirks
from exagent.models.model import CAPS
from exagent.models.schemas import portable
from exagent.values.files import File
from exagent.values.messages import ModelRequest, ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.normalise import Json, as_text

K = TypeVar("K")
T = TypeVar("T")

EMPTY = "(empty)"
"""The text sent in place of an empty one, which providers refuse even if their model wrote it."""
CACHE = {"type": "ephemeral"}
NEED_TOOLS = ("tool_choice", "parallel_tool_calls")
"""Settings that are refused in a request with no tools."""


class Encodings(Generic[K, T]):
    """A cache of the encoding of each message or tool, kept for as long as that object lives.

    Building a request then only joins the cached encodings.
    """

    def __init__(self, encode: Callable[[K], T]) -> None:
        self._encode = encode
        self._cache: dict[int, tuple[T, object]] = {}

    def of(self, items: Iterable[K]) -> list[T]:
        cache = self._cache
        return [(cache.get(id(item)) or self._add(item))[0] for item in items]

    def _add(self, item: K) -> tuple[T, object]:
        cache, key = self._cache, id(item)
        cache[key] = entry = self._encode(item), weakref.ref(item, lambda _: cache.pop(key, None))
        return entry


_TOOLS = Encodings(portable)


def functions(request: ModelRequest, schema_key: str) -> list[dict[str, Json]]:
    """Return the request's tools as dicts. `schema_key` is the API's name for a tool's schema."""
    return [
        {"name": spec.name, "description": description, schema_key: schema}
        for spec, (description, schema) in zip(request.tools, _TOOLS.of(request.tools), strict=True)
    ]


def items(values: Iterable[Json]) -> bytes:
    """Encode the values as a JSON array without its brackets."""
    return as_text(list(values))[1:-1].encode()


def with_array(body: dict[str, Json], key: str, pieces: Iterable[bytes]) -> bytes:
    opening = f'{as_text(body)[:-1]},"{key}":['.encode()
    return b"%b%b]}" % (opening, b",".join(filter(None, pieces)))


def body_of(settings: Mapping[str, Any]) -> dict[str, Json]:
    """Return the settings as fields of a request body, without the output cap.

    Unlike in the SDKs, no field needs to be in `extra_body`, but its contents are merged in.
    """
    merged = {**settings, **(settings.get("extra_body") or {})}
    return {key: value for key, value in merged.items() if key not in (*CAPS, "extra_body")}


def parts(message: UserMessage | ToolResult) -> list[str | File]:
    """Return the message's non-blank texts, images and PDFs. There is always at least one part."""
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
    """Return the call's name and arguments in a form that servers accept.

    Servers refuse a history with an illegal name or broken arguments, even if the model wrote them.
    """
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unnamed"
    return name, call.args if isinstance(call.args, dict) else {}


def call_id(id: str, accepted: re.Pattern[str] = quirks.CALL_ID) -> str:
    """Return the id if it matches `accepted`, and otherwise a short digest of it.

    An id that came from another provider may have a form that this provider refuses.
    """
    return id if accepted.fullmatch(id) else digest(id)[:9]


def is_unfinished(response: ModelResponse) -> bool:
    """Whether the response has neither text nor a call, or breaks off inside its last call."""
    if not response.calls:
        return not response.content.strip()
    return isinstance(args := response.calls[-1].args, str) and not is_whole_json(args)


def is_whole_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (RecursionError, ValueError):
        return False
    return True


def native_for(origin: str, response: ModelResponse) -> Json:
    """Return the response's provider data, such as reasoning, only if it came from `origin`."""
    native = response.native
    return native["data"] if isinstance(native, dict) and native.get("to") == origin else None


def weave(layout: Json, response: ModelResponse) -> Iterator[tuple[Json, str | ToolCall | None]]:
    """Yield a response's blocks in order, each with the text or the call that belongs in it.

    `layout` holds the provider's own blocks, but only the length of each text and only the position
    of each call. Both are filled in from `response`, so a text that a hook has replaced is never
    sent again.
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
