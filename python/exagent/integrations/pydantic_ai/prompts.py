"""A request's prompt in parts, each with at least as many bytes as it will have tokens."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_core import to_json

from exagent import File, InvalidInput
from exagent.integrations.pydantic_ai.refusals import refusal

UNSENT: Any = {"__all__": {"timestamp", "metadata"}}
IMAGE_TOKENS = File(b"", "image/png", url="elsewhere").tokens
DOCUMENT_TOKENS = File(b"", "application/pdf", url="elsewhere").tokens
"""The allowances for files that only the provider sees."""


def prompt_of(params: ModelRequestParams) -> list[str]:
    """The instructions, tools and output schema, and then each message."""
    given = params.model_request_parameters
    tools = [
        (each.name, each.description, each.parameters_json_schema)
        + ((each.return_schema,) if each.include_return_schema else ())
        for each in (*given.function_tools, *given.output_tools)
    ]
    instructions = [each.content for each in given.instruction_parts or ()]
    output = given.output_object, given.prompted_output_template
    # A tool that has just been revealed was not in the provider's last count.
    first = [instructions, tools, output, sorted(given.revealed_tool_names)]
    return [_text(first), *(_with_allowances(_text(m.parts, UNSENT)) for m in params.messages)]


def _text(value: object, exclude: Any = None) -> str:
    encoded = to_json(value, exclude=exclude, exclude_none=True, bytes_mode="base64", fallback=str)
    return encoded.decode()


def _with_allowances(text: str) -> str:
    """A file's tokens have little to do with its bytes, so spaces stand in for them."""
    if '"binary"' not in text and '-url"' not in text and '"uploaded-file"' not in text:
        return text
    parts = json.loads(text)
    tokens = sum(_take_files(parts))
    return json.dumps(parts, ensure_ascii=False) + " " * tokens


def _take_files(value: Any) -> Iterator[int]:
    """Remove the bytes of each image or PDF, and give the tokens of every file that has none."""
    match value:
        case {"kind": "binary", "data": str(data), "media_type": str(media_type)}:
            try:
                yield File(base64.urlsafe_b64decode(data), media_type).tokens
            except (InvalidInput, ValueError):
                return  # Sound and video are counted by their bytes.
            del value["data"]
        case {"kind": "image-url", "url": _}:
            yield IMAGE_TOKENS
        case {"kind": "document-url", "url": _} | {"kind": "uploaded-file", "file_id": _}:
            yield DOCUMENT_TOKENS
        case {"kind": "audio-url" | "video-url", "url": _}:
            raise refusal("sound or video by URL", "Its length is unknown. Give its bytes.")
        case dict() | list():
            for each in value.values() if isinstance(value, dict) else value:
                yield from _take_files(each)
        case _:
            pass
