"""The durability capability, which hands each of the framework's operations to a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolDefinition,
)
from pydantic_ai import durable_exec as ids
from pydantic_ai.capabilities import WrapToolExecuteHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
)
from pydantic_ai.models import Model, ModelRequestContext

from exagent import Context, current_context
from exagent.integrations.pydantic_ai import operations
from exagent.integrations.pydantic_ai.inventory import (
    Inventory,
    Toolset,
    check_durable,
    check_runs_nothing,
)
from exagent.integrations.pydantic_ai.model_requests import CappedModel, ModelRequests
from exagent.integrations.pydantic_ai.refusals import COMPACTION, refusal
from exagent.integrations.pydantic_ai.tool_calls import Asked, ToolCall

ENTRY: ContextVar["Entry"] = ContextVar("entry")
ASKED: ContextVar[Asked] = ContextVar("asked")


@dataclass
class Entry:
    """The state of one entry of the workflow."""

    ctx: Context
    agent: Agent[Any, Any]
    inventory: Inventory
    requests: ModelRequests
    listed: set[str] = field(default_factory=set)
    """The names of the tools that servers and dynamic toolsets have listed."""
    unapproved: set[str] = field(default_factory=set)
    """The ids of the calls for which the framework wants an approval that nobody has given."""
    output_tools: set[str] = field(default_factory=set)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = ENTRY.set(self)
        try:
            yield
        finally:
            ENTRY.reset(token)

    async def perform(self, operation: DurableOperation[Any, Any, Any], params: Any) -> Any:
        inventory = self.inventory
        match id := operation.operation_id:
            case ids.ModelRequestId():
                inventory.table.check_names(inventory.names | self.listed)
                return await self.requests.result(operation, id.model_name, params)
            case ids.ToolsetCallToolId():
                call = ToolCall(inventory, operation, params)
                return await call.result(id.toolset_id, ASKED.get())
            case ids.ModelCompactMessagesId():
                raise refusal("its provider compact the history", COMPACTION)
            case _:
                result = await operations.perform(self.ctx, inventory, operation, params)
        if isinstance(id, ids.ToolsetGetToolsId):
            leaves = [leaf for leaf in inventory.leaves if leaf.toolset.id == id.toolset_id]
            names = getattr(result, "tools", result)
            self.listed |= {leaf.name_of(name) for leaf in leaves for name in names}
        return result


@dataclass
class _Bound:
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        return await ENTRY.get().perform(self.operation, params)


class _Backend(DurableOperationBackend[dict[str, Any]]):
    """The framework's simpler backends hide an operation's parameters, which a step needs."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> _Bound:
        if isinstance(operation.operation_id, ids.CapabilityOperationId):
            self.names.add(operations.name_of(operation.operation_id))
        return _Bound(operation)

    def config_for_tool(self, operation: object, *, tool: object, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class Durability(BaseDurabilityCapability[Any]):
    """The capability that `durable` adds to each run. Outside such a run it does nothing.

    Build the agent with one of your own only to register further `models=`.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="exagent",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
    )

    @cached_property
    def _backend(self) -> _Backend:
        return _Backend()

    @property
    def operation_names(self) -> set[str]:
        """The operations of the other capabilities of the agent that this one is bound to."""
        return self._backend.names

    @property
    def in_durable_context(self) -> bool:
        return (entry := ENTRY.get(None)) is not None and entry.agent is self.agent

    def get_durable_operation_backend(self) -> _Backend:
        return self._backend

    async def durable_sleep(self, seconds: float) -> None:
        await current_context().sleep(seconds)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return CappedModel(model) if self.in_durable_context else None

    def get_wrapper_toolset(self, toolset: Toolset) -> Toolset | None:
        wrapped = super().get_wrapper_toolset(toolset)
        if self.in_durable_context:
            # The framework's durable toolsets do not let this in, so it visits only the others.
            (wrapped or toolset).visit_and_replace(check_runs_nothing)
        return wrapped

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        if self.in_durable_context:
            for each in tool_defs:
                if each.name in ENTRY.get().inventory.names:
                    check_durable(each)
        return await super().prepare_tools(ctx, tool_defs)

    async def prepare_output_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        if self.in_durable_context:
            ENTRY.get().output_tools |= {each.name for each in tool_defs}
        return await super().prepare_output_tools(ctx, tool_defs)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.in_durable_context:
            ENTRY.get().requests.models[request_context.model.model_name] = request_context.model
        return await super().prepare_model_request(ctx, request_context)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Let calls that need approval go on to their steps, which will then ask a person."""
        if not (self.in_durable_context and requests.approvals):
            return None
        ENTRY.get().unapproved |= {call.tool_call_id for call in requests.approvals}
        return requests.build_results(approve_all=True)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        if not self.in_durable_context:
            return await handler(args)
        is_unapproved = ctx.tool_call_approved and call.tool_call_id in ENTRY.get().unapproved
        responses = (each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
        called = {each.tool_name for each in getattr(next(responses, None), "tool_calls", ())}
        asked = Asked(call, is_unapproved, bool(called & ENTRY.get().output_tools))
        token = ASKED.set(asked)
        try:
            return asked.with_note(await handler(args))
        finally:
            ASKED.reset(token)
