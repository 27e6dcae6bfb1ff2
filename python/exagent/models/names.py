"""Models from names such as `"openai:gpt-6.2-sol"`."""

from exagent import models
from exagent.models.model import Model, Service
from exagent.values.errors import DefinitionError

COMPATIBLE = {
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "deepseek": "https://api.deepseek.com",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}
"""These speak Chat Completions."""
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
        known = ", ".join(f"'{each}:<name>'" for each in OWN | COMPATIBLE)
        raise DefinitionError(f"A model is a Model or one of {known}, not {model!r}.")
    if provider in OWN:
        own: Model = getattr(models, OWN[provider])(name)
        return own
    return models.OpenAIChat(
        name, service=Service(provider, provider.upper(), COMPATIBLE[provider])
    )
