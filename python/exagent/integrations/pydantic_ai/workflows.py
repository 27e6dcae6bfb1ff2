"""Makes the workflow, and refuses an agent that it could not keep its promises for."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Union, Unpack, get_origin, get_type_hints

from pydantic import TypeAdapter
from pydantic_ai import Agent, AgentRetries, ModelSettings, UsageLimits, UserError
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.durable_exec import conversation_id_from_run_id
from pydantic_ai.messages import ModelMessagesTypeAdapter, UserContent
from pydantic_ai.models import Model
from pydantic_ai.output import NativeOutput, PromptedOutput, TextOutput, ToolOutput

from exagent import Context, DefinitionError, InvalidInput, Workflow
from exagent.adapters import AdapterOptions, Prices, StepOptions, agent_workflow
from exagent.integrations.pydantic_ai.capability import Durability, Entry
from exagent.integrations.pydantic_ai.inventory import Inventory
from exagent.integrations.pydantic_ai.model_requests import ModelRequests
from exagent.integrations.pydantic_ai.refusals import capabilities_in, check_agent

Out = TypeVar("Out")

CONTENT = TypeAdapter(list[UserContent])


class RunOptions(TypedDict, total=False):
    """The options of `Agent.run` that every run of a durable agent may be given."""

    usage_limits: UsageLimits
    model_settings: ModelSettings
    instructions: str
    retries: int | AgentRetries
    metadata: dict[str, Any]
    event_stream_handler: EventStreamHandler[Any]


def durable(
    agent: Agent[Any, Out],
    *,
    tools: Mapping[str, StepOptions] | None = None,
    price: Prices = None,
    run_options: RunOptions | None = None,
    **options: Unpack[AdapterOptions],
) -> Workflow[Out, Any]:
    """Make a workflow that runs `agent`, which is left as it is.

    `tools` gives the options of `@tool` by each tool's name, and a tool that has none is a write.
    `price` is that of every model, or a dict by model name. The workflow's input is a text, or the
    JSON of a list of user content or of messages.
    """
    given: dict[str, Any] = dict(run_options or {})
    if unknown := given.keys() - RunOptions.__optional_keys__:
        known = ", ".join(sorted(RunOptions.__optional_keys__))
        raise DefinitionError(f"run_options cannot have {min(unknown)!r}. It may have: {known}.")
    check_agent(agent, price, given.get("model_settings"))
    name = agent.name or options.get("name", "agent")
    added = _added_to(agent, name, given.pop("event_stream_handler", None))
    try:
        bound = added[0].for_agent(agent) if added else agent.root_capability
    except UserError as error:
        raise DefinitionError(f"{name} cannot be made durable. {error}") from None
    (durability,) = capabilities_in(bound, Durability)
    inventory = Inventory(agent, tools, durability.operation_names)

    async def loop(ctx: Context, prompt: Any) -> Out:
        # The framework derives its waits from this id, so each entry must give it the same one.
        run_id = str(ctx.uuid())
        with Entry(ctx, agent, inventory, ModelRequests(ctx, name, price)).entered():
            result = await agent.run(
                **_start_from(prompt),
                **given,
                deps=ctx.deps,
                capabilities=added,
                run_id=run_id,
                conversation_id=conversation_id_from_run_id(run_id),
                infer_name=False,
            )
        output: Out = result.output
        return output

    output_type = Union[tuple(_types_in(agent.output_type))]  # type: ignore[valid-type]  # noqa: UP007
    return agent_workflow(loop, name, inventory.table, output_type, **options)


def _added_to(
    agent: Agent[Any, Any], name: str, handler: EventStreamHandler[Any] | None
) -> list[Durability]:
    """The capability that each run is given, unless the agent has been built with one."""
    if Durability.from_agent(agent):
        if handler:
            raise DefinitionError(f"Give event_stream_handler to the Durability that {name} has.")
        return []
    chains = capabilities_in(agent.root_capability, ModelFallback)
    fallbacks = [each for chain in chains for each in chain.models if isinstance(each, Model)]
    models = {f"fallback-{number}": model for number, model in enumerate(fallbacks, 1)}
    return [Durability(name=name, models=models, event_stream_handler=handler)]


def _start_from(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"user_prompt": prompt}
    if not isinstance(prompt, list):
        raise InvalidInput("The input is a text, or a list of user content or of messages.")
    if any(type(each) is dict and "parts" in each for each in prompt):
        return {"message_history": ModelMessagesTypeAdapter.validate_python(prompt)}
    return {"user_prompt": CONTENT.validate_python(prompt)}


def _types_in(spec: Any) -> Iterator[Any]:
    """The types of the values that an agent with this `output_type` may end with."""
    if isinstance(spec, Sequence):
        for each in spec:
            yield from _types_in(each)
    elif isinstance(spec, ToolOutput):
        yield from _types_in(spec.output)
    elif isinstance(spec, NativeOutput | PromptedOutput):
        yield from _types_in(spec.outputs)
    elif isinstance(spec, TextOutput):
        yield from _types_in(spec.output_function)
    elif inspect.isroutine(spec):
        try:
            yield get_type_hints(spec).get("return", Any)
        except NameError:
            yield Any
    else:
        yield spec if spec is None or isinstance(spec, type) or get_origin(spec) else Any
