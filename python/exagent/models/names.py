"""Builds a model from a name such as `"openai:gpt-6.2-sol"`."""

from exagent import models
from exagent.models.model import Model, Service
from exagent.models.quirks import VENDORS
from exagent.values.errors import DefinitionError

COMPATIBLE = {name: vendor.chat_url for name, vendor in VENDORS.items() if vendor.chat_url}
"""The base URL of each vendor that is reached through Chat Completions."""
OWN = {
    "openai": "OpenAIResponses",
    "openai-responses": "OpenAIResponses",
    "openai-chat": "OpenAIChat",
    "anthropic": "Anthropic",
}


def as_model(model: Model | str) -> Model:
    if isinstance(model, Model):
        return model
    provider, _, name = (model if isinstance(model, str) else "").partition(":")
    provider = provider.strip().lower()
    if not name.strip() or provider not in OWN | COMPATIBLE:
        forms = ", ".join(f"'{each}:<name>'" for each in OWN | COMPATIBLE)
        raise DefinitionError(f"A model is a Model or one of {forms}, not {model!r}.")
    if provider in OWN:
        own: Model = getattr(models, OWN[provider])(name)
        return own
    return models.OpenAIChat(
        name, service=Service(provider, provider.upper(), COMPATIBLE[provider])
    )
