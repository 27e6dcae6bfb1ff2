"""The Chat Completions API: OpenAI's, and that of Gemini, Ollama, vLLM, OpenRouter and others."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Unpack

from exagent.models import quirks, schemas, wire
from exagent.models.chat_stream import (
    THINKING,
    ChatStream,
    finish_reason,
    split_content,
    split_tagged,
)
from exagent.models.failures import ProviderError
from exagent.models.http_model import HttpModel
from exagent.models.metering import Metered, openai_usage
from exagent.models.model import Service
from exagent.models.sdk_model import ModelOptions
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
from exagent.values.tool_outcomes import ModelError

OPENAI = Service("openai", "OPENAI", "https://api.openai.com/v1")
FINISH: dict[str, Finish] = {
    **dict.fromkeys(["length", "max_tokens"], "length"),
    **dict.fromkeys(quirks.FILTERED, "filter"),
}
SENT_BACK = ("reasoning_details", "reasoning_content", "reasoning", "extra_content")
NO_REASONING = "(not recorded)"
AFTER_RESULTS = wire.items([{"role": "assistant", "content": "I have the results."}])
"""A filler message for Mistral, which refuses a user's message straight after a tool's result."""


class OpenAIChat(HttpModel):
    """A model served through the Chat Completions API, by OpenAI or a compatible server."""

    sdk, client_class, path = "openai", "AsyncOpenAI", "/chat/completions"

    def __init__(
        self, name: str, *, service: Service = OPENAI, **options: Unpack[ModelOptions]
    ) -> None:
        self.service = service
        super().__init__(name, **options)

    def encode(self, request: ModelRequest, *, stream: bool) -> bytes:
        settings = self.settings_with(request.settings)
        body = wire.body_of(settings) | {"model": self.name}
        if request.max_tokens is not None:
            new = "max_completion_tokens" in settings or self.has(quirks.NEW_NAME_FOR_CAP)
            body["max_completion_tokens" if new else "max_tokens"] = request.max_tokens
        functions = wire.functions(request, "parameters")
        tools = [*({"type": "function", "function": f} for f in functions), *body.pop("tools", ())]
        if tools:
            body["tools"] = tools
        else:
            body = {k: v for k, v in body.items() if k not in wire.NEED_TOOLS}
        if request.must_call and not self.has(quirks.NEVER_FORCED_TO_CALL):
            body.setdefault("tool_choice", "required")
        if request.output_schema:
            format = schemas.json_schema_format(request.output_schema)
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        if stream:
            body["stream"] = True
            if not self.has(quirks.NO_STREAM_OPTIONS):
                body.setdefault("stream_options", {"include_usage": True})
        if self.vendor == "openrouter" and self.has(quirks.CACHES_ONLY_IF_ASKED):
            body.setdefault("cache_control", wire.CACHE)
        system = [{"role": "system", "content": text}] if (text := request.instructions) else []
        return wire.with_array(body, "messages", [wire.items(system), *self._history(request)])

    def decode(self, reply: Json) -> ModelResponse:
        if error := reply.get("error"):
            raise ProviderError(error, has_begun=bool(reply.get("choices")))
        choice = reply["choices"][0]
        reason = finish_reason(choice)
        if choice.get("error") or reason.startswith(quirks.BROKEN_OFF):
            raise ProviderError(choice.get("error") or f"It stopped with {reason}.", has_begun=True)
        finish = FINISH.get(reason.partition(":")[0], "stop")
        message = choice["message"] if finish == "stop" else choice.get("message") or {}
        calls, refusal = message.get("tool_calls") or (), message.get("refusal")
        text, thinking = split_content(message.get("content"))
        text, tagged = split_tagged(text)
        return ModelResponse(
            content=refusal or text,
            calls=tuple(map(_call, calls)),
            finish="filter" if refusal else finish,
            thinking=thinking or next(filter(None, map(message.get, THINKING)), tagged),
            native=self._native(message, thinking, tagged),
        )

    def meter(self, reply: Json) -> Metered:
        return openai_usage(reply)

    def assembler(self, emit: Emit | None) -> ChatStream:
        return ChatStream(emit)

    def _native(self, message: Json, thinking: str, tagged: str) -> Json:
        fields = {name: message[name] for name in SENT_BACK if message.get(name)}
        if "reasoning_details" in fields:  # OpenRouter's `reasoning` only repeats the details.
            fields.pop("reasoning", None)
        signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
        data = {"fields": fields, "calls": signatures, "thinking": thinking, "tagged": tagged}
        has_any = fields or thinking or tagged or any(signatures)
        return {"to": self.origin, "data": data} if has_any else None

    def _history(self, request: ModelRequest) -> Iterator[bytes]:
        """Yield the encoded messages of the request.

        A tool message can hold only text, so a result's files go in a separate user message. That
        message follows the turn's last result, or for Mistral precedes the turn's calls.
        """
        is_mistral = self.has(quirks.MISTRAL_HISTORY)
        encodings, last_role = self._encodings.of(request.messages), ""
        for role, encoded in _with_files(encodings, are_before=is_mistral):
            if is_mistral and (last_role, role) == ("tool", "user"):
                yield AFTER_RESULTS
            yield encoded
            last_role = role

    @cached_property
    def _encodings(self) -> wire.Encodings[Message, tuple[str, bytes, bytes]]:
        return wire.Encodings(lambda message: (message.role, *self._message(message)))

    def _message(self, message: Message) -> tuple[bytes, bytes]:
        """Return the encoded message, and a user message for any files that it cannot hold."""
        match message:
            case UserMessage():
                return wire.items([_user(wire.parts(message))]), b""
            case ModelResponse():
                return wire.items([self._assistant(message)]), b""
            case ToolResult():
                id, parts = self._id(message.call_id), wire.parts(message)
                text, files = "\n".join(map(str, parts)), [p for p in parts if type(p) is File]
                result = {"role": "tool", "tool_call_id": id, "content": text}
                attached = (
                    [_user([f"The files in the result of call {id}:", *files])] if files else []
                )
                return wire.items([result]), wire.items(attached)

    def _id(self, id: str) -> str:
        return wire.call_id(id, self._accepted_ids)

    @cached_property
    def _accepted_ids(self) -> re.Pattern[str]:
        return quirks.MISTRAL_CALL_ID if self.has(quirks.MISTRAL_HISTORY) else quirks.CHAT_CALL_ID

    def _assistant(self, response: ModelResponse) -> Json:
        native = wire.native_for(self.origin, response) or {}
        text = response.content if response.content.strip() else None
        content: Json = text or (None if response.calls else wire.EMPTY)
        if tagged := native.get("tagged"):
            content = f"<think>{tagged}</think>{text or ''}"
        if thinking := native.get("thinking"):  # Mistral takes its thinking as a content part.
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            content = [thought, {"type": "text", "text": content}] if content else [thought]
        message = {"role": "assistant", "content": content, **native.get("fields", {})}
        signatures = dict(enumerate(native.get("calls", ())))
        if self.has(quirks.SIGNED_CALLS) and not (signatures.get(0) or native.get("fields")):
            signatures[0] = quirks.UNSIGNED
        if response.calls and not native and self.has(quirks.REASONING_WITH_EVERY_CALL):
            message["reasoning_content"] = NO_REASONING
        for index, call in enumerate(response.calls):
            name, args = wire.legal(call)
            function = {"name": name, "arguments": as_text(args)}
            signed = {"extra_content": signatures[index]} if signatures.get(index) else {}
            wired = {"id": self._id(call.id), "type": "function", "function": function, **signed}
            message.setdefault("tool_calls", []).append(wired)
        return message


def _with_files(
    encodings: list[tuple[str, bytes, bytes]], *, are_before: bool
) -> list[tuple[str, bytes]]:
    """Return each message's role and encoding, with each turn's files before or after that turn."""
    messages: list[tuple[str, bytes]] = []
    files: list[tuple[str, bytes]] = []
    turn_start = 0
    for role, encoded, attached in [*encodings, ("end", b"", b"")]:
        if role != "tool":
            if files:
                place = turn_start if are_before else len(messages)
                messages[place:place], files = files, []
            turn_start = len(messages)
        messages.append((role, encoded))
        if attached:
            files.append(("user", attached))
    return messages[:-1]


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
