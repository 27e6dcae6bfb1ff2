"""Lists an MCP server's tools, so that one malformed tool does not make the others unusable."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import ClientSession, types

from exagent.values.normalise import Json

MAX_TOOLS = 10_000
TEXTS = ("name", "title", "description")
HINTS = ("readOnlyHint", "idempotentHint")


async def list_tools(session: ClientSession) -> list[types.Tool]:
    tools, page = [], None
    for _ in range(MAX_TOOLS):
        found = await session.list_tools(params=page)
        tools += found.tools
        if len(tools) > MAX_TOOLS:
            break
        if not found.next_cursor:
            return tools
        page = types.PaginatedRequestParams(cursor=found.next_cursor)
    raise ValueError(f"it has more than {MAX_TOOLS} tools")


async def tidy_listing(message: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
    """Reduce each listed tool to the fields that exagent reads. This is middleware for the SDK.

    Without it, the SDK would refuse a whole listing because of one malformed field.
    """
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    named = (each for each in result["tools"] if type(_as_dict(each).get("name")) is str)
    return result | {"tools": [*map(_tidy, named)]}


def _tidy(tool: dict[str, Json]) -> Json:
    hints = _as_dict(tool.get("annotations"))
    return {
        **{key: tool[key] for key in TEXTS if type(tool.get(key)) is str},
        "annotations": {hint: hints.get(hint) is True for hint in HINTS},
        "inputSchema": _input_schema(_as_dict(tool.get("inputSchema"))) | {"type": "object"},
    }


def _input_schema(given: dict[str, Json]) -> dict[str, Json]:
    schema = {key: each for key, each in given.items() if each is not None}
    if schema.get("properties") == []:  # That is how PHP writes an empty object.
        del schema["properties"]
    properties, required = schema.get("properties", {}), schema.get("required", [])
    passes_the_sdk = (
        type(properties) is dict
        and all(type(each) in (dict, bool) for each in properties.values())
        and type(required) is list
        and all(type(name) is str for name in required)
        and type(schema.get("$schema", "")) is str
    )
    # The SDK does not check inside `allOf`. Our own check then rejects only this tool.
    return schema if passes_the_sdk else {"allOf": [schema]}


def _as_dict(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}
