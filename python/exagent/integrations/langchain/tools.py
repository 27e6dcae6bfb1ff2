"""Tool calls as steps."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import takewhile
from traceback import walk_tb
from typing import Any, NoReturn

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphInterrupt
from pydantic import BaseModel

from exagent import ModelRetry, RunError
from exagent.adapters import CallResult, ToolStep, ToolTable
from exagent.integrations.langchain import refusals, results
from exagent.integrations.langchain.entry import ENTRY, Entry

Handler = Callable[[ToolCallRequest], Awaitable[Any]]


class Tools:
    """The steps of one agent's tools."""

    def __init__(self, table: ToolTable, static: Iterable[BaseTool]) -> None:
        self._table = table
        self._static = {tool.name: (tool, self._make_step(tool)) for tool in static}

    def check_names(self, offered: Iterable[object]) -> None:
        added = (each.name for each in offered if isinstance(each, BaseTool))
        self._table.check_names({*self._static, *added})

    async def call(self, entry: Entry, request: ToolCallRequest, handler: Handler) -> Any:
        if (tool := request.tool) is None:
            return await handler(request)  # It tells the model that there is no such tool.
        known, step = self._static.get(tool.name, (None, None))
        step = step if step and known is tool else self._make_step(tool)
        message_id = str(entry.ctx.uuid())

        async def function(args: Any) -> object:
            ENTRY.set(None)
            edited = request.override(tool_call={**request.tool_call, "args": args})
            return results.stored(await _run(tool, edited, handler, step.policy.effect == "read"))

        try:
            result = await step.call(entry.ctx, function, request.tool_call["args"])
        except RunError:
            if not _is_mcp(tool):
                raise
            # LangChain tells the model of a server's failure, but not of the error's text.
            result = CallResult("not_executed", f"The MCP tool {tool.name} has failed.")
        is_last = tool.return_direct or request.state.get("structured_response") is not None
        entry.has_untold_call |= is_last and result.status != "succeeded"
        return results.rebuilt(result, request.tool_call, message_id)

    def _make_step(self, tool: BaseTool) -> ToolStep:
        if self._table.options(tool.name).get("effect") != "read":
            refusals.check_no_runnable(tool)
        schema = convert_to_openai_tool(tool)["function"].get("parameters")
        return self._table.step(
            tool.name, _source(tool), schema, _parser(tool), about=tool.description
        )


async def _run(tool: BaseTool, request: ToolCallRequest, handler: Handler, is_read: bool) -> Any:
    """Run the tool, and raise what LangChain would have turned into a message."""
    errors: list[Exception] = []

    def keep(error: Exception) -> str:
        errors.append(error)
        return ""

    twin = tool.model_copy(update={"handle_tool_error": keep, "handle_validation_error": keep})
    try:
        output = await handler(request.override(tool=twin))
    except GraphInterrupt:
        raise refusals.interrupted(f"The tool {tool.name}") from None
    if errors:
        _raise(tool, errors[0], is_read)
    return output


def _raise(tool: BaseTool, error: Any, is_read: bool) -> NoReturn:
    """Raise `ModelRetry` if nothing has changed and the model is to be told, or else the error."""
    handling: Any
    if isinstance(error, ToolException):
        handling, text = tool.handle_tool_error, str(error) or "The tool has failed."
        # An MCP tool also raises this for a lost connection, after which the server may have acted.
        if not handling or (_is_mcp(tool) and error.__cause__):
            raise error
    elif is_read or _is_from_arguments(error):
        handling = tool.handle_validation_error
        # The values are left out, since they include the injected ones.
        problems = (f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
        text = "Invalid arguments." if handling else f"Invalid arguments. {'; '.join(problems)}"
    else:
        raise error
    told = handling(error) if callable(handling) else handling if type(handling) is str else text
    raise ModelRetry(str(ToolMessage(told, tool_call_id="").text)) from None


def _is_from_arguments(error: Exception) -> bool:
    """Whether only `BaseTool` and pydantic were at work, so that the function was never entered."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return all(each == BaseTool.__module__ or each.startswith("pydantic.") for each in modules)


def _is_mcp(tool: BaseTool) -> bool:
    module = getattr(getattr(tool, "coroutine", None), "__module__", None) or ""
    return module.startswith(("langchain.mcp.", "langchain_mcp_adapters."))


def _source(tool: BaseTool) -> object:
    """The user's own code: the tool's function, and the methods of any subclass."""
    if _is_mcp(tool):
        server = (tool.metadata or {}).get("mcp", {}).get("server", {})
        return {"server": server.get("name"), "description": tool.description}
    classes = takewhile(lambda it: it not in (BaseTool, StructuredTool, Tool), type(tool).__mro__)
    methods = [each for kind in classes for each in vars(kind).values() if inspect.isfunction(each)]
    function = getattr(tool, "coroutine", None) or getattr(tool, "func", None)
    own = [each for each in methods if not each.__module__.startswith("pydantic.")]
    return [function, *own] if function else own


def _parser(tool: BaseTool) -> Callable[[Any], Mapping[str, Any]] | None:
    """Only the whole schema has the user's validators, but it also wants the injected arguments."""
    whole, shown = tool.args_schema, tool.tool_call_schema
    if not (isinstance(whole, type) and issubclass(whole, BaseModel)):
        return None
    has_injected = whole.model_fields.keys() != getattr(shown, "model_fields", {}).keys()
    schema: Any = shown if has_injected else whole
    return lambda args: dict(schema.model_validate(args))
