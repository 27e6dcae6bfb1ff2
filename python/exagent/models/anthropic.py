"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, Unpack

from exagent.core.types.policy import DEFAULT_CAP
from exagent.models import quirks, schemas, wire
from exagent.models.failures import ProviderError
from exagent.models.http_model import HttpModel
from exagent.models.metering import Metered, anthropic_usage, context_tokens
from exagent.models.model import Service
from exagent.models.sdk_model import ModelOptions
from exagent.values.digits import read_number
from exagent.values.files import PDF, File
from exagent.values.messages import (
    CONTEXT_TOKENS,
    Emit,
    Finish,
    Message,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.normalise import Json
from exagent.values.tool_outcomes import ModelError

FINISH: dict[str, Finish] = {
    "end_turn": "stop",
    "tool_use": "stop",
    "stop_sequence": "stop",
    "pause_turn": "pause",
    "compaction": "pause",
    "max_tokens": "length",
    "refusal": "filter",
}
LEAST_THINKING = 1024


class Anthropic(HttpModel):
    """A model served through Anthropic's Messages API.

    With `cache`, each request reuses the previous request's prefix, at a tenth of the price.
    """

    sdk, client_class, path = "anthropic", "AsyncAnthropic", "/v1/messages"
    service = Service("anthropic", "ANTHROPIC", "https://api.anthropic.com")
    key_header = ("x-api-key", "")
    overhead_tokens = 1024
    """Anthropic adds a prompt of its own, which explains the tools to the model."""

    def __init__(self, name: str, *, cache: bool = True, **options: Unpack[ModelOptions]) -> None:
        if url := options.get("base_url"):  # The SDK adds the version itself.
            options["base_url"] = url.strip().rstrip("/").removesuffix("/v1")
        super().__init__(name, **options)
        self._cache = cache

    def default_cap(self, settings: Mapping[str, Any]) -> int:
        """Return the default cap plus the thinking budget, because thinking counts as output."""
        thinking = self.settings_with(settings).get("thinking") or {}
        return DEFAULT_CAP + int(thinking.get("budget_tokens", 0))

    def streams(self, request: ModelRequest) -> bool:
        return super().streams(request) or self._cap(request) > quirks.LONGEST_UNSTREAMED

    def encode(self, request: ModelRequest, *, stream: bool) -> bytes:
        cap = self._cap(request)
        body = _settings(wire.body_of(self.settings_with(request.settings)), cap)
        body |= {"model": self.name, "max_tokens": cap, "stream": stream}
        if self._cache:
            body.setdefault("cache_control", wire.CACHE)
        if request.instructions.strip():
            # A separate cache breakpoint here lets other runs reuse the tools and instructions.
            marked = {"cache_control": body["cache_control"]} if self._cache else {}
            body["system"] = [{"type": "text", "text": request.instructions, **marked}]
        functions = wire.functions(request, "input_schema")
        # `must_call` is not forced: thinking forbids that, and newer models refuse it outright.
        if tools := [*functions, *body.pop("tools", ())]:
            body["tools"] = tools
        else:
            body.pop("tool_choice", None)
        if request.output_schema:
            from anthropic import transform_schema

            # `transform_schema` would force a dict with arbitrary keys to be empty.
            if schemas.strict(request.output_schema) is None:
                raise ModelError(
                    "Anthropic's own format has no dict, tuple or Any: use output_mode='tool'."
                )
            format = {"type": "json_schema", "schema": transform_schema(request.output_schema)}
            body["output_config"] = {**body.get("output_config", {}), "format": format}
        turns = (
            b'{"role":"%b","content":[%b]}' % (role, b",".join([blocks for _, blocks in turn]))
            for role, turn in groupby(self._encodings.of(request.messages), itemgetter(0))
        )
        return wire.with_array(body, "messages", turns)

    def decode(self, reply: Json) -> ModelResponse:
        if error := reply.get("error"):
            raise ProviderError(error)
        texts, thoughts, calls, layout = [], [], [], []
        for block in reply["content"]:
            if block["type"] == "text":
                texts.append(block["text"])
                cited = {"citations": block["citations"]} if block.get("citations") else {}
                layout.append({"block": cited, "length": len(block["text"])})
            elif block["type"] == "tool_use":
                calls.append(ToolCall(block["name"], block["input"], block["id"]))
                layout.append({"block": {}, "call": True})
            else:  # This is thinking, signed or redacted, or the work of a server-side tool.
                thoughts += [block["thinking"]] if block.get("thinking") else []
                layout.append({"block": block})
        if (finish := FINISH.get(reason := reply["stop_reason"])) is None:
            raise ProviderError(f"The response stopped with {reason}.", has_begun=True)
        if finish == "filter" and not texts:
            texts = [(reply.get("stop_details") or {}).get("explanation") or ""]
        is_plain = not any(entry["block"] for entry in layout)
        native: Json = None if is_plain else {"to": self.origin, "data": layout}
        if counted := context_tokens(reply):
            native = {"to": self.origin, "data": layout, CONTEXT_TOKENS: counted}
        text, thinking = "".join(texts), "\n\n".join(thoughts)
        return ModelResponse(text, tuple(calls), finish, thinking=thinking, native=native)

    def meter(self, reply: Json) -> Metered:
        return anthropic_usage(reply)

    def assembler(self, emit: Emit | None) -> "MessageStream":
        return MessageStream(emit)

    def _cap(self, request: ModelRequest) -> int:
        settings = request.settings
        return request.max_tokens or self.output_cap(settings) or self.default_cap(settings)

    @cached_property
    def _encodings(self) -> wire.Encodings[Message, tuple[bytes, bytes]]:
        return wire.Encodings(
            lambda message: (
                b"assistant" if isinstance(message, ModelResponse) else b"user",
                wire.items(self._blocks(message)),
            )
        )

    def _blocks(self, message: Message) -> Iterator[Json]:
        match message:
            case UserMessage():
                yield from map(_part, wire.parts(message))
            case ToolResult(call_id, _, status):
                content = [*map(_part, wire.parts(message))]
                id = wire.call_id(call_id)
                result = {"type": "tool_result", "tool_use_id": id, "content": content}
                yield result if status == "succeeded" else result | {"is_error": True}
            case ModelResponse():
                layout = wire.native_for(self.origin, message)
                for block, filling in wire.weave(layout, message):
                    if isinstance(filling, ToolCall):
                        name, args = wire.legal(filling)
                        yield {
                            "type": "tool_use",
                            "id": wire.call_id(filling.id),
                            "name": name,
                            "input": args,
                        }
                    elif filling is not None:
                        yield {"type": "text", "text": filling, **block}
                    else:
                        yield block
                is_paused = layout and message.finish == "pause"
                if not (message.content.strip() or message.calls or is_paused):
                    yield _part(wire.EMPTY)


class MessageStream:
    """An `Assembler` that builds a Messages API reply from the events of its stream."""

    def __init__(self, emit: Emit | None) -> None:
        self._emit = emit
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._calls: dict[int, int] = {}
        self.has_ended = False

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._take(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = block = event["content_block"]
                if block["type"] == "tool_use":
                    self._calls[event["index"]] = len(self._calls)
                elif block.get("text") and self._emit:
                    self._emit.text(block["text"])
            case "content_block_stop" if event.get("incomplete"):
                # Drop the incomplete block, because a later block may reuse its index.
                del self._blocks[index := event["index"]]
                for key in [key for key in self._pieces if key[0] == index]:
                    del self._pieces[key]
            case "message_start":
                self._message = event["message"]
            case "message_delta":  # The usage holds running totals, and may omit some counts.
                counts = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                self._message |= event["delta"]
                self._message["usage"] = (self._message.get("usage") or {}) | counts
            case "message_stop":
                self.has_ended = True
            case "error" | None:
                raise ProviderError(event.get("error") or event, has_begun=bool(self._blocks))
            case _:
                pass

    def reply(self, *, said_done: bool) -> Json | None:
        if not (self.has_ended or (said_done and self._message.get("stop_reason"))):
            return None
        for (index, field), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif text:
                # A `tool_use` block keeps its arguments as text. They are parsed later, where the
                # model can be told if they are broken.
                is_whole = block["type"] != "tool_use" and wire.is_whole_json(text)
                block["input"] = json.loads(text, parse_float=read_number) if is_whole else text
        return self._message | {"content": list(self._blocks.values())}

    def _take(self, index: int, delta: Json) -> None:
        if delta.get("type") == "compaction_delta":
            self._blocks[index] |= {key: delta[key] for key in delta.keys() - {"type"}}
            return
        if "citation" in delta:
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        for field in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
            self._pieces[index, field].append(text := delta[field])
            if self._emit is None or not text:
                continue
            if field == "text":
                self._emit.text(text)
            elif field == "thinking":
                self._emit.thinking(text)
            elif field == "partial_json" and index in self._calls:
                self._emit.arguments(self._calls[index], self._blocks[index]["name"], text)


def _settings(body: dict[str, Json], cap: int) -> dict[str, Json]:
    """Translate OpenAI-style settings to Anthropic's, so that they also work for a fallback."""
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if effort := body.pop("reasoning_effort", None):
        effort = "low" if effort in ("none", "minimal") else effort
        body["output_config"] = {"effort": effort, **body.get("output_config", {})}
    if isinstance(choice := body.get("tool_choice"), str):
        body["tool_choice"] = {"type": "any" if choice == "required" else choice}
    elif choice and choice["type"] == "function":
        body["tool_choice"] = {"type": "tool", "name": choice.get("function", choice)["name"]}
    choice = body.get("tool_choice") or {"type": "auto"}
    if body.pop("parallel_tool_calls", True) is False and choice["type"] != "none":
        body["tool_choice"] = choice | {"disable_parallel_tool_use": True}
    # The run's budget may have lowered the cap, and the thinking budget must stay below it.
    if (body.get("thinking") or {}).get("budget_tokens", 0) >= cap:
        less = {**body["thinking"], "budget_tokens": cap // 2}
        body["thinking"] = less if cap // 2 >= LEAST_THINKING else {"type": "disabled"}
    return body


def _part(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    inline = {"type": "base64", "media_type": part.media_type, "data": part.base64}
    source = {"type": "url", "url": part.url} if part.url else inline
    return {"type": "document" if part.media_type == PDF else "image", "source": source}
