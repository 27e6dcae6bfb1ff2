"""Prepares a model request: computed instructions, the tools of toolsets, and `before_model`."""

from attrs import evolve

from exagent.core import (
    Instruct,
    Instructed,
    Relist,
)
from exagent.core.rules.tokens import token_bound
from exagent.definitions.agent import NOT_SETTINGS
from exagent.definitions.context import Context
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.toolsets import checked_tools
from exagent.models.model import CAPS
from exagent.runtime.execute.env import ExecutionEnv
from exagent.runtime.host.machine import invoke
from exagent.values.messages import (
    OUTPUT_TOOL,
    ModelRequest,
    ToolSpec,
)
from exagent.values.normalise import normalise


async def prepare_request(work: Instruct, env: ExecutionEnv) -> Instructed:
    agent = env.catalog.agents[work.definition]
    text = (
        await invoke(agent.instructions, env.ctx(work))
        if callable(agent.instructions)
        else agent.instructions
    )
    added = await list_tools(work, env, env.ctx(work)) if agent.toolsets else []
    tools = with_tools(agent.request.tools, added) if added else agent.request.tools
    first = request = evolve(
        agent.request, messages=work.messages, step=work.step, instructions=text, tools=tools
    )
    for hook in agent.chains.before_model:
        request = evolve(request, settings=dict(request.settings))  # The hook may change this.
        request = await invoke(hook(env.ctx(work), {"request": request})) or request
        if not isinstance(request, ModelRequest):
            raise TypeError(f"before_model returns a request or None, not {type(request).__name__}")
    if not isinstance(request.instructions, str):
        raise TypeError(f"instructions must be text, not {type(request.instructions).__name__}")
    names = [spec.name for spec in request.tools]
    settings = dict.fromkeys(first.settings) | dict(request.settings)
    changed = {key: value for key, value in settings.items() if value != first.settings.get(key)}
    kept = evolve(request, instructions=text, tools=first.tools, settings=first.settings) == first
    if not (kept and all(spec in first.tools for spec in request.tools)):
        raise TypeError("before_model may change only instructions and settings, and drop tools")
    if unfit := changed.keys() & {*CAPS, *NOT_SETTINGS}:
        raise TypeError(f"before_model may not change the setting {min(unfit)!r}")
    for model in agent.models if changed else ():
        model.extras(request.settings)  # It raises for settings that cannot be sent.
    sizes = (token_bound([it.name, it.description, it.schema]) for it in added if it.name in names)
    return Instructed(
        at=env.host.time(),
        node=work.node,
        instructions=normalise(request.instructions),
        tools=names if agent.toolsets or len(set(names)) < len(first.tools) else None,
        settings=normalise(changed) or None,
        tokens=sum(sizes) or None,
    )


async def list_tools(work: Instruct | Relist, env: ExecutionEnv, ctx: Context) -> list[ToolSpec]:
    """Ask an agent's toolsets for their tools, and put those in the catalog."""
    toolsets, tools = env.catalog.agents[work.definition].toolsets, list[Tool]()
    for toolset in toolsets:
        tools += checked_tools(await invoke(toolset.bind(ctx)))
    env.catalog.offer(work.definition, work.node, tools)
    return [tool.spec for tool in tools]


def with_tools(specs: tuple[ToolSpec, ...], more: list[ToolSpec]) -> tuple[ToolSpec, ...]:
    """The output tool stays the last, since a request may require the model to call that one."""
    others = len(specs) - (bool(specs) and specs[-1].name == OUTPUT_TOOL)
    return (*specs[:others], *more, *specs[others:])
