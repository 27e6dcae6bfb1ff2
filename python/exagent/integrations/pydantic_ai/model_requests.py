"""Makes a step of a model request, which is then reserved, capped, streamed and settled."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_ai import ModelAPIError, ModelHTTPError, ModelSettings, RunContext, messages
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.durable_exec import DurableOperation, ModelRequestParams, durable_unit_scope
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel

from exagent import (
    Context,
    ModelRequest,
    ModelResponse,
    ModelUnavailable,
    RunError,
    Usage,
    current_context,
)
from exagent.adapters import ModelInfo, ModelSteps, Prices, price_of
from exagent.integrations.pydantic_ai import refusals
from exagent.integrations.pydantic_ai.prompts import prompt_of

SENDING: ContextVar[ModelRequest | None] = ContextVar("sending", default=None)
STATUS = re.compile(r"HTTP (\d+): ")


class ModelRequests:
    """The requests of one entry of the workflow."""

    def __init__(self, ctx: Context, name: str, price: Prices) -> None:
        self._ctx, self._steps, self._name, self._price = ctx, ModelSteps(ctx), name, price
        self.models: dict[str, Model] = {}
        """The latest model of each name, since an operation gives only the name."""

    async def result(
        self, operation: DurableOperation[Any, Any, Any], name: str, params: ModelRequestParams
    ) -> Any:
        """The framework's response, which is rebuilt from the journal even when it is new."""

        async def send(request: ModelRequest) -> ModelResponse:
            SENDING.set(request)
            try:
                with durable_unit_scope():
                    result = await operation.handler(params)
            except ModelHTTPError as error:
                if error.in_stream:  # Whatever its status says, the request has been accepted.
                    raise ModelUnavailable(
                        f"HTTP {error.status_code}: {error}", sent=True
                    ) from error
                raise
            return _ours(getattr(result, "response", result), operation.result_codec.dump(result))

        # An agent that one of its own tools runs makes its requests as steps of that tool.
        steps = self._steps if (ctx := current_context()) is self._ctx else ModelSteps(ctx)
        info = self._info(self.models[name], params)
        try:
            response = await steps.request(self._name, info, prompt_of(params), send)
        except RunError as error:
            if not (info.has_fallback and error.reason == "model_error"):
                raise
            if status := STATUS.match(error.detail):
                raise ModelHTTPError(int(status[1]), name, error.detail) from error
            raise ModelAPIError(name, error.detail) from error
        return operation.result_codec.load(response.native)

    def _info(self, model: Model, params: ModelRequestParams) -> ModelInfo:
        refusals.check_model(model)
        name, url = model.model_name, model.base_url
        settings: dict[str, Any] = {**(model.settings or {}), **(params.model_settings or {})}
        billed = refusals.billed_settings(settings)
        offered = params.model_request_parameters.native_tools
        # For one that the model lacks, the framework has a local tool or raises.
        supported = tuple(model.profile.get("supported_native_tools", ())) if offered else ()
        if tools := refusals.native_tools(each for each in offered if isinstance(each, supported)):
            billed["tools"] = [*billed.get("tools", ()), *tools]
        return ModelInfo(
            name,
            price_of(name, self._price, url),
            settings.get("max_tokens"),
            provider=model.system,
            settings=billed,
            has_fallback=_has_fallback(params),
        )


class CappedModel(WrapperModel):
    """Stands next to the model, so that no other capability's settings can lift the cap."""

    async def request(
        self,
        history: list[messages.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        /,
    ) -> messages.ModelResponse:
        if (request := SENDING.get()) and request.emit and _can_stream(self.wrapped):
            async with self.request_stream(history, settings, parameters) as stream:
                return stream.get()
        return await self.wrapped.request(history, self._capped(settings), parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        history: list[messages.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
        /,
    ) -> AsyncIterator[StreamedResponse]:
        request, capped = SENDING.get(), self._capped(settings)
        async with self.wrapped.request_stream(history, capped, parameters, run_context) as stream:
            if request is None or request.emit is None:
                yield stream
                return
            names: dict[int, str] = {}
            async for event in stream:
                _emit(request.emit, event, names)
        # A stream has one reader, so the framework's own handlers get each part whole.
        yield CompletedStreamedResponse(
            stream.get(),
            model_request_parameters=stream.model_request_parameters,
            replay_events=True,
        )

    def _capped(self, settings: ModelSettings | None) -> ModelSettings | None:
        if (request := SENDING.get()) is None:
            return settings
        # An SDK's own retry would be a request that nothing has been reserved for.
        capped: ModelSettings = {**(settings or {}), "max_retries": 0}
        if request.max_tokens is not None:
            capped["max_tokens"] = request.max_tokens
        return capped


def _can_stream(model: Model) -> bool:
    model = refusals.innermost(model)
    has_method = type(model).request_stream is not Model.request_stream
    return has_method and getattr(model, "stream_function", True) is not None


def _emit(emit: Any, event: object, names: dict[int, str]) -> None:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)) if text:
            emit.text(text)
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)) if text:
            emit.text(text)
        case (
            messages.PartStartEvent(part=messages.ThinkingPart(content=thought))
            | messages.PartDeltaEvent(delta=messages.ThinkingPartDelta(content_delta=thought))
        ) if thought:
            emit.thinking(thought)
        case messages.PartStartEvent(index=index, part=messages.ToolCallPart() as call):
            names[index] = call.tool_name
            if call.args:
                text = call.args if isinstance(call.args, str) else call.args_as_json_str()
                emit.arguments(index, call.tool_name, text)
        case messages.PartDeltaEvent(
            index=index, delta=messages.ToolCallPartDelta(args_delta=str(text))
        ) if index in names:
            emit.arguments(index, names[index], text)


def _ours(response: messages.ModelResponse, native: Any) -> ModelResponse:
    used = response.usage
    usage = Usage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cached_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
        long_cache_write_tokens=used.details.get("ephemeral_1h_input_tokens", 0),
    )
    return ModelResponse(
        response.text or "",
        finish="length" if response.finish_reason == "length" else "stop",
        usage=usage,
        native=native,
    )


def _has_fallback(params: ModelRequestParams) -> bool:
    """The last model's outage stops the run, as any agent's does, so that it can be resumed."""
    root = params.run_context.root_capability
    chains = refusals.capabilities_in(root, ModelFallback) if root else []
    return params.attempt <= sum(len(chain.models) for chain in chains)
