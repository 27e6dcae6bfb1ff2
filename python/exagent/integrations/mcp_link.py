"""A connection to an MCP server, which is made again when it has broken."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import httpx2
from mcp import Client, ClientSession, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from exagent.integrations.mcp import MCP
from exagent.values.errors import ToolsUnavailable

PATIENCE_SECONDS = 60
"""For starting a server and listing its tools."""
MAX_TOOLS = 10_000
MAX_EVENT_BYTES = 64 << 20


class _Connection:
    """The SDK's client must be entered and left by one task, so it has a task of its own."""

    def __init__(self, config: MCP) -> None:
        self.session: asyncio.Future[ClientSession] = asyncio.get_running_loop().create_future()
        self.closing = asyncio.Event()
        self.task = asyncio.create_task(self._hold(config))

    async def _hold(self, config: MCP) -> None:
        try:
            async with _client(config) as client:
                self.session.set_result(client.session)
                await self.closing.wait()
        except BaseException as error:
            if not self.session.done():
                self.session.set_exception(ConnectionError(describe(error)))
                self.session.exception()  # Nobody may be waiting any more.
            if not isinstance(error, Exception):
                raise

    def close(self) -> None:
        self.closing.set()
        if not self.session.done():
            self.task.cancel()


class Link:
    def __init__(self, config: MCP) -> None:
        self._config = config
        self._current: _Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def listing(self) -> tuple[ClientSession, list[types.Tool]]:
        """A session that has just answered. Listing changes nothing, so it may be asked twice."""
        while True:
            was_open = self._current is not None and self._current.session.done()
            connection = self._connection()
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    session = await asyncio.shield(connection.session)
                    return session, await _list(session)
            except Exception as error:
                connection.close()
                self._current = None if self._current is connection else self._current
                if not was_open:
                    raise ToolsUnavailable(
                        f"The MCP server {self._config.label} cannot be used: {describe(error)}"
                    ) from None

    async def close(self) -> None:
        if self._current:
            self._current.close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _connection(self) -> _Connection:
        if self._current is None:
            self._current = _Connection(self._config)
            self._tasks.add(self._current.task)
            self._current.task.add_done_callback(self._tasks.discard)
        return self._current


def describe(error: BaseException) -> str:
    """An HTTP error's own text has the whole URL, which may hold a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, httpx2.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return str(error) or type(error).__name__


@asynccontextmanager
async def _client(config: MCP) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        if isinstance(config.server, str):
            timeout = httpx2.Timeout(PATIENCE_SECONDS, read=None)  # A call has its own.
            http = httpx2.AsyncClient(headers=config.headers, timeout=timeout)
            transport = streamable_http_client(
                config.server,
                http_client=await stack.enter_async_context(http),
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )
        else:
            command, *args = config.server
            env, cwd = dict(config.env or {}), os.fspath(config.cwd) if config.cwd else None
            parameters = StdioServerParameters(command=command, args=args, env=env, cwd=cwd)
            # A notebook's `sys.stderr` is no file that a process could write to.
            transport = stdio_client(parameters, sys.__stderr__ or sys.stderr)
        # A write that happened must not become an error for the shape of its result.
        client = Client(transport, cache=None, validate_tool_results=False)
        yield await stack.enter_async_context(client)


async def _list(session: ClientSession) -> list[types.Tool]:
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
