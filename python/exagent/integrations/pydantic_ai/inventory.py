"""The toolsets of an agent, the names that its model calls their tools by, and their steps."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from attrs import evolve
from pydantic_ai import Agent, Tool, ToolDefinition
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    DynamicToolset,
    ExternalToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    WrapperToolset,
)
from pydantic_core import to_json

from exagent import Approval
from exagent.adapters import StepOptions, ToolStep, ToolTable
from exagent.integrations.pydantic_ai.refusals import refusal

Toolset = AbstractToolset[Any]

FRAMEWORK = ("pydantic_ai",)


class Leaf(NamedTuple):
    """A toolset that runs its own tools, and the wrappers that it is in, innermost first."""

    toolset: Toolset
    wrappers: tuple[Toolset, ...] = ()

    def name_of(self, name: str) -> str:
        """What the model calls the tool that has this name in the toolset."""
        for wrapper in self.wrappers:
            if isinstance(wrapper, PrefixedToolset):
                name = f"{wrapper.prefix}_{name}"
            elif isinstance(wrapper, RenamedToolset):
                name = next((new for new, old in wrapper.name_map.items() if old == name), name)
        return name


class Inventory:
    """What all the runs of one durable agent share."""

    def __init__(
        self,
        agent: Agent[Any, Any],
        options: Mapping[str, StepOptions] | None,
        operations: Collection[str],
    ) -> None:
        self.table = ToolTable(options, FRAMEWORK)
        self._asking: dict[str, ToolTable] = {}
        self.leaves = [leaf for toolset in agent.toolsets for leaf in _leaves_in(toolset)]
        self.names = set(operations)
        """Those that are known without listing the tools of a server or of a dynamic toolset."""
        _check_wrappers(agent)
        for name in operations:
            self.operation(name)
        is_complete = True
        for leaf in self.leaves:
            if isinstance(leaf.toolset, FunctionToolset):
                for own_name, tool in leaf.toolset.tools.items():
                    self.names.add(name := leaf.name_of(own_name))
                    check_durable(tool.tool_def)
                    self.table.step(name, *_identity_of(tool), about=tool.description)
            elif isinstance(leaf.toolset, DynamicToolset) or is_mcp(leaf.toolset):
                is_complete = False
                if getattr(leaf.toolset, "sampling_model", None):
                    raise refusal("sampling_model", "Its requests would be outside the budget.")
            else:
                check_runs_nothing(leaf.toolset)
        if is_complete:
            self.table.check_names(self.names)

    def find(self, toolset_id: str, own_name: str, called: str) -> tuple[Toolset, str]:
        """A tool's toolset and full name. One toolset may be there under several prefixes."""
        leaves = [leaf for leaf in self.leaves if leaf.toolset.id == toolset_id]
        if not leaves:
            raise refusal(f"the late toolset {toolset_id!r}", "Add it before calling durable.")
        names = [leaf.name_of(own_name) for leaf in leaves]
        return leaves[0].toolset, called if called in names else names[0]

    def step(
        self, name: str, toolset: Toolset, own_name: str, tool: ToolDefinition, must_ask: bool
    ) -> ToolStep:
        """A tool's step. With `must_ask` it needs approval, whatever its options say."""
        table = self.table
        if must_ask:
            if name not in self._asking:
                options = table.options(name)
                policy = options.get("approval")
                always = evolve(policy, when=True) if isinstance(policy, Approval) else True
                self._asking[name] = ToolTable({name: options | {"approval": always}}, FRAMEWORK)
            table = self._asking[name]
        if isinstance(toolset, FunctionToolset):
            return table.step(name, *_identity_of(toolset.tools[own_name]), about=tool.description)
        maker = toolset.toolset_func if isinstance(toolset, DynamicToolset) else _server(toolset)
        return table.step(
            name,
            [maker, own_name, tool.description],
            tool.parameters_json_schema,
            about=tool.description,
        )

    def operation(self, name: str) -> ToolStep:
        """The step for an operation of a capability, which is a write unless it is listed."""
        return self.table.step(name, name, {})


def is_mcp(toolset: Toolset) -> bool:
    # The class cannot be imported unless the framework's own extra for MCP is installed.
    return any(kind.__name__ == "MCPToolset" for kind in type(toolset).__mro__)


def check_durable(tool: ToolDefinition) -> None:
    if tool.durable is False:
        raise refusal(
            f"the tool {tool.name} with durable=False",
            "It would run again whenever the run goes on. Give it the effect 'read' instead.",
        )


def check_runs_nothing(toolset: Toolset) -> Toolset:
    """Refuse a toolset that the framework makes no steps for, unless it needs none."""
    is_empty = isinstance(toolset, FunctionToolset) and not toolset.tools
    if is_empty or isinstance(toolset, ExternalToolset) or toolset.id == "<output>":
        return toolset
    raise refusal(
        f"the toolset {toolset.label}",
        "Its calls would be no steps. Give it to the agent as "
        "DynamicToolset(lambda ctx: toolset, id=...).",
    )


def _check_wrappers(agent: Agent[Any, Any]) -> None:
    """A capability may bring tools of its own in the toolset that it wraps around the others."""
    if wrapped := agent.root_capability.get_wrapper_toolset(FunctionToolset()):
        wrapped.visit_and_replace(check_runs_nothing)


def _leaves_in(toolset: Toolset, wrappers: tuple[Toolset, ...] = ()) -> Iterator[Leaf]:
    if isinstance(toolset, CombinedToolset):
        for each in toolset.toolsets:
            yield from _leaves_in(each, wrappers)
    elif isinstance(toolset, WrapperToolset):
        yield from _leaves_in(toolset.wrapped, (toolset, *wrappers))
    else:
        yield Leaf(toolset, wrappers)


def _identity_of(tool: Tool[Any]) -> tuple[object, Any, Callable[[Any], Mapping[str, Any]]]:
    return tool.function, tool.function_schema.json_schema, partial(_parse, tool)


def _parse(tool: Tool[Any], args: Any) -> Mapping[str, Any]:
    schema = tool.function_schema
    values: dict[str, Any] = schema.validator.validate_json(to_json(args))
    # The fields of a lone model are the tool's arguments, as its schema shows them.
    whole = values.get(schema.single_arg_name or "")
    if whole is None:
        return values
    fields = dict(getattr(whole, "__dict__", whole if isinstance(whole, dict) else values))
    is_wrapped = args.keys() == {schema.single_arg_name} and not args.keys() <= fields.keys()
    return fields | values if is_wrapped else fields


def _server(toolset: Any) -> list[str]:
    transport = toolset.client.transport
    return [toolset.id, *(str(getattr(transport, each, "")) for each in ("url", "command", "args"))]
