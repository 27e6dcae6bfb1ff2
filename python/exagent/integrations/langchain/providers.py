"""The settings of a chat model, which each provider's package names in its own way."""

from collections.abc import Mapping
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel

from exagent import DefinitionError
from exagent.adapters import ModelInfo, price_of
from exagent.integrations.langchain.entry import Entry

Chat = TypeVar("Chat", bound=BaseChatModel)
Settings = Mapping[str, Any]

CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "num_predict")
NAMES = ("model_name", "model", "model_id", "deployment_name")
URLS = ("base_url", "anthropic_api_url", "api_base", "endpoint")
BILLED = ("service_tier", "speed", "inference_geo", "context_management", "prompt_cache_options")
REFUSED = {
    "mcp_servers": "The provider could write without a step. Use `langchain.mcp` instead.",
    "conversation": "The history that the provider keeps has no bound. Send the messages instead.",
    "previous_response_id": "That history has no bound. Send the messages instead.",
}


def check_model(model: object) -> None:
    if not isinstance(model, BaseChatModel):
        raise DefinitionError(
            f"A durable agent needs a chat model, not a {type(model).__name__}. Give settings to "
            "the model itself, and use ModelFallbackMiddleware for fallbacks."
        )
    if type(model).model_fields.keys().isdisjoint(CAPS):
        raise DefinitionError(
            f"The output of {type(model).__name__} cannot be capped, since it has none of the "
            f"fields {', '.join(CAPS)}. Give it one that it obeys."
        )
    _settings(model, {})


def for_steps(model: Chat) -> Chat:
    """A copy that does not resend a request by itself, and that asks for the usage of a stream."""
    fields = vars(model)
    changes: dict[str, Any] = {"max_retries": 0} if "max_retries" in fields else {}
    if fields.get("stream_usage", False) is None:
        changes["stream_usage"] = True
    if root := fields.get("root_async_client"):
        changes["root_async_client"] = once = root.with_options(max_retries=0)
        if fields.get("async_client") is root.chat.completions:
            changes["async_client"] = once.chat.completions
    return model.model_copy(update=changes)


def model_info(model: BaseChatModel, kwargs: Settings, entry: Entry) -> ModelInfo:
    fields, settings = vars(model), _settings(model, kwargs)
    name = _first(settings, ["model"]) or _first(fields, NAMES) or type(model).__name__
    url = getattr(fields.get("root_async_client"), "base_url", None) or _first(fields, URLS)
    cap = _first(settings, CAPS) or _first(fields, CAPS)
    return ModelInfo(
        name,
        price_of(name, entry.price, url),
        cap if cap and cap > 0 else None,  # To Ollama, a negative number means no cap.
        settings=settings,
        has_fallback=entry.has_fallback,
    )


def capped(model: Chat, kwargs: Settings, cap: int | None) -> tuple[Chat, Settings]:
    """The model and the arguments of its call, with this cap wherever the user has put one."""
    if cap is None:
        return model, kwargs

    def lowered(place: Settings) -> dict[str, Any]:
        caps = {name: cap for name in CAPS if place.get(name)}
        inner = (name for name in ("model_kwargs", "extra_body") if place.get(name))
        return caps | {name: {**place[name], **lowered(place[name])} for name in inner}

    changes = lowered(vars(model))
    if not _first(_settings(model, kwargs), CAPS):
        changes[next(name for name in CAPS if name in type(model).model_fields)] = cap
    return model.model_copy(update=changes), {**kwargs, **lowered(kwargs)}


def _settings(model: BaseChatModel, kwargs: Settings) -> dict[str, Any]:
    """What is sent beside the prompt, as far as it can bear on the bill."""
    fields = vars(model)
    settings = {name: fields[name] for name in ("n", *BILLED, *REFUSED) if fields.get(name)}
    settings |= {**(fields.get("model_kwargs") or {}), **kwargs}
    settings |= settings.pop("extra_body", None) or fields.get("extra_body") or {}
    for name, advice in REFUSED.items():
        if settings.get(name):
            raise DefinitionError(f"A durable agent's model cannot be given `{name}`. {advice}")
    if settings.get("n") not in (None, 1):
        raise DefinitionError("A run takes one reply, so its model cannot be given `n`.")
    settings["tools"] = [each for each in settings.get("tools") or () if isinstance(each, dict)]
    return settings


def _first(place: Settings, names: Any) -> Any:
    return next((place[name] for name in names if place.get(name)), None)
