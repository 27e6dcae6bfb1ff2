"""The Chat Completions API: OpenAI's, and that of Gemini, Ollama, vLLM, OpenRouter and others."""

from collections.abc import Iterator
from functools import cached_property
from typing import Unpack
from urllib.parse import urlsplit

from exagent.models import wire
from exagent.models.chat_stream import THINKING, ChatStream, split_content
from exagent.models.failures import inner_failure
from exagent.models.http_model import HttpModel, ModelOptions
from exagent.models.model import Service
from exagent.values.budget import Usage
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
from exagent.values.signals import ModelError, ModelUnavailable

OPENAI = Service("openai", "OPENAI", "https://api.openai.com/v1")
FINISH: dict[str, Finish] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "filter",
    "safety": "filter",
}
BROKEN = ("error", "abort", "insufficient_system_resource", "function_call_filter", "malformed")
NEW_CAP_HOSTS = (".openai.com", ".azure.com")
"""These refuse `max_tokens` for reasoning models. Some other servers know no other name."""
SENT_BACK = ("reasoning_details", "reasoning_content", "reasoning", "extra_content")
UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""What Gemini wants on a call that another model made."""


class OpenAIChat(HttpModel):
    sdk, client_class, path = "openai", "AsyncOpenAI", "/chat/completions"

    def __init__(
        self, name: str, *, service: Service = OPENAI, **options: Unpack[ModelOptions]
    ) -> None:
        self.service = service
        super().__init__(name, **options)

    def encode(self, request: ModelRequest, *, stream: bool) -> bytes:
        settings, host = self.settings_with(request.settings), urlsplit(self.url).hostname or ""
        body = wire.body_of(settings) | {"model": self.name}
        if request.max_tokens is not None:
            new = "max_completion_tokens" in settings or host.endswith(NEW_CAP_HOSTS)
            body["max_completion_tokens" if new else "max_tokens"] = request.max_tokens
        functions = [
            {"name": each.name, "description": each.description, "parameters": each.schema}
            for each in request.tools
        ]
        tools = [*({"type": "function", "function": f} for f in functions), *body.pop("tools", ())]
        if tools:
            body["tools"] = tools
        else:
            body = {k: v for k, v in body.items() if k not in wire.NEED_TOOLS}
        if request.must_call and "deepseek" not in self.name.lower():  # It refuses while thinking.
            body.setdefault("tool_choice", "required")
        if request.output_schema:
            format = wire.json_schema_format(request.output_schema)
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        if stream:
            body["stream"] = True
            if not host.endswith(".mistral.ai"):  # It refuses this, and reports usage unasked.
                body.setdefault("stream_options", {"include_usage": True})
        system = [{"role": "system", "content": text}] if (text := request.instructions) else []
        return wire.with_array(body, "messages", [wire.items(system), *self._history(request)])

    def decode(self, reply: Json) -> ModelResponse:
        if error := reply.get("error"):
            raise inner_failure(error, has_begun=bool(reply.get("choices")))
        choice = reply["choices"][0]
        reason = (choice.get("finish_reason") or "").lower()
        if choice.get("error") or reason.startswith(BROKEN):
            why = as_text(choice.get("error") or reason)
            raise ModelUnavailable(f"The provider broke the response off: {why}", sent=True)
        finish = FINISH.get(reason.partition(":")[0], "stop")
        message = choice["message"] if finish == "stop" else choice.get("message") or {}
        calls, refusal = message.get("tool_calls") or (), message.get("refusal")
        text, thinking = split_content(message.get("content"))
        return ModelResponse(
            content=refusal or text,
            calls=tuple(map(_call, calls)),
            finish="filter" if refusal else finish,
            usage=_usage(reply.get("usage") or {}),
            thinking=thinking or next(filter(None, map(message.get, THINKING)), ""),
            native=self._native(message, thinking),
        )

    def assembler(self, emit: Emit | None) -> ChatStream:
        return ChatStream(emit)

    def _native(self, message: Json, thinking: str) -> Json:
        fields = {name: message[name] for name in SENT_BACK if message.get(name)}
        if "reasoning_details" in fields:  # OpenRouter's `reasoning` only repeats these.
            fields.pop("reasoning", None)
        signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
        data = {"fields": fields, "calls": signatures, "thinking": thinking}
        return {"to": self.origin, "data": data} if fields or thinking or any(signatures) else None

    def _history(self, request: ModelRequest) -> Iterator[bytes]:
        """A tool message holds only text, so its files follow the last result of its turn."""
        files: list[bytes] = []
        for is_result, encoded, attached in self._encodings.of(request.messages):
            if files and not is_result:
                yield from files
                files = []
            yield encoded
            if attached:
                files.append(attached)
        yield from files

    @cached_property
    def _encodings(self) -> wire.Encodings[tuple[bool, bytes, bytes]]:
        return wire.Encodings(self._message)

    def _message(self, message: Message) -> tuple[bool, bytes, bytes]:
        match message:
            case UserMessage():
                return False, wire.items([_user(wire.parts(message))]), b""
            case ModelResponse():
                return False, wire.items([self._assistant(message)]), b""
            case ToolResult(call_id):
                parts = wire.parts(message)
                text, files = "\n".join(map(str, parts)), [p for p in parts if type(p) is File]
                result = {"role": "tool", "tool_call_id": call_id, "content": text}
                attached = [_user([f"The files of call {call_id}:", *files])] if files else []
                return True, wire.items([result]), wire.items(attached)

    def _assistant(self, response: ModelResponse) -> Json:
        native = wire.native_for(self.origin, response) or {}
        text = response.content if response.content.strip() else None
        content: Json = text or (None if response.calls else wire.EMPTY)
        if thinking := native.get("thinking"):  # Mistral's, which is a part of the content.
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            content = [thought, {"type": "text", "text": content}] if content else [thought]
        message = {"role": "assistant", "content": content, **native.get("fields", {})}
        signatures = dict(enumerate(native.get("calls", ())))
        if "gemini" in self.name.lower() and not (signatures.get(0) or native.get("fields")):
            signatures[0] = UNSIGNED
        for index, call in enumerate(response.calls):
            name, args = wire.legal(call)
            function = {"name": name, "arguments": as_text(args)}
            signed = {"extra_content": signatures[index]} if signatures.get(index) else {}
            wired = {"id": call.id, "type": "function", "function": function, **signed}
            message.setdefault("tool_calls", []).append(wired)
        return message


def _user(parts: list[str | File]) -> Json:
    is_text = len(parts) == 1 and isinstance(parts[0], str)
    return {"role": "user", "content": parts[0] if is_text else [*map(_part, parts)]}


def _part(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.media_type != PDF:
        return {"type": "image_url", "image_url": {"url": wire.data_url(part)}}
    if part.url:
        raise ModelError("Chat Completions takes a PDF as bytes, not as a URL. Give the bytes.")
    file = {"filename": part.name or "document.pdf", "file_data": wire.data_url(part)}
    return {"type": "file", "file": file}


def _call(call: Json) -> ToolCall:
    function = call["function"]
    return ToolCall(function.get("name") or "", function.get("arguments"), call.get("id") or "")


def _usage(usage: Json) -> Usage | None:
    input, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not input or output is None:  # Some servers report zeros when they did not count.
        return None
    details = usage.get("prompt_tokens_details") or {}
    return Usage(
        input_tokens=input,
        # Some count reasoning in the total only.
        output_tokens=max(output, (usage.get("total_tokens") or 0) - input),
        cached_tokens=details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        cache_write_tokens=details.get("cache_write_tokens") or 0,
    )
