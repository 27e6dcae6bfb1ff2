"""`durable`, and the middleware with which it takes part in the agent's loop."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Unpack

from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ModelFallbackMiddleware,
    ModelRequest,
    ToolCallRequest,
    hook_config,
)
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain.chat_models import init_chat_model
from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool

from exagent import Context, DefinitionError, InvalidInput, Workflow
from exagent.adapters import (
    AdapterOptions,
    ModelSteps,
    Prices,
    StepOptions,
    ToolTable,
    agent_workflow,
)
from exagent.integrations.langchain import refusals
from exagent.integrations.langchain.entry import ENTRY, Entry, current_entry
from exagent.integrations.langchain.models import StrayRequests, stepped
from exagent.integrations.langchain.tools import Tools


def durable(
    agent: Mapping[str, Any],
    *,
    tools: Mapping[str, StepOptions] | None = None,
    price: Prices = None,
    config: RunnableConfig | None = None,
    **options: Unpack[AdapterOptions],
) -> Workflow[Any, Any]:
    """Make a workflow of the agent that `create_agent(**agent)` would give.

    `tools` has options by a tool's name, and a tool without any is a write. `price` is one for all
    models, or a dict by a model's name. `config` is given to the graph, as it is to `ainvoke`.
    """
    refusals.check_agent(agent)
    model, middleware = agent["model"], list(agent.get("middleware") or ())
    given = [*(agent.get("tools") or ())]
    given = [each if isinstance(each, BaseTool | dict) else as_tool(each) for each in given]
    static = [*(tool for each in middleware for tool in getattr(each, "tools", ())), *given]
    static = [each for each in static if isinstance(each, BaseTool)]

    table, may_add_tools = (
        ToolTable(tools, ("langchain", "langgraph")),
        any(map(_may_add_tools, middleware)),
    )
    steps = Tools(table, static)
    if not may_add_tools:
        steps.check_names([])
    middleware.append(DurableSteps(steps, middleware))
    if agent.get("response_format") or any(each.return_direct for each in static):
        middleware.append(UntoldCalls())
    model = stepped(init_chat_model(model) if isinstance(model, str) else model)
    # False also keeps it from inheriting the checkpointer of a graph that has started the run.
    ours = {"model": model, "tools": given, "middleware": middleware, "checkpointer": False}
    graph = create_agent(**{**agent, **ours})
    name = agent.get("name") or "agent"

    async def loop(ctx: Context, prompt: Any) -> Any:
        entry = Entry(ctx, name, ModelSteps(ctx), price)
        ENTRY.set(entry)
        watched = merge_configs(config, {"callbacks": [StrayRequests()]})
        state = await graph.ainvoke(_input(ctx, prompt), watched, context=ctx.deps)
        if entry.refusal:
            raise entry.refusal
        if state.get("__interrupt__"):
            raise refusals.interrupted(f"The middleware of {name}")
        if state.get("structured_response") is not None:
            return state["structured_response"]
        return str(state["messages"][-1].text) if state["messages"] else ""

    return agent_workflow(loop, name, table, _output_type(agent.get("response_format")), **options)


class DurableSteps(AgentMiddleware[Any, Any]):
    """The innermost middleware, so that each retry and fallback of the user's is its own step."""

    def __init__(self, steps: Tools, middleware: list[AgentMiddleware[Any, Any]]) -> None:
        chains = (each.models for each in middleware if isinstance(each, ModelFallbackMiddleware))
        self._steps, self._last_resort = steps, next((chain[-1] for chain in chains), None)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        entry = current_entry()
        try:
            refusals.check_hosted(request.tools)
            if not entry.has_asked:
                self._steps.check_names(request.tools)
            model = stepped(request.model)
        except DefinitionError as error:
            entry.refusal = error
            raise
        entry.has_asked, entry.has_untold_call = True, False
        entry.has_fallback = (
            self._last_resort is not None and request.model is not self._last_resort
        )
        try:
            return await handler(request.override(model=model))
        finally:
            entry.has_fallback = False

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await self._steps.call(current_entry(), request, handler)


class UntoldCalls(AgentMiddleware[Any, Any]):
    """Goes back to the model where the agent would end on a denial that the model has not heard."""

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        entry = current_entry()
        is_untold, entry.has_untold_call = entry.has_untold_call, False
        return {"jump_to": "model"} if is_untold else None


def _may_add_tools(middleware: AgentMiddleware[Any, Any]) -> bool:
    """Only middleware that wraps tool calls can run a tool that the agent was not made with."""
    kind = type(middleware)
    wraps_calls = kind.awrap_tool_call is not AgentMiddleware.awrap_tool_call
    return wraps_calls and not refusals.is_built_in(kind)


def _input(ctx: Context, prompt: Any) -> Any:
    """LangGraph would give the messages random ids, to which a stored result might then refer."""
    state = prompt if isinstance(prompt, dict) and "messages" in prompt else {"messages": prompt}
    if (given := state["messages"]) is None:
        raise InvalidInput("The input is a text, a list of messages, or a dict with `messages`.")
    messages = convert_to_messages(given if isinstance(given, list) else [given])
    for message in messages:
        message.id = message.id or str(ctx.uuid())
    return state | {"messages": messages}


def _output_type(format: Any) -> Any:
    is_strategy = isinstance(format, AutoStrategy | ProviderStrategy | ToolStrategy)
    schema = format.schema if is_strategy else format
    return Any if schema is None or isinstance(schema, dict) else schema | str
