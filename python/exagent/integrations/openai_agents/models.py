"""Makes each request to one of the SDK's models a step."""

import asyncio
import dataclasses
import os
from contextlib import suppress
from typing import Any, NoReturn

import agents
from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelSettings,
    ModelTracing,
    MultiProvider,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Tool,
    TResponseInputItem,
)

from exagent import DefinitionError, ModelRequest, ModelResponse
from exagent.adapters import ModelInfo, Prices, price_of
from exagent.integrations.openai_agents.entry import ENTRY
from exagent.integrations.openai_agents.prompts import part_for, preamble
from exagent.integrations.openai_agents.refusals import extra_settings
from exagent.integrations.openai_agents.replies import rebuilt, stored, streamed

CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
CUT_OFF = ("finish_reason='length'", "reason='max_output_tokens'")
"""The SDK raises for some replies that reach the cap, and only its message says why."""


class DurableProvider(ModelProvider):
    """Gives durable models for those that agents name."""

    def __init__(self, provider: ModelProvider, prices: Prices) -> None:
        self._provider, self._prices = provider, prices

    def get_model(self, model_name: str | None) -> Model:
        model, url = self._provider.get_model(model_name), None
        is_openai = isinstance(model, OpenAIResponsesModel | OpenAIChatCompletionsModel)
        if is_openai and type(self._provider) is MultiProvider:
            url = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        return DurableModel(model, self._prices, url)


class DurableModel(Model):
    """Gives a response from the journal, or else asks the user's model within the budget."""

    def __init__(self, model: Model, prices: Prices, url: str | None = None) -> None:
        """`url` serves to find a list price. The SDK's OpenAI models do not reveal their own."""
        name = getattr(model, "model", None)
        self._model, self._name = model, name if isinstance(name, str) else type(model).__name__
        self._price = price_of(self._name, prices, url or getattr(model, "base_url", None))

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    def stream_response(self, *args: Any, **options: Any) -> NoReturn:
        raise DefinitionError("Stream a durable agent with `rt.stream`.")

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        tracing: ModelTracing,
        **others: Any,
    ) -> agents.ModelResponse:
        entry = ENTRY.get()
        timeout = entry.agent.model_settings.timeout

        async def send(request: ModelRequest) -> ModelResponse:
            settings = _capped(model_settings, request)
            args = system_instructions, input, settings, tools, output_schema, handoffs, tracing
            try:
                async with asyncio.timeout(timeout):
                    reply = None
                    with suppress(NotImplementedError):  # A model of the user's may not stream.
                        if request.emit:
                            events = self._model.stream_response(*args, **others)
                            reply = await streamed(events, request.emit)
                    reply = reply or await self._model.get_response(*args, **others)
            except ModelBehaviorError as error:
                if not any(words in str(error) for words in CUT_OFF):
                    raise
                return ModelResponse(finish="length", native={"error": str(error)})
            return stored(reply, request.max_tokens)

        items = [{"content": input}] if isinstance(input, str) else input
        prompt = [preamble(system_instructions, tools, handoffs, output_schema)]
        prompt += (part_for(item, entry.reasoning_tokens) for item in items)
        info = self._info(model_settings, tools)
        reply = rebuilt((await entry.requests.request(entry.agent.name, info, prompt, send)).native)
        thoughts = (item.id for item in reply.output if item.type == "reasoning")
        if (first := next(thoughts, None)) is not None:
            entry.reasoning_tokens[first] = reply.usage.output_tokens_details.reasoning_tokens
        return reply

    def _info(self, settings: ModelSettings, tools: list[Tool]) -> ModelInfo:
        body = extra_settings(settings)
        cap = next((body[name] for name in CAPS if body.get(name)), settings.max_tokens)
        hosted = [{"type": each.name} for each in tools if not isinstance(each, FunctionTool)]
        billed = {
            "tools": hosted,
            "context_management": settings.context_management,
            "prompt_cache_options": settings.prompt_cache_options,
        }
        body |= {name: value for name, value in billed.items() if value}
        return ModelInfo(self._name, self._price, cap, settings=body)


def _capped(settings: ModelSettings, request: ModelRequest) -> ModelSettings:
    """A cap among the extra settings would override ours, so ours takes its place."""
    changes: dict[str, Any] = {}
    for field in ("extra_args", "extra_body"):
        extra = getattr(settings, field)
        if isinstance(extra, dict) and (names := extra.keys() & CAPS):
            changes[field] = extra | dict.fromkeys(names, request.max_tokens)
    changes["max_tokens"] = None if changes else request.max_tokens
    if request.emit and settings.include_usage is None:
        changes["include_usage"] = True
    return dataclasses.replace(settings, **changes)
