"""Makes a workflow of a function that runs another framework's loop."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack

from exagent.adapters.tool_steps import ToolTable
from exagent.definitions.context import Context
from exagent.definitions.tool_options import legal
from exagent.definitions.workflows import Workflow
from exagent.values.budget import Budget

Out = TypeVar("Out")


class AdapterOptions(TypedDict, total=False):
    """The options that every `durable` takes beside `tools` and `price`."""

    name: str
    """The name by which stored runs find it. By default it is the agent's own."""
    budget: Budget | None
    permissions: Mapping[str, str] | None


def agent_workflow(
    loop: Callable[[Context, Any], Awaitable[Out]],
    own_name: str,
    tools: ToolTable,
    output: Any = str,
    /,
    **options: Unpack[AdapterOptions],
) -> Workflow[Out, Any]:
    """A workflow that calls `loop(ctx, prompt)`, and whose stored output is rebuilt as `output`.

    Permissions are matched against the steps that `tools` has made so far.
    """

    async def run(ctx: Context, prompt: Any) -> Any:
        return await loop(ctx, prompt)

    run.__annotations__["return"] = output
    options.setdefault("name", legal(own_name)[:64])
    made: Workflow[Out, Any] = Workflow(run, uses=tools.steps, **options)
    made.input_type = str  # As a tool it takes a prompt, as an agent does.
    return made
