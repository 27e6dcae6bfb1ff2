"""What would act or spend outside the steps is refused, with advice on what to do instead."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from agents import (
    Agent,
    FileSearchTool,
    FunctionTool,
    ModelSettings,
    RunConfig,
    Tool,
    ToolOriginType,
    ToolSearchTool,
    WebSearchTool,
    function_tool,
)
from agents.sandbox import SandboxAgent
from agents.tool import get_function_tool_origin

from exagent import DefinitionError
from exagent.adapters import StepOptions

HIDDEN_SETTINGS = ("previous_response_id", "conversation", "prompt", "background", "model", "tools")
"""Each would make the provider read or do something that the adapter cannot see."""
SDK_INVOKER = type(function_tool(lambda: None, name_override="any").on_invoke_tool)
"""It turns the exceptions of a tool's function into results."""
RUN_IT_AS_A_CHILD = (
    "Make that agent durable too, and run it with `await current_context().run(it, prompt)`"
)


def check_config(config: RunConfig) -> None:
    if not isinstance(config, RunConfig):
        raise DefinitionError(f"run_config must be a RunConfig, not {config!r}.")
    for name in ("sandbox", "input_queue"):
        if getattr(config, name) is not None:
            raise DefinitionError(f"Remove `{name}` from the RunConfig: it cannot be journaled.")
    if settings := config.model_settings:
        check_settings(settings, "the RunConfig")
        if settings.timeout:
            raise DefinitionError(
                "Move `timeout` from the RunConfig's model settings to each agent's, where it "
                "applies to one attempt and not to the waits between attempts."
            )


def check_agent(agent: Agent[Any]) -> None:
    if isinstance(agent, SandboxAgent):
        raise DefinitionError(
            f"{agent.name} is a SandboxAgent, whose commands would not be steps. Use an Agent "
            "with function tools."
        )
    if agent.prompt is not None:
        raise DefinitionError(
            f"{agent.name} has a stored `prompt`, whose cost has no bound. Use `instructions`."
        )
    check_settings(agent.model_settings, agent.name)
    for tool in agent.tools:
        if isinstance(tool, FunctionTool) and origin_of(tool) is ToolOriginType.MCP:
            raise DefinitionError(
                f"The MCP tool {tool.name} was fetched beforehand, so its errors would look like "
                f"results. Put its server in the `mcp_servers` of {agent.name}."
            )
    if callable(agent.mcp_config.get("tool_needs_approval")):
        raise DefinitionError(
            f"`tool_needs_approval` of {agent.name} is a function, which a step cannot use. Make "
            "it True or False, and give any tool that differs an 'approval' in `tools`."
        )
    for server in agent.mcp_servers:
        if getattr(server, "max_retry_attempts", 0):
            raise DefinitionError(
                f"Remove `max_retry_attempts` from the MCP server {server.name}: it would repeat "
                "writes. Reads are retried as steps."
            )


def check_settings(settings: ModelSettings, owner: str) -> None:
    for name in extra_settings(settings).keys() & HIDDEN_SETTINGS:
        raise DefinitionError(
            f"Remove {name!r} from the extra model settings of {owner}: its cost has no bound."
        )
    if settings.reasoning and "persistent" in (
        settings.reasoning.model_dump(exclude_none=True).get("experimental") or ()
    ):
        raise DefinitionError(
            f"Turn off the persistent reasoning of {owner}: its checkpoints cannot be journaled."
        )


def check_hosted_tool(tool: Tool) -> None:
    if not isinstance(tool, WebSearchTool | FileSearchTool | ToolSearchTool):
        raise DefinitionError(
            f"The {type(tool).__name__} {tool.name} would act outside the steps. Use a function "
            "tool or `mcp_servers` for it. Of the hosted tools, only the searches are allowed."
        )


def check_function_tool(tool: FunctionTool, options: StepOptions) -> None:
    if origin_of(tool) is ToolOriginType.AGENT_AS_TOOL:
        raise DefinitionError(
            f"The tool {tool.name} comes from `as_tool()`, which hides its agent's requests and "
            f"tools. {RUN_IT_AS_A_CHILD} in a function tool whose effect is 'idempotent'."
        )
    if callable(tool.needs_approval) and "approval" not in options:
        raise DefinitionError(
            f"The SDK's rule for approving {tool.name} (`needs_approval` or `require_approval`) "
            "is a function, which a step cannot use. State the rule "
            f"as `tools={{{tool.name!r}: {{'approval': ...}}}}`."
        )
    if options.get("effect") != "read" and _wraps_a_tool(tool.on_invoke_tool):
        raise DefinitionError(
            f"The `on_invoke_tool` of {tool.name} wraps that of another tool, which would hide a "
            "write's errors and its code. Wrap the function itself, beneath `function_tool`."
        )
    if tool.output_json_schema is not None:
        raise DefinitionError(
            f"Remove the output type or schema of the tool {tool.name}: a denial would not fit it."
        )
    for each in (*(tool.tool_input_guardrails or ()), *(tool.tool_output_guardrails or ())):
        if _uses_runner(each.guardrail_function):
            raise DefinitionError(
                f"The tool guardrail {each.get_name()} uses Runner, outside the budget. "
                f"{RUN_IT_AS_A_CHILD}."
            )


def check_no_runner(name: str, function: Callable[..., Any], options: StepOptions) -> None:
    if _uses_runner(function) and "max_usd" not in options:
        raise DefinitionError(
            f"{name} uses Runner, whose requests would be outside the budget. "
            f"{RUN_IT_AS_A_CHILD}, or give {name} a `max_usd` in `tools`."
        )


def origin_of(tool: FunctionTool) -> ToolOriginType | None:
    origin = get_function_tool_origin(tool)
    return origin.type if origin else None


def extra_settings(settings: ModelSettings) -> dict[str, Any]:
    """What the settings add to a request's body, as the provider's API spells it."""
    body = settings.extra_body if isinstance(settings.extra_body, dict) else {}
    return (settings.extra_args or {}) | body


def _wraps_a_tool(invoke: Callable[..., Any]) -> bool:
    """Only what the function itself names or holds is searched."""
    if type(invoke) is SDK_INVOKER:
        return False
    held: list[object] = []
    if isinstance(invoke, partial):
        held, invoke = [*invoke.args, *invoke.keywords.values()], invoke.func
    if inspect.isfunction(invoke) or inspect.ismethod(invoke):
        if "on_invoke_tool" in invoke.__code__.co_names:
            return True
        names = inspect.getclosurevars(invoke)
        held += (*names.nonlocals.values(), *names.globals.values(), *(invoke.__defaults__ or ()))
    held += getattr(getattr(invoke, "__self__", invoke), "__dict__", {}).values()
    return any(type(each) is SDK_INVOKER for each in (invoke, *held))


def _uses_runner(function: Callable[..., Any]) -> bool:
    """Only the function's own code is searched."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "Runner" in (*code.co_names, *code.co_freevars)
