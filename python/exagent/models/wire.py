"""What the three wire formats share."""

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
"""Providers refuse an empty text, even one that their own model sent."""
CACHE = {"type": "ephemeral"}
NEED_TOOLS = ("tool_choice", "parallel_tool_calls")
"""Settings that are refused in a request with no tools."""


class Encodings(Generic[K, T]):
    """Encodes each message or tool once, for as long as it lives. A request only joins them."""

    def __init__(self, encode: Callable[[K], T]) -> None:
        self._encode = encode
        self._known: dict[int, tuple[T, object]] = {}

    def of(self, items: Iterable[K]) -> list[T]:
        known = self._known
        return [(known.get(id(item)) or self._add(item))[0] for item in items]

    def _add(self, item: K) -> tuple[T, object]:
        known, key = self._known, id(item)
        known[key] = entry = self._encode(item), weakref.ref(item, lambda _: known.pop(key, None))
        return entry


_TOOLS = Encodings(portable)


def functions(request: ModelRequest, schema_key: str) -> list[dict[str, Json]]:
    """The request's tools, each with its schema under the API's name for that."""
    return [
        {"name": spec.name, "description": description, schema_key: schema}
        for spec, (description, schema) in zip(request.tools, _TOOLS.of(request.tools), strict=True)
    ]


def items(values: Iterable[Json]) -> bytes:
    """As in a JSON array, without its brackets."""
    return as_text(list(values))[1:-1].encode()


def with_array(body: dict[str, Json], key: str, pieces: Iterable[bytes]) -> bytes:
    opening = f'{as_text(body)[:-1]},"{key}":['.encode()
    return b"%b%b]}" % (opening, b",".join(filter(None, pieces)))


def body_of(settings: Mapping[str, Any]) -> dict[str, Json]:
    """The SDKs' `extra_body` needs no wrapper here, but is understood."""
    merged = {**settings, **(settings.get("extra_body") or {})}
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


def call_id(id: str, accepted: re.Pattern[str] = quirks.CALL_ID) -> str:
    """The id, or a short digest of it if it is another provider's and would be refused."""
    return id if accepted.fullmatch(id) else digest(id)[:9]


def is_unfinished(response: ModelResponse) -> bool:
    """Whether it has neither text nor a call, or breaks off inside its last call."""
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
