"""Makes a workflow that calls `Runner.run` on copies of the user's agents."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from agents import (
    Agent,
    Model,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    RunErrorHandlers,
    RunHooks,
    Runner,
    UserError,
)

from exagent import Context, DefinitionError, ExAgentError, InvalidInput, Workflow
from exagent.adapters import AdapterOptions, Prices, StepOptions, ToolTable, agent_workflow
from exagent.integrations.openai_agents.entry import ENTRY, Entry
from exagent.integrations.openai_agents.guardrails import input_step, output_step
from exagent.integrations.openai_agents.models import DurableModel, DurableProvider
from exagent.integrations.openai_agents.refusals import check_config
from exagent.integrations.openai_agents.team import Team


class RunOptions(TypedDict, total=False):
    """The options of `Runner.run` that a durable agent takes."""

    max_turns: int | None
    hooks: RunHooks[Any] | None
    run_config: RunConfig
    error_handlers: RunErrorHandlers[Any] | None


def durable(
    agent: Agent[Any],
    *,
    tools: Mapping[str, StepOptions] | None = None,
    price: Prices = None,
    agents: Sequence[Agent[Any]] = (),
    run_options: RunOptions | None = None,
    **options: Unpack[AdapterOptions],
) -> Workflow[Any, Any]:
    """Make a workflow of `agent`, in which each request, tool call and guardrail is a step.

    `tools` has options by the name of a tool, and a tool that has none is a write. `price` is the
    price of all models, or a dict by their names. `agents` are the targets of `handoff(...)`, which
    the SDK does not reveal. The agents are copied, so later changes to them have no effect.
    """
    if not isinstance(agent, Agent):
        raise DefinitionError(f"durable takes an Agent of the OpenAI Agents SDK, not {agent!r}.")
    given: dict[str, Any] = {**(run_options or {})}
    for name in sorted(given.keys() - RunOptions.__optional_keys__):
        raise DefinitionError(
            f"run_options cannot have {name!r}. It takes max_turns, hooks, run_config and "
            "error_handlers. Give the context as `deps`, and any history as the run's input."
        )
    config = given.get("run_config") or RunConfig()
    check_config(config)
    team = Team(agent, agents, tools, price)
    given["run_config"] = _durable_config(config, team.table, price)
    if not team.has_unseen_tools:
        team.table.check_names(team.table.names)

    async def loop(ctx: Context, prompt: Any) -> Any:
        if not isinstance(prompt, str | list):
            raise InvalidInput(f"The input of {agent.name} is a text or a list of input items.")
        ENTRY.set(Entry(ctx, agent))
        await team.check_names(ctx.deps)
        try:
            result = await Runner.run(team.first, prompt, context=ctx.deps, **given)
        except UserError as error:
            # The SDK wraps whatever a tool raises.
            if not isinstance(cause := error.__cause__, ExAgentError):
                raise
            raise cause from cause.__cause__
        return result.final_output

    return agent_workflow(loop, agent.name, team.table, team.output_type, **options)


def _durable_config(config: RunConfig, table: ToolTable, price: Prices) -> RunConfig:
    # This also turns off the retries of the OpenAI client, which would be outside the budget.
    no_retries = ModelSettings(retry=ModelRetrySettings(max_retries=0))
    model = config.model
    return dataclasses.replace(
        config,
        model=DurableModel(model, price) if isinstance(model, Model) else model,
        model_provider=DurableProvider(config.model_provider, price),
        model_settings=(config.model_settings or ModelSettings()).resolve(no_retries),
        input_guardrails=[input_step(it, table) for it in config.input_guardrails or ()],
        output_guardrails=[output_step(it, table) for it in config.output_guardrails or ()],
    )
