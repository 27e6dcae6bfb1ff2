"""Requests and replies in the Chat Completions format."""

import re

from exagent.values.budget import Usage
from exagent.values.messages import (
    Finish,
    Message,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.normalise import Json, as_text, clip
from exagent.values.signals import ModelUnavailable

FINISH: dict[str, Finish] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "filter",
    "error": "dropped",
    "abort": "dropped",
    "insufficient_system_resource": "dropped",
}
NEW_CAP_HOSTS = (".openai.com", ".azure.com")
"""These refuse `max_tokens` for reasoning models. Some other servers know no other name."""


def request(model: str, request: ModelRequest, host: str) -> Json:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    body = {**request.settings, "model": model}
    body["messages"] = [*system, *map(_message, request.messages)]
    body.pop("max_tokens", None)
    if request.max_tokens is not None:
        new = "max_completion_tokens" in body or host.endswith(NEW_CAP_HOSTS)
        body["max_completion_tokens" if new else "max_tokens"] = request.max_tokens
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in request.tools
        ]
    return body


def response(reply: Json) -> ModelResponse:
    try:
        choice = reply["choices"][0]
        message = choice["message"]
        refusal = message.get("refusal")
        return ModelResponse(
            content=refusal or _text(message.get("content")),
            calls=tuple(map(_call, message.get("tool_calls") or ())),
            finish="filter" if refusal else FINISH.get(choice.get("finish_reason"), "stop"),
            usage=_usage(reply.get("usage") or {}),
        )
    except (AttributeError, LookupError, TypeError):
        shown = clip(as_text(reply), 500)
        raise ModelUnavailable(f"The reply is not a chat completion: {shown}", sent=True) from None


def _message(message: Message) -> Json:
    match message:
        case UserMessage(content):
            return {"role": "user", "content": content}
        case ToolResult(call_id, _, status, content):
            text = as_text(content) if status == "succeeded" else f"[{status}] {content}"
            return {"role": "tool", "tool_call_id": call_id, "content": text}
        case ModelResponse(content, calls) if calls:
            wired = [*map(_wire_call, calls)]
            return {"role": "assistant", "content": content or None, "tool_calls": wired}
        case ModelResponse(content):
            return {"role": "assistant", "content": content if content.strip() else "(empty)"}


def _wire_call(call: ToolCall) -> Json:
    """Servers refuse a history that has an illegal name or broken arguments, even the model's."""
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unnamed"
    arguments = as_text(call.args) if isinstance(call.args, dict) else "{}"
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _text(content: Json) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return as_text(content or "")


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
        cached_tokens=details.get("cached_tokens") or 0,
        cache_write_tokens=details.get("cache_write_tokens") or 0,
    )
