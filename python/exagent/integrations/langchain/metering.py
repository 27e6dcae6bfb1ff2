"""What a request may cost before it is sent, and what its reply says that it has cost."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from pydantic import BaseModel

from exagent import File, Usage

PDF = "application/pdf"
ENDINGS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
CUT = ("length", "max_tokens", "max_output_tokens")


def prompt_parts(input: LanguageModelInput, kwargs: Mapping[str, Any]) -> list[object]:
    """The tools and settings, and then each message without its id."""
    if isinstance(input, PromptValue):
        input = input.to_messages()
    messages = convert_to_messages([input] if isinstance(input, str) else input)
    settings = {k: _setting(v) for k, v in kwargs.items() if not k.startswith("ls_")}
    return [settings, *map(_part, messages)]


def _setting(value: Any) -> object:
    """A setting may be any object, whose text serves to count it by."""
    is_schema = isinstance(value, type) and issubclass(value, BaseModel)
    return str(value.model_json_schema() if is_schema else value)


def _part(message: BaseMessage) -> object:
    content = message.content
    blocks = content if isinstance(content, str) else [*map(_block, message.content_blocks)]
    calls = [getattr(message, name, None) for name in ("tool_calls", "invalid_tool_calls")]
    rest = [message.name, getattr(message, "tool_call_id", None), message.additional_kwargs]
    return [message.type, blocks, *filter(None, calls + rest)]


def _block(block: Any) -> object:
    """The bytes of a picture or of a link say nothing of its tokens, so a `File` stands for it."""
    kind, data = block["type"], block.get("base64")
    allowance: dict[str, Any]
    if kind == "image":
        allowance = {}
    elif kind in ("file", "audio", "video") and not data:
        allowance = {"tokens": File(b"", PDF, url="elsewhere").tokens}
    elif kind == "file" and block.get("mime_type") == PDF:
        allowance = {"tokens": File(base64.b64decode(data), PDF).tokens}
    else:
        return {name: value for name, value in block.items() if name != "id"}
    source = data or block.get("url") or block.get("file_id")
    return File(hashlib.sha256(str(source).encode()).digest(), "image/png", **allowance)


def usage_of(message: AIMessage) -> Usage | None:
    if not (usage := message.usage_metadata):
        return None
    details: Mapping[str, Any] = usage.get("input_token_details") or {}

    def count(ending: str) -> int:
        """OpenAI's package puts the name of a tier before these names."""
        return sum(tokens or 0 for name, tokens in details.items() if name.endswith(ending))

    for_an_hour = count("ephemeral_1h_input_tokens")
    written = max(count("cache_creation"), count("ephemeral_5m_input_tokens") + for_an_hour)
    return Usage(
        input_tokens=usage["input_tokens"],
        output_tokens=usage["output_tokens"],
        cached_tokens=count("cache_read"),
        cache_write_tokens=written,
        long_cache_write_tokens=for_an_hour,
    )


def is_cut(message: AIMessage) -> bool:
    metadata = message.response_metadata
    endings = [
        *map(metadata.get, ENDINGS),
        (metadata.get("incomplete_details") or {}).get("reason"),
    ]
    return any(str(each).lower() in CUT for each in endings)


def cut_reply_in(error: Any) -> AIMessage | None:
    """OpenAI's SDK raises when the cap cuts a structured reply, which has still been paid for."""
    if type(error).__name__ != "LengthFinishReasonError":
        return None
    text, used = error.completion.choices[0].message.content, error.completion.usage
    usage = used and {
        "input_tokens": used.prompt_tokens,
        "output_tokens": used.completion_tokens,
        "total_tokens": used.total_tokens,
    }
    return AIMessage(
        text or "", response_metadata={"finish_reason": "length"}, usage_metadata=usage
    )
