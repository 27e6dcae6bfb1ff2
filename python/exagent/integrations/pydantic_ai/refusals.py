"""What an agent may not have, because its cost has no bound or its effects would be in no step."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic_ai import Agent
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    ModelFallback,
    NativeCompaction,
    WrapperCapability,
)
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AbstractNativeTool

from exagent import DefinitionError, Price

Kind = TypeVar("Kind")

COMPACTION = "The provider takes no cap for it. Shorten the history with ProcessHistory."
CAPABILITIES: dict[type[Any], str] = {
    BatchModelRequests: "A batch is billed after its request has ended. Send ordinary requests.",
    NativeCompaction: COMPACTION,
}
HISTORY = "The provider would bill for a history that cannot be counted here. Leave it out."
OTHER_MODELS = "It brings in models whose cost is not known here. Leave it out."
CAP = "It would replace the cap. Use the setting max_tokens."
SETTINGS = {
    **dict.fromkeys(["previous_response_id", "conversation_id", "conversation"], HISTORY),
    "cached_content": HISTORY,
    **dict.fromkeys(["models", "preset", "agent_count"], OTHER_MODELS),
    **dict.fromkeys(["max_completion_tokens", "max_output_tokens"], CAP),
    "background": "The response would be billed after its request has ended. Leave it out.",
    "native_tools": "Give the agent its native tools as capabilities.",
    "interactions_native_tools": "Give the agent its native tools as capabilities.",
}
"""These are spelled without the prefix that names a provider."""
BILLED_SETTINGS = ("service_tier", "speed", "inference_geo", "context_management")
NATIVE_TOOLS = (
    *("web_search", "web_fetch", "x_search", "file_search", "tool_search"),
    *("code_execution", "image_generation", "memory", "computer"),
)
"""These change nothing outside the provider's sandbox, or are run by a function tool."""


def check_agent(agent: object, price: object, settings: Mapping[str, Any] | None) -> None:
    """Refuse what can be seen before a run. Each request is checked again as it is made."""
    if not isinstance(agent, Agent):
        raise DefinitionError(f"durable takes an Agent of Pydantic AI, not {agent!r}.")
    prices = price.values() if isinstance(price, Mapping) else [price]
    if not all(isinstance(each, Price | None) for each in prices):
        raise DefinitionError(f"price is a Price, or a dict of them by model name, not {price!r}.")
    root = agent.root_capability
    for kind, advice in CAPABILITIES.items():
        if capabilities_in(root, kind):
            raise refusal(kind.__name__, advice)
    fallbacks = [each for chain in capabilities_in(root, ModelFallback) for each in chain.models]
    for model in (agent.model, *fallbacks):
        if isinstance(model, Model):
            check_model(model)
            billed_settings(model.settings or {})
    for each in (agent.model_settings, root.get_model_settings(), settings):
        if isinstance(each, Mapping):
            billed_settings(each)
    native_tools(each for each in root.get_native_tools() if isinstance(each, AbstractNativeTool))


def check_model(model: Model) -> None:
    if isinstance(innermost(model), FallbackModel):
        raise refusal(
            "FallbackModel",
            "It sends to several models under one reservation. Use the capability ModelFallback.",
        )


def billed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that may add to the bill, as providers spell them."""
    extra = settings.get("extra_body")
    billed = dict(extra) if isinstance(extra, Mapping) else {}
    if "max_tokens" in billed:
        raise refusal("max_tokens in extra_body", CAP)
    for name, value in (*settings.items(), *billed.items()):
        for spelling in (name, name.partition("_")[2]) if value else ():
            if spelling in SETTINGS:
                raise refusal(f"the setting {name}", SETTINGS[spelling])
            if spelling in BILLED_SETTINGS:
                billed[spelling] = value
    return billed


def native_tools(tools: Iterable[AbstractNativeTool]) -> list[dict[str, Any]]:
    """The tools that a provider runs, as a request's settings would list them."""
    listed = []
    for tool in tools:
        if tool.kind not in NATIVE_TOOLS:
            raise refusal(
                type(tool).__name__,
                "The provider would act or spend outside any step. Use a tool that runs here, "
                "such as an MCPToolset.",
            )
        listed.append({"type": tool.kind, "max_uses": getattr(tool, "max_uses", None)})
    return listed


def refusal(what: str, advice: str) -> DefinitionError:
    return DefinitionError(f"A durable agent cannot have {what}. {advice}")


def capabilities_in(root: AbstractCapability[Any], kind: type[Kind]) -> list[Kind]:
    listed: list[Any] = []
    root.apply(listed.append)
    found = {}
    for each in listed:
        while isinstance(each, WrapperCapability):
            each = each.wrapped
        if isinstance(each, kind):
            found[id(each)] = each
    return [*found.values()]


def innermost(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model
