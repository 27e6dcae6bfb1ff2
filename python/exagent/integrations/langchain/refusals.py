"""What cannot run under exagent's promises, and what to do instead."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from langchain.agents import create_agent
from langchain.agents import middleware as built_in
from langchain.agents.middleware import AgentMiddleware
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, convert_runnable_to_tool

from exagent import DefinitionError
from exagent.integrations.langchain.models import Stepped

USE_APPROVAL = 'To ask a person, give `durable` tools={"name": {"approval": True}}.'
ARGUMENTS = {
    "checkpointer": "The journal keeps the run. Give earlier messages as the run's input.",
    "interrupt_before": USE_APPROVAL,
    "interrupt_after": USE_APPROVAL,
}
MIDDLEWARE: dict[type, str] = {
    built_in.HumanInTheLoopMiddleware: USE_APPROVAL,
    built_in.AutoModeMiddleware: "Its classifier is no step. Give the tool an `approval` function.",
    built_in.ModelRouterMiddleware: "Its classifier is no step. Choose with a `stepped` model.",
    built_in.ShellToolMiddleware: "Its shell does not outlast a stop. Use a tool for each command.",
}


def check_agent(agent: object) -> None:
    if not isinstance(agent, Mapping):
        raise DefinitionError(
            f"`durable` takes the arguments of `create_agent`, not a {type(agent).__name__}, since "
            "a compiled graph takes no more middleware. Write "
            '`durable({"model": model, "tools": [...]}, tools={...})`.'
        )
    try:
        inspect.signature(create_agent).bind(**agent)
    except TypeError as error:
        raise DefinitionError(f"These are not arguments of `create_agent`: {error}.") from None
    for name, advice in ARGUMENTS.items():
        if agent.get(name) not in (None, False, [], ()):
            raise DefinitionError(f"A durable agent takes no `{name}`. {advice}")
    for middleware in agent.get("middleware") or ():
        _check_middleware(middleware)
    check_hosted(agent.get("tools") or ())
    _check_format(agent.get("response_format"))


def check_hosted(tools: Iterable[Any]) -> None:
    """A dict is a tool that the provider runs, so its calls are no steps."""
    for tool in (each for each in tools if isinstance(each, dict)):
        if str(tool.get("type")).startswith("mcp"):
            raise DefinitionError(
                f"The provider would run the tool of type {tool['type']!r}, and could write "
                "without a step. Load the server's tools with `langchain.mcp` instead."
            )
        if tool.keys().isdisjoint(("type", "name", "title")):
            raise DefinitionError(
                f"The cost of the provider's tool {', '.join(tool)} cannot be bounded. Use it "
                "from a tool of your own, with `max_usd`."
            )


def check_no_runnable(tool: BaseTool) -> None:
    function = getattr(tool, "coroutine", None)
    is_wrapped = getattr(function, "__module__", None) == convert_runnable_to_tool.__module__
    if is_wrapped or isinstance(getattr(function, "__self__", None), Runnable):
        raise DefinitionError(
            f"The tool {tool.name} is made of a Runnable, which hides its code and its retries. "
            "Make the tool of a function, or give it the effect 'read'."
        )


def interrupted(who: str) -> DefinitionError:
    return DefinitionError(f"{who} has called `interrupt`, which cannot be resumed. {USE_APPROVAL}")


def is_built_in(kind: type) -> bool:
    return getattr(built_in, kind.__name__, None) is kind


def _check_middleware(middleware: AgentMiddleware[Any, Any]) -> None:
    for refused, advice in MIDDLEWARE.items():
        if isinstance(middleware, refused):
            raise DefinitionError(f"A durable agent cannot use {refused.__name__}. {advice}")
    for hook in ("wrap_model_call", "wrap_tool_call"):
        if _overrides(middleware, hook) and not _overrides(middleware, f"a{hook}"):
            raise DefinitionError(
                f"A durable agent runs asynchronously, so {middleware.name} needs `a{hook}`. With "
                f"`@{hook}`, make the function async."
            )
    model = getattr(middleware, "model", None)
    asks_it = is_built_in(type(middleware)) and getattr(middleware, "summarizer", None) is None
    if asks_it and isinstance(model, BaseChatModel) and not isinstance(model, Stepped):
        raise DefinitionError(
            f"{middleware.name} asks a model by itself. Give it `stepped(model)`, from "
            "exagent.integrations.langchain, so that those requests are steps too."
        )


def _overrides(middleware: AgentMiddleware[Any, Any], hook: str) -> bool:
    return getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook)


def _check_format(format: Any) -> None:
    if format is None or isinstance(format, ProviderStrategy):
        return
    if not isinstance(format, ToolStrategy):
        format = ToolStrategy(format.schema if isinstance(format, AutoStrategy) else format)
    if any(
        isinstance(each.schema, dict) and "title" not in each.schema for each in format.schema_specs
    ):
        raise DefinitionError(
            'Give the schema of `response_format` a "title". Without one, LangChain names it anew '
            "in each process, and would not recognise a stored answer."
        )
