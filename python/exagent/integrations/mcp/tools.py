"""Wraps an MCP server's tools as exagent tools: names them, checks arguments and makes calls."""

import asyncio
import base64
import json
import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import httpx2
from mcp import ClientSession, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from exagent._native import digest
from exagent.core import ToolPolicy
from exagent.core.types.policy import fingerprints, last_wait_ms
from exagent.definitions.arguments import as_object
from exagent.definitions.context import Context
from exagent.definitions.mending import mend
from exagent.definitions.schemas import SchemaCheck
from exagent.definitions.tool_options import legal
from exagent.definitions.tool_protocols import Tool
from exagent.integrations.mcp.config import ServerConfig
from exagent.integrations.mcp.connection import HttpRefusal, ServerConnection, describe, is_refusal
from exagent.values.errors import DefinitionError, InvalidInput, ToolsUnavailable
from exagent.values.files import File
from exagent.values.messages import Effect, ToolSpec
from exagent.values.normalise import Json, as_text, normalise
from exagent.values.text import clip, without_credentials
from exagent.values.tool_outcomes import ModelRetry, Outdated, Reported, ToolFailed
from exagent.values.type_notes import Types

MAY_HAVE_ACTED = (
    "An error does not prove that nothing happened. If this tool only reads, say so with "
    "MCP(effects={{{name!r}: 'read'}}). If its errors mean that it did nothing, use trust_errors."
)
REJECTIONS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
"""These codes prove nothing either: the SDKs also give them to errors that a tool has raised."""
RECONNECT_SECONDS = (0.1, 0.2)
KEY = "exagent/idempotency-key"

logger = logging.getLogger("exagent")


class Server:
    """The `Toolbox` of one MCP server, which offers the server's current tools as `RemoteTool`s."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self._server = config, ServerConnection(config)

    async def tools(self, taken: Collection[str]) -> list["RemoteTool"]:
        async with self._server.listing() as (_, listed):
            config = self._config
        wanted = {each.name: each for each in listed if config.matches(each.name, config.include)}
        # Refuse a glob that matches nothing: a typo in `approval` would let a write run unapproved.
        globs = {*config.approval, *config.include, *config.repeatable, *config.trust_errors}
        for glob in globs - {"*"}:
            if not any(config.matches(each.name, [glob]) for each in listed):
                available = clip(", ".join(each.name for each in listed), 500)
                raise DefinitionError(f"{glob!r} matches no tool of {config.label}: {available}.")
        names, tools = set(taken), []
        # Tools with legal names go first, so they keep them in whatever order they are listed.
        for remote in sorted(wanted, key=lambda name: (legal(name) != name, name)):
            name = legal(config.prefix + remote)
            if name in names or len(name) > 64:
                name = f"{name[:55]}_{digest([config.prefix, remote, name in taken])[:8]}"
            while name in names:
                name = f"{name[:55]}_{digest(name)[:8]}"
            try:
                tools.append(RemoteTool(config, self._server, wanted[remote], name))
            except (InvalidInput, DefinitionError) as error:
                logger.warning("The tool %r of %s is left out: %s", remote, config.label, error)
            names.add(name)
        return tools

    async def close(self) -> None:
        await self._server.close()


class RemoteTool(Tool):
    """A `Tool` that calls one tool of an MCP server."""

    is_remote = True
    """A server may go on with a call that is cancelled, so a call that is no read never is."""

    def __init__(
        self, config: ServerConfig, server: ServerConnection, listed: types.Tool, name: str
    ) -> None:
        self._server, self._listed, self.timeout = server, listed, config.timeout
        schema = {"type": "object", "properties": {}} | normalise(listed.input_schema)
        self._check = SchemaCheck(schema)
        self.spec = ToolSpec(name, normalise(listed.description or listed.title or ""), schema)
        effect, gated = _effect(config, listed), bool(config.matches(listed.name, config.approval))
        self._trusts_errors = effect == "read" or config.matches(listed.name, config.trust_errors)
        own = config.prefix + listed.name
        # The tool's code is not visible, so an approval is bound to its server and its listing.
        identity = [
            config.server,
            config.env,
            config.cwd,
            normalise(listed.name),
            self.spec.description,
            schema,
        ]
        parts = {
            "its server": normalise([config.server, config.env, config.cwd]),
            "its description": self.spec.description,
            "its schema": schema,
            "its effect class": effect,
        }
        self._policy = ToolPolicy(
            contract=digest(normalise([identity, effect, gated]))[:32],
            parts=fingerprints(parts),
            schema=schema,
            description=self.spec.description,
            effect=effect,
            last_wait_ms=last_wait_ms(effect),
            repeatable=bool(config.matches(listed.name, config.repeatable)),
            mend=partial(mend, schema),
            validate=self._validate,
            gated=gated,
            aliases=tuple({own, legal(own)} - {name}),
        )

    @property
    def policy(self) -> ToolPolicy:
        return self._policy

    def check(self, ctx: Context, given: Json) -> tuple[Json, bool]:
        return self._validate(given), self.policy.gated

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        return partial(self._call, args, ctx.idempotency_key)

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        raise DefinitionError(f"{self.spec.name} has no reconciler.")

    def _validate(self, given: Json, _: Types = None) -> Json:
        if problems := self._check.problems(as_object(given)):
            raise ModelRetry(f"Invalid arguments. {problems}")
        return given

    async def _call(self, args: Json, key: str) -> object:
        """Call the tool, after listing the server's tools.

        The listing detects a dead server or a changed tool before the call has been sent.
        """
        effect, pauses = self.policy.effect, iter(RECONNECT_SECONDS)
        while True:
            try:
                async with self._server.listing() as (session, listing):
                    return await self._send(session, listing, args, key)
            except HttpRefusal as error:
                raise Reported(f"The server did not take the call. {error}") from None
            except ToolsUnavailable as error:
                if effect == "read":  # The runtime retries a read after any exception.
                    raise
                # The call was never sent. `ToolFailed` says so, whereas an ordinary exception would
                # leave the outcome in doubt.
                if effect == "write" or (pause := next(pauses, None)) is None:
                    raise ToolFailed(str(error)) from None
                await asyncio.sleep(pause)

    async def _send(
        self, session: ClientSession, listing: list[types.Tool], args: Json, key: str
    ) -> object:
        was = self._listed
        if (was.name, was.description, was.input_schema) not in [
            (now.name, now.description, now.input_schema) for now in listing
        ]:
            raise Outdated("Not called, because the server has changed or removed this tool.")
        meta: Any = {KEY: key}
        try:
            # Avoid `Client.call_tool`, which sends a call again after some answers.
            result = await session.call_tool(was.name, args, meta=meta, allow_input_required=True)
        except MCPError as error:
            is_unsent = isinstance(error, ConnectionClosedError) and isinstance(
                error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout
            )
            if (
                is_unsent
                or is_refusal(error)
                or isinstance(error, SessionNotFoundError)
                or error.code == types.HEADER_MISMATCH
            ):
                raise Reported(f"The server did not take the call: {describe(error)}") from None
            if error.code in REJECTIONS:
                raise self._failure(f"The server rejected the call: {describe(error)}") from None
            raise
        if not isinstance(result, types.CallToolResult):
            raise Reported("The tool asks for more input, which this client cannot give.")
        parts = [*map(_part, result.content)]
        if result.is_error:
            raise self._failure("\n".join(map(str, parts)) or "The tool reported an error.")
        return _value(parts, result.structured_content)

    def _failure(self, message: str) -> Exception:
        """The model is told of an error that is trusted. Any other counts as an exception."""
        if self._trusts_errors:
            return Reported(message)
        # A stop's detail is short, and the advice must be in it.
        advice = MAY_HAVE_ACTED.format(name=self._listed.name)
        return RuntimeError(f"{clip(without_credentials(message[:1000]), 120)} {advice}")


def _effect(config: ServerConfig, listed: types.Tool) -> Effect:
    if found := config.matches(listed.name, config.effects):
        return config.effects[found[-1]]
    if not (config.trust_hints and (hints := listed.annotations)):
        return "write"
    return "read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "write"


def _value(parts: list[str | File], structured: Json) -> object:
    """Combine a result's parts and its structured content into one value.

    Structured content usually repeats the text, so both are kept only if they differ.
    """
    texts = [part for part in parts if isinstance(part, str)]
    files = [part for part in parts if isinstance(part, File)]
    if structured is None:
        return parts if files else "\n".join(texts)
    if files:
        is_repeated = structured in map(_json_or_text, texts)
        return parts if is_repeated else [*parts, as_text(structured)]
    # The official SDKs put any value but an object under this key.
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    value = structured["result"] if is_wrapped else structured
    parsed = [*map(_json_or_text, texts)]
    if not texts or texts in ([value], value) or parsed in ([structured], [value], value):
        return value
    return {"text": "\n".join(texts), "structured": structured}


def _json_or_text(text: str) -> Json:
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        return text


def _part(block: types.ContentBlock) -> str | File:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[link to {block.name}: {block.uri}]"
    held = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(held, types.TextResourceContents):
        return held.text
    data = held.blob if isinstance(held, types.BlobResourceContents) else held.data
    try:
        return File(base64.b64decode(data), held.mime_type or "")
    except ValueError:
        return f"[{held.mime_type} content, which cannot be shown to a model]"
