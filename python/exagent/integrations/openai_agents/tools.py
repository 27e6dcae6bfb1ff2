"""Makes each call of a function tool, or of an MCP server's tool, a step."""

import copy
import json
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agents import (
    FunctionTool,
    ModelBehaviorError,
    ToolOriginType,
)
from agents.function_schema import function_schema
from agents.tool import (
    get_function_tool_origin,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from exagent import ModelRetry, RunError
from exagent.adapters import CallResult, StepOptions, ToolStep, ToolTable
from exagent.integrations.openai_agents.entry import ENTRY
from exagent.integrations.openai_agents.mcp_servers import REPORTED_ERRORS
from exagent.integrations.openai_agents.refusals import check_function_tool, check_no_runner
from exagent.integrations.openai_agents.results import is_parts, storable, with_note

Parse = Callable[[Any], Mapping[str, Any]]


def tool_step(tool: FunctionTool, table: ToolTable) -> FunctionTool:
    """A copy of the tool whose calls are steps."""
    name, origin = tool.qualified_name, get_function_tool_origin(tool)
    check_function_tool(tool, table.options(name))
    flags: StepOptions = {"approval": True} if tool.needs_approval else {}
    if tool.timeout_seconds:
        flags["timeout"] = tool.timeout_seconds
    source: object
    function = getattr(tool, "__wrapped__", None)
    if origin and origin.type is ToolOriginType.MCP:
        source = {"server": origin.mcp_server_name, "description": tool.description}
    else:
        source = function or tool.on_invoke_tool
        check_no_runner(name, source, table.options(name))
    step = table.step(
        name,
        source,
        tool.params_json_schema,
        _parser(function),
        defaults=flags,
        about=tool.description,
    )
    twin = _without_failure_handler(tool)
    twin.on_invoke_tool = DurableCall(tool, step)
    twin.needs_approval, twin.timeout_seconds = False, None
    return twin


class DurableCall:
    """The `on_invoke_tool` of a tool's copy."""

    def __init__(self, tool: FunctionTool, step: ToolStep) -> None:
        self._tool, self._step, self._bare = tool, step, _without_failure_handler(tool)

    async def __call__(self, context: ToolContext[Any], text: str) -> Any:
        try:
            result = await call_step(self._step, lambda args: self._run(context, args), text)
        except RunError as error:
            if not is_tool_error(error):
                raise
            told = await maybe_invoke_function_tool_failure_error_function(
                function_tool=self._tool, context=context, error=error
            )
            if told is None:
                raise
            return told
        ENTRY.get().results[context.tool_call_id] = result
        return with_note(result.value, result.note) if result.note else result.value

    async def _run(self, context: ToolContext[Any], args: Any) -> object:
        context = copy.copy(context)
        context.tool_arguments = json.dumps(args, ensure_ascii=False)
        reported: list[str] = []
        REPORTED_ERRORS.set(reported)
        try:
            value = await self._bare.on_invoke_tool(context, context.tool_arguments)
        except ModelBehaviorError as error:
            if _is_about_arguments(error, context.tool_name):
                raise ModelRetry(str(error)) from None
            raise
        if reported and self._step.options.get("effect") != "read":
            raise RuntimeError(f"The MCP server has reported an error: {reported[0]}")
        # A result that may become the final output keeps its fields.
        may_be_final = getattr(context.agent, "tool_use_behavior", None) != "run_llm_again"
        return value if may_be_final and not is_parts(value) else storable(value)


async def call_step(
    step: ToolStep, function: Callable[[Any], Awaitable[object]], text: str
) -> CallResult:
    """Carry out a call whose arguments are still the model's text."""
    try:
        args = json.loads(text or "{}", parse_constant=int)  # `int` raises for NaN and Infinity.
    except (ValueError, RecursionError):
        args = None
    return await step.call(ENTRY.get().ctx, function, args)


def is_tool_error(error: RunError) -> bool:
    """Whether the call itself has failed, which is all that the SDK's handlers may hide."""
    return error.reason == "tool_error"


def _without_failure_handler(tool: FunctionTool) -> FunctionTool:
    return set_function_tool_failure_error_function(copy.copy(tool), None)


def _is_about_arguments(error: ModelBehaviorError, name: str) -> bool:
    """Whether the SDK has refused this call before it entered any code of the user's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    is_the_sdks = all(each.f_globals.get("__name__", "").startswith("agents.") for each in frames)
    return is_the_sdks and f"for tool {name}" in str(error)


def _parser(function: Callable[..., Any] | None) -> Parse | None:
    if function is None or not hasattr(function, "__code__"):
        return None
    schema = function_schema(function, use_docstring_info=False, strict_json_schema=False)
    return lambda args: dict(schema.params_pydantic_model.model_validate_json(json.dumps(args)))
