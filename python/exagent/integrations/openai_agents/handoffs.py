"""A `handoff(...)` may hide an `on_handoff` callback with effects, so it is a step."""

import inspect
import json
from typing import Any

import jsonschema_rs
from agents import Agent, Handoff, ModelBehaviorError, RunContextWrapper, handoff

from exagent import DefinitionError, ModelRetry, RunError
from exagent.adapters import ToolTable
from exagent.integrations.openai_agents.entry import ENTRY
from exagent.integrations.openai_agents.tools import call_step, is_tool_error

ELSEWHERE = {"exagent": "handed off to another agent"}
"""The step's value if the handoff has not led to the agent that it names."""


class _NotHandedOff(Exception):
    """Its message is for the model."""


def handoff_step(
    original: Handoff[Any, Any], target: Agent[Any], twin: Agent[Any], table: ToolTable
) -> Handoff[Any, Any]:
    """A handoff to `twin`, which is the copy of the original's `target`."""
    name, schema = original.tool_name, original.input_json_schema
    own = original.on_invoke_handoff
    source = own if inspect.isroutine(own) else {"handoff": original.agent_name}
    # Agents may pass a conversation back and forth.
    step = table.step(name, source, schema, defaults={"repeatable": True})

    async def invoke(context: RunContextWrapper[Any], text: str) -> Agent[Any]:
        async def run(args: Any) -> object:
            try:
                return None if await own(context, json.dumps(args)) is target else ELSEWHERE
            except ModelBehaviorError:
                # The callback may raise this too, but only after its input has been accepted.
                if jsonschema_rs.validator_for(schema, offline=True).is_valid(args):
                    raise
                raise ModelRetry(f"The arguments do not fit the schema of {name}.") from None

        result = await call_step(step, run, text)
        if result.status != "succeeded":
            raise _NotHandedOff(result.value)
        if result.value == ELSEWHERE:
            raise DefinitionError(
                f"The handoff {name} must lead to the agent {target.name!r} that `durable` was "
                "given. Use one handoff for each target."
            )
        ENTRY.get().handoff_note = result.note
        return twin

    def tell(context: RunContextWrapper[Any], error: Exception) -> Any:
        if isinstance(error, _NotHandedOff):
            return str(error)
        if original.failure_error_function and isinstance(error, RunError) and is_tool_error(error):
            return original.failure_error_function(context, error)
        raise error

    def transfer_message(agent: Any) -> str:
        return f"{ENTRY.get().handoff_note}\n{original.get_transfer_message(agent)}".lstrip()

    made = handoff(twin, tool_name_override=name, failure_error_function=tell)
    made.tool_description, made.input_json_schema = original.tool_description, schema
    made.strict_json_schema, made.is_enabled = original.strict_json_schema, original.is_enabled
    made.input_filter = original.input_filter
    made.nest_handoff_history = original.nest_handoff_history
    made.on_invoke_handoff = invoke
    made.get_transfer_message = transfer_message  # type: ignore[method-assign]
    return made
