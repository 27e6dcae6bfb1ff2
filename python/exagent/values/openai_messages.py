"""Reads one message of OpenAI's Chat Completions."""

import base64
from collections.abc import Mapping
from typing import Any

from exagent.values.errors import InvalidInput
from exagent.values.files import File
from exagent.values.messages import Message, ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.text import clip

ROLES = "system, developer, user, assistant, tool or function"


def from_openai(message: Mapping[str, Any], *, is_first: bool) -> Message | None:
    """The instructions at the head of a history give None, since the agent has its own."""
    role = message.get("role")
    try:
        content = _content(message.get("content"))
        match role:
            case "system" | "developer":
                return None if is_first else UserMessage(content)
            case "user":
                return UserMessage(content)
            case "assistant" if isinstance(content, str):
                return ModelResponse(content or message.get("refusal") or "", _calls(message))
            case "assistant":
                raise InvalidInput("an assistant's message cannot have files.")
            case "tool" | "function":
                id, name = message.get("tool_call_id") or "", message.get("name") or ""
                return ToolResult(str(id), name, "succeeded", content)
            case _:
                raise InvalidInput(f"its role is {role!r}, and must be {ROLES}.")
    except KeyError as error:
        raise InvalidInput(f"a part of it lacks the field {error}.") from None
    except (AttributeError, TypeError):
        shown = clip(repr(message), 200)
        raise InvalidInput(f"it is not in the form of OpenAI's Chat Completions: {shown}") from None


def _calls(message: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    calls = [*(message.get("tool_calls") or ())]
    if older_form := message.get("function_call"):
        calls.append({"function": older_form})
    return tuple(map(_call, calls))


def _call(call: Mapping[str, Any]) -> ToolCall:
    id = str(call.get("id") or "")
    if custom := call.get("custom"):
        return ToolCall(custom["name"], {"input": custom["input"]}, id)
    return ToolCall(call["function"]["name"], call["function"].get("arguments"), id)


def _content(content: Any) -> Any:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [*map(_part, content if isinstance(content, list | tuple) else [content])]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part(part: Any) -> str | File:
    if isinstance(part, str):
        return part
    match kind := part["type"]:
        case "text" | "refusal":
            return str(part[kind])
        case "image_url":
            url = part[kind] if isinstance(part[kind], str) else part[kind]["url"]
            return _file(url, "") if url.startswith("data:") else _image_at(url)
        case "file" if part[kind].get("file_data"):
            return _file(part[kind]["file_data"], part[kind].get("filename") or "")
        case "file":
            return f"(A file that the provider keeps as {part[kind]['file_id']})"
        case _:
            raise InvalidInput(f"it has a part of type {kind!r}. Give texts, images and files.")


def _file(url: str, name: str) -> File:
    header, _, data = url.partition(",")
    try:
        content = base64.b64decode(data)
    except ValueError:
        raise InvalidInput("the data of a file in it is not base64.") from None
    return File(content, header.removeprefix("data:").partition(";")[0], name=name)


def _image_at(url: str) -> File:
    """The provider fetches it, and goes by what it gets, so any image's type will do."""
    return File.from_url(url, "image/jpeg")
