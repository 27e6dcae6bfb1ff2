"""A connection to an MCP server, which reconnects after it has broken."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import httpx2
from mcp import Client, ClientSession, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from exagent.integrations.mcp.config import ServerConfig
from exagent.integrations.mcp.listing import list_tools, tidy_listing
from exagent.values.errors import ToolsUnavailable, first_of

PATIENCE_SECONDS = 60
"""The timeout for starting a server and listing its tools."""
MAX_EVENT_BYTES = 64 << 20
REFUSING_STATUSES = (401, 403, 429)
"""The statuses with which a server or its gateway says that it did not carry out a request."""
REFUSED = 4000
"""The JSON-RPC error code that stands for a refusing status. It is outside the reserved range."""


class HttpRefusal(ToolsUnavailable):
    """The error for a listing of tools that was answered with one of the `REFUSING_STATUSES`."""


class _Connection:
    """One SDK client and its session.

    The client is held by a task of its own, because the same task must enter and leave it.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.session: asyncio.Future[ClientSession] = asyncio.get_running_loop().create_future()
        self.closing = asyncio.Event()
        self.users = 0
        self.task = asyncio.create_task(self._hold(config))

    async def _hold(self, config: ServerConfig) -> None:
        try:
            async with _client(config) as client:
                self.session.set_result(client.session)
                await self.closing.wait()
        except BaseException as error:
            if not self.session.done():
                why = error if isinstance(error, Exception) else ConnectionError(describe(error))
                self.session.set_exception(why)
                # Mark the exception as retrieved, because there may be no waiter left.
                self.session.exception()
            if not isinstance(error, Exception):
                raise

    def close(self) -> None:
        self.closing.set()
        if not self.session.done():
            self.task.cancel()


class ServerConnection:
    """A connection to one MCP server, which is opened on first use and again after it breaks."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._current: _Connection | None = None
        self._open: set[_Connection] = set()

    @asynccontextmanager
    async def listing(self) -> AsyncIterator[tuple[ClientSession, list[types.Tool]]]:
        """Yield a working session and the tools that it has just listed.

        The session stays open until the caller leaves the block. Listing has no side effects, so if
        it fails on an existing connection it is retried on a new one.
        """
        while True:
            was_open = self._current is not None and self._current.session.done()
            with self._connection() as connection:
                try:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        session = await asyncio.shield(connection.session)
                        tools = await list_tools(session)
                except Exception as error:
                    self._current = None if self._current is connection else self._current
                    if was_open:
                        continue
                    kind = HttpRefusal if is_refusal(error) else ToolsUnavailable
                    why = describe(error)
                    raise kind(
                        f"The MCP server {self._config.label} cannot be used: {why}"
                    ) from None
                yield session, tools
                return

    async def close(self) -> None:
        for connection in self._open:
            connection.close()
        if self._open:
            await asyncio.wait([connection.task for connection in self._open])

    @contextmanager
    def _connection(self) -> Iterator[_Connection]:
        """Yield the current connection, and open one if there is none.

        A connection that has been replaced is closed only when the last call on it has ended.
        """
        if (connection := self._current) is None:
            self._current = connection = new = _Connection(self._config)
            self._open.add(new)
            new.task.add_done_callback(lambda _: self._open.discard(new))
        connection.users += 1
        try:
            yield connection
        finally:
            connection.users -= 1
            if not connection.users and connection is not self._current:
                connection.close()


class _HttpClient(httpx2.AsyncClient):
    """An HTTP client that turns the `REFUSING_STATUSES` into JSON-RPC errors.

    The SDK would otherwise hide the status of an HTTP error.
    """

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if request.method != "POST" or response.status_code not in REFUSING_STATUSES:
            return response
        await response.aclose()
        wait = response.headers.get("retry-after", "")
        advice = f", try again in {wait} s" if wait.isdecimal() else ""
        error = {
            "code": REFUSED,
            "message": f"HTTP {response.status_code} {response.reason_phrase}{advice}",
        }
        body = {"jsonrpc": "2.0", "id": None, "error": error}
        return httpx2.Response(response.status_code, json=body, request=request)


def is_refusal(error: BaseException) -> bool:
    cause = first_of(error)
    return isinstance(cause, MCPError) and cause.code == REFUSED and cause.message[:6] == "HTTP 4"


def describe(error: BaseException) -> str:
    """Return an error's text, or only the status of an HTTP error, whose URL may hold a secret."""
    if isinstance(error := first_of(error), httpx2.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return str(error) or type(error).__name__


@asynccontextmanager
async def _client(config: ServerConfig) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        if isinstance(config.server, str):
            timeout = httpx2.Timeout(PATIENCE_SECONDS, read=None)  # Each call has its own timeout.
            http = _HttpClient(headers=config.headers, timeout=timeout)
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
            # In a notebook, `sys.stderr` is not a real file that a subprocess could write to.
            transport = stdio_client(parameters, sys.__stderr__ or sys.stderr)
        # Results are not validated, so that a completed write cannot fail for its result's shape.
        client = Client(
            transport, cache=None, validate_tool_results=False, middleware=[tidy_listing]
        )
        yield await stack.enter_async_context(client)
