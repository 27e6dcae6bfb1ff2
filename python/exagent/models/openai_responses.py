"""OpenAI's Responses API. Every request carries the whole history, and nothing is stored there."""

from collections.abc import Iterator
from functools import cached_property

from exagent.models import quirks, schemas, wire
from exagent.models.failures import ProviderError
from exagent.models.http_model import HttpModel
from exagent.models.metering import Metered, openai_usage
from exagent.models.openai_chat import OPENAI
from exagent.values.files import PDF, File
from exagent.values.messages import (
    Emit,
    Finish,
    Message,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.normalise import Json, as_text

INCOMPLETE: dict[str, Finish] = {
    "max_output_tokens": "length",
    "max_tokens": "length",
    "content_filter": "filter",
}


class OpenAIResponses(HttpModel):
    """A model served through OpenAI's Responses API."""

    sdk, client_class, path, service = "openai", "AsyncOpenAI", "/responses", OPENAI
    if_no_endpoint = 'For Chat Completions, name the model "openai-chat:<name>" or use OpenAIChat.'

    def encode(self, request: ModelRequest, *, stream: bool) -> bytes:
        body = _settings(wire.body_of({"store": False} | self.settings_with(request.settings)))
        body |= {"model": self.name, "stream": stream}
        if not self.has(quirks.NO_ENCRYPTED_REASONING):
            body["include"] = sorted({*body.get("include", ()), "reasoning.encrypted_content"})
        if request.instructions:
            body["instructions"] = request.instructions
        if request.max_tokens is not None:
            body["max_output_tokens"] = request.max_tokens
        functions = [
            {"type": "function", **each, "strict": False}  # Strict would require every argument.
            for each in wire.functions(request, "parameters")
        ]
        if tools := [*functions, *body.pop("tools", ())]:
            body["tools"] = tools
        else:
            body = {key: value for key, value in body.items() if key not in wire.NEED_TOOLS}
        if request.must_call and not self.has(quirks.NEVER_FORCED_TO_CALL):
            body.setdefault("tool_choice", "required")
        if request.output_schema:
            format = {"type": "json_schema", **schemas.json_schema_format(request.output_schema)}
            body["text"] = {**body.get("text", {}), "format": format}
        if self.vendor == "openrouter" and self.has(quirks.CACHES_ONLY_IF_ASKED):
            body.setdefault("cache_control", wire.CACHE)
        return wire.with_array(body, "input", self._encodings.of(request.messages))

    def decode(self, reply: Json) -> ModelResponse:
        if error := reply.get("error"):
            raise ProviderError(error, has_begun=bool(reply.get("output")))
        finish: Finish | None = "stop"
        if (status := reply.get("status")) not in (None, "completed", "complete", "done"):
            reason = (reply.get("incomplete_details") or {}).get("reason")
            if (finish := INCOMPLETE.get(reason or "")) is None:
                raise ProviderError(f"The response is {status} ({reason}).", has_begun=True)
        texts, calls = [], []
        thoughts: list[str] = []
        layout: list[Json] = []
        for item in reply["output"]:
            parts = item.get("content") or ()
            if item["type"] == "message":
                if any(part["type"] == "refusal" for part in parts):
                    finish = "filter"
                texts.append("".join(p.get("text") or p.get("refusal") or "" for p in parts))
                block = {key: item[key] for key in ("id", "phase") if item.get(key)}
                layout.append({"block": block, "length": len(texts[-1])})
            elif item["type"] == "function_call":
                calls.append(ToolCall(item["name"], item["arguments"], item.get("call_id") or ""))
                layout.append({"block": {"id": item["id"]} if item.get("id") else {}, "call": True})
            else:  # This is reasoning, or the work of a server-side tool.
                if item["type"] == "reasoning":
                    thoughts += (part["text"] for part in (*(item.get("summary") or ()), *parts))
                layout.append({"block": item})
        is_plain = all(
            entry.keys() & {"length", "call"} and "phase" not in entry["block"] for entry in layout
        )
        native = None if is_plain else {"to": self.origin, "data": layout}
        text, thinking = "".join(texts), "\n\n".join(thoughts)
        return ModelResponse(text, tuple(calls), finish or "stop", thinking=thinking, native=native)

    def meter(self, reply: Json) -> Metered:
        return openai_usage(reply)

    def assembler(self, emit: Emit | None) -> "ResponsesStream":
        return ResponsesStream(emit)

    @cached_property
    def _encodings(self) -> wire.Encodings[Message, bytes]:
        return wire.Encodings(lambda message: wire.items(self._items(message)))

    def _items(self, message: Message) -> Iterator[Json]:
        match message:
            case UserMessage():
                yield {"role": "user", "content": _content(wire.parts(message))}
            case ToolResult(call_id):
                id, output = wire.call_id(call_id), _content(wire.parts(message))
                yield {"type": "function_call_output", "call_id": id, "output": output}
            case ModelResponse() if not (message.content.strip() or message.calls):
                # Send a placeholder alone: the API refuses reasoning with nothing after it.
                yield _assistant_message({}, wire.EMPTY)
            case ModelResponse():
                for block, filling in wire.weave(wire.native_for(self.origin, message), message):
                    if isinstance(filling, ToolCall):
                        name, args = wire.legal(filling)
                        id = wire.call_id(filling.id)
                        call = {"call_id": id, "name": name, "arguments": as_text(args)}
                        yield {"type": "function_call", **block, **call}
                    elif filling is not None:
                        yield _assistant_message(block, filling)
                    elif _stands_alone(block):
                        yield block


class ResponsesStream:
    """An `Assembler` that builds a Responses API reply from the events of its stream."""

    def __init__(self, emit: Emit | None) -> None:
        self._emit = emit
        self._items: list[Json] = []
        self._tools: list[str] = []
        self._has_begun = self.has_ended = False
        self._reply: Json = None

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta" if self._emit:
                self._emit.text(event["delta"])
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" if (
                self._emit
            ):
                self._emit.thinking(event["delta"])
            case "response.function_call_arguments.delta" if self._emit and self._tools:
                self._emit.arguments(len(self._tools) - 1, self._tools[-1], event["delta"])
            case "response.output_item.added":
                self._has_begun = True
                if event["item"]["type"] == "function_call":
                    self._tools.append(event["item"]["name"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" | "response.done":
                self._reply, self.has_ended = event["response"], True
                self._reply.setdefault("status", event["type"].removeprefix("response."))
                self._reply["output"] = self._reply.get("output") or self._items
            case "error" | "response.error" | None:
                raise ProviderError(event.get("error") or event, has_begun=self._has_begun)
            case _:
                pass

    def reply(self, *, said_done: bool) -> Json | None:
        return self._reply


def _settings(body: dict[str, Json]) -> dict[str, Json]:
    """Translate Chat Completions settings to this API's, so that the same settings serve both."""
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {"verbosity": verbosity, **body.get("text", {})}
    if format := body.pop("response_format", None):
        flat = {"type": format["type"], **format.get("json_schema", {})}
        body["text"] = {"format": flat, **body.get("text", {})}
    if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
        body["tool_choice"] = {"type": "function", "name": choice["function"]["name"]}
    return body


def _stands_alone(block: Json) -> bool:
    """Whether the block can be sent back without the provider having stored it.

    A reasoning block that has only its id would be refused as not found.
    """
    return block["type"] != "reasoning" or bool(
        block.get("encrypted_content") or block.get("content")
    )


def _assistant_message(block: Json, text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        **block,
        "content": [part],
    }


def _content(parts: list[str | File]) -> Json:
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else [*map(_part, parts)]


def _part(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.media_type != PDF:
        return {"type": "input_image", "image_url": wire.data_url(part), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    name = part.name or "document.pdf"
    return {"type": "input_file", "filename": name, "file_data": wire.data_url(part)}
