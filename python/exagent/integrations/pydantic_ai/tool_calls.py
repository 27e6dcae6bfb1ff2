"""Makes a step of a tool call.

The framework's handler gives an envelope for a result and for each exception that steers the loop.
A plain result is stored without it, so that a person or a reconciler can give one in its place.
"""

import inspect
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import pydantic_ai
from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, ToolCallPart, ToolReturn
from pydantic_ai.durable_exec import DurableOperation, durable_unit_scope
from pydantic_ai.toolsets import DynamicToolset, ToolsetTool
from pydantic_core import to_json, to_jsonable_python

from exagent import ModelRetry, current_context
from exagent.integrations.pydantic_ai.inventory import Inventory, Toolset, is_mcp

ENVELOPE = "pydantic_ai:envelope"
LONGEST_TEXT = 2000
"""The journal keeps at least this many bytes of an error's text."""
TIMED_OUT = re.compile(r"Timed out after \S+ seconds\.")
"""The framework gives its own timeout as a `ModelRetry`, which only this text tells from others."""


@dataclass
class Asked:
    """A call as the model made it, and what the model must be told beside its result."""

    call: ToolCallPart
    needs_approval: bool
    is_beside_output: bool
    """Whether the same response also calls an output tool, and so may end the run."""
    note: str = ""

    def with_note(self, result: Any) -> Any:
        if not self.note:
            return result
        if isinstance(result, ToolReturn):
            return replace(result, return_value=self.with_note(result.return_value))
        if isinstance(result, str):
            return f"{result}\n\n{self.note}"
        return [*result, self.note] if isinstance(result, list) else [result, self.note]


class ToolCall:
    """One call of a function tool, of a dynamic toolset's tool or of an MCP server's."""

    def __init__(
        self, inventory: Inventory, operation: DurableOperation[Any, Any, Any], params: Any
    ) -> None:
        self._inventory, self._operation, self._params = inventory, operation, params
        self._tool: ToolsetTool[Any] | None = getattr(params, "tool", None)
        self._definition = self._tool.tool_def if self._tool else params.tool_def

    async def result(self, toolset_id: str, asked: Asked) -> Any:
        """The envelope that the framework takes for the call's result."""
        own_name = getattr(self._tool, "original_name", None) or self._params.name
        self._toolset, name = self._inventory.find(toolset_id, own_name, asked.call.tool_name)
        step = self._inventory.step(
            name, self._toolset, own_name, self._definition, asked.needs_approval
        )
        self._is_read = step.options.get("effect") == "read"
        self._args, is_changed = self._json_of(asked.call)
        result = await step.call(current_context(), self._run, self._args, are_validated=is_changed)
        asked.note, value = result.note, result.value
        if result.status == "succeeded":
            envelope = opened(value) or {"kind": "tool_content_result", "result": value}
        elif result.status == "validation_error":
            envelope = _envelope_in(value) or {"kind": "model_retry", "message": value}
        else:
            # Only a retry withholds that output, but it counts towards the limit for the tool.
            kind = "model_retry" if asked.is_beside_output else "tool_failed"
            envelope = {"kind": kind, "message": value}
        if "message" in envelope:
            envelope = envelope | {"message": asked.with_note(envelope["message"])}
        return self._operation.result_codec.load(envelope)

    def _json_of(self, call: ToolCallPart) -> tuple[Any, bool]:
        """The arguments that will run, and whether a hook has made them differ from the model's."""
        with suppress(ValueError):
            args = call.args_as_dict()
            values = self._validated(self._tool, args)
            # A validator that gives other values each time would otherwise pass for such a hook.
            if values == self._params.tool_args or values != self._validated(self._tool, args):
                return args, False
        return to_jsonable_python(self._params.tool_args, bytes_mode="base64", fallback=repr), True

    def _validated(self, tool: ToolsetTool[Any] | None, args: Any) -> Any:
        if tool is None:
            return args
        context = self._params.ctx.validation_context
        return tool.args_validator.validate_json(to_json(args), context=context)

    async def _run(self, args: Any) -> object:
        params = self._params
        with durable_unit_scope():
            if args != self._args:
                params = replace(params, tool_args=await self._edited(args))
            dumped: Any = self._operation.result_codec.dump(await self._operation.handler(params))
        envelope = {key: value for key, value in dumped.items() if value is not None}
        match envelope["kind"]:
            case "validation_error":
                if self._tool is None:  # A dynamic toolset validates as part of the call.
                    await self._edited(args)
                raise ValueError(f"Invalid {envelope['title']} in the tool: {envelope['errors']}")
            case "run_cancelled":
                raise RuntimeError(envelope["message"])
            case "model_retry" | "tool_failed" | "approval_required":
                await self._check_unchanged(envelope.get("message", ""))
                raise ModelRetry(_as_text(envelope))
            case _:
                pass
        value = envelope.get("result")
        is_plain = envelope["kind"] == "tool_return" and envelope.keys() <= {"kind", "result"}
        is_special = isinstance(value, dict) and value.get("kind") == "tool-return"
        return value if is_plain and not (is_special or opened(value)) else sealed(dumped)

    async def _edited(self, args: Any) -> Any:
        """Arguments that the framework has not validated, as its handler takes them."""
        try:
            async with self._resolved() as (_, tool):
                values = self._validated(tool, args)
                # An approver has seen these arguments, or else the validator has passed them.
                with suppress(ApprovalRequired):
                    check = tool.args_validator_func
                    if check and inspect.isawaitable(checked := check(self._params.ctx, **values)):
                        await checked
        except (ValidationError, pydantic_ai.ModelRetry, pydantic_ai.ToolFailed) as error:
            raise ModelRetry(f"Invalid arguments. {error}") from None
        return values if self._tool else args

    async def _check_unchanged(self, message: str) -> None:
        """Raise for a "try again" that is not the tool's own word that it has changed nothing."""
        if self._is_read or not message:
            return
        if TIMED_OUT.fullmatch(message):
            raise TimeoutError(message)
        leaves: list[Toolset] = []
        async with self._resolved() as (toolset, _):
            toolset.apply(leaves.append)
        if any(map(is_mcp, leaves)):
            raise RuntimeError(f"The server may have acted before it gave this error: {message}")

    @asynccontextmanager
    async def _resolved(self) -> AsyncIterator[tuple[Toolset, ToolsetTool[Any]]]:
        """The tool and its toolset. The handler shows neither of a dynamic one, so it is remade."""
        if self._tool and not isinstance(self._toolset, DynamicToolset):
            yield self._toolset, self._tool
            return
        ctx = self._params.ctx
        async with await self._toolset.for_run(ctx) as entered:
            toolset = await entered.for_run_step(ctx)
            yield toolset, await toolset.get_tool_for_tool_def(self._definition, ctx)


def sealed(envelope: object) -> dict[str, Any]:
    return {ENVELOPE: envelope}


def opened(value: object) -> Any:
    """The envelope that has been stored as this value, or None if the value is a plain one."""
    return value.get(ENVELOPE) if isinstance(value, dict) else None


def _as_text(envelope: dict[str, Any]) -> str:
    """A call that has changed nothing leaves only a text, so its envelope must fit in that."""
    kind, message = envelope["kind"], envelope.get("message", "")
    if envelope == {"kind": "model_retry", "message": message}:
        return str(message)
    while len(text := to_json(sealed(envelope))) > LONGEST_TEXT:
        message = message[: min(len(message), LONGEST_TEXT) * 9 // 10]
        envelope = {"kind": kind} | ({"message": message} if "message" in envelope else {})
    return text.decode()


def _envelope_in(text: str) -> Any:
    with suppress(ValueError):
        return opened(json.loads(text))
