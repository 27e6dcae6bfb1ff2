"""The SDK passes on an MCP server's error as a result, though it may have come after a write."""

from contextvars import ContextVar
from typing import Any

from agents.mcp import MCPServer

REPORTED_ERRORS: ContextVar[list[str]] = ContextVar("reported_errors")
"""Where the errors that a server reports for the present call are collected."""


class WatchedServer:
    """Stands for a server, whose connection stays the user's to open and close."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def call_tool(self, *args: Any, **options: Any) -> Any:
        result = await self._server.call_tool(*args, **options)
        # The field has another name in each version of `mcp`, and only one on the wire.
        if result.model_dump(by_alias=True, exclude={"content"}).get("isError"):
            texts = (each.text for each in result.content if each.type == "text")
            REPORTED_ERRORS.get().append("\n".join(texts))
        return result
