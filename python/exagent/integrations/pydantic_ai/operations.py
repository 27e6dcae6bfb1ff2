"""Makes a step of each operation that is neither a model request nor a tool call."""

from typing import Any

from pydantic_ai import ModelRetry
from pydantic_ai import durable_exec as ids
from pydantic_ai.durable_exec import DurableOperation, durable_unit_scope

from exagent import Context, current_context
from exagent.adapters import ToolStep
from exagent.integrations.pydantic_ai.inventory import Inventory
from exagent.integrations.pydantic_ai.tool_calls import opened, sealed

RETRY = "pydantic_ai:retry"
SHOWN = 200

STEPS = {
    # These only ask, so they may ask again.
    ids.ToolsetGetToolsId: ToolStep("list_tools", effect="read"),
    ids.ToolsetGetInstructionsId: ToolStep("get_instructions", effect="read"),
    ids.ToolsetValidateToolArgumentsId: ToolStep("validate_arguments", effect="read"),
    ids.ModelCountTokensId: ToolStep("count_tokens", effect="read"),
    # A handler sees a model's events again when a request is retried, so it must bear repeats.
    ids.EventStreamHandlerId: ToolStep("handle_event", effect="idempotent"),
    # A response that has been cancelled twice is as one that has been cancelled once.
    ids.ModelCancelSuspendedResponseId: ToolStep("cancel_response", effect="idempotent"),
}
UNKNOWN = ToolStep("operation")
"""What a later version of the framework adds may change anything, so it is a write."""


def name_of(operation: ids.CapabilityOperationId) -> str:
    """The name under which `tools=` gives options to an operation of a capability."""
    return f"{operation.capability_id}.{operation.operation}"


async def perform(
    ctx: Context, inventory: Inventory, operation: DurableOperation[Any, Any, Any], params: Any
) -> Any:
    """Give the operation's result, from the journal if it is there."""
    if current_context() is not ctx:  # The step that this is in will store what comes of it.
        return await operation.handler(params)

    async def body(_: Any) -> object:
        try:
            with durable_unit_scope():
                return sealed([operation.result_codec.dump(await operation.handler(params))])
        except ModelRetry as error:
            return {RETRY: error.message}

    id = operation.operation_id
    if isinstance(id, ids.CapabilityOperationId):
        step = inventory.operation(name_of(id))
    else:
        step = STEPS.get(type(id), UNKNOWN)
    stored = await ctx.run(step.with_function(body), _identity(id, params))
    if envelope := opened(stored):
        return operation.result_codec.load(envelope[0])
    if isinstance(stored, dict) and RETRY in stored:
        raise ModelRetry(stored[RETRY])
    # A person or a reconciler has given the value.
    is_capability = isinstance(id, ids.CapabilityOperationId)
    return operation.result_codec.load(
        {"value": stored, "usage_delta": {}} if is_capability else None
    )


def _identity(id: object, params: Any) -> dict[str, Any]:
    """What tells this step from those that run beside it, and is the same on every entry.

    An argument that is an object may hold the time, so only the simple ones count.
    """
    run_context = getattr(params, "run_context", None) or getattr(params, "ctx", None)
    arguments = {
        name: value[:SHOWN] if isinstance(value, str) else value
        for name, value in getattr(params, "arguments", {}).items()
        if type(value) in (str, int, bool)
    }
    identity = {
        "toolset": getattr(id, "toolset_id", None),
        "call": getattr(run_context, "tool_call_id", None),
        "arguments": arguments,
    }
    return {name: value for name, value in identity.items() if value}
