"""Models from names such as `"openai:gpt-5"`."""

from collections.abc import Callable

from exagent.models.anthropic import Anthropic
from exagent.models.http_model import Service
from exagent.models.model import Model
from exagent.models.openai_chat import OpenAIChat
from exagent.models.openai_responses import OpenAIResponses
from exagent.values.errors import DefinitionError

COMPATIBLE = {
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "deepseek": "https://api.deepseek.com",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}
"""These speak Chat Completions."""
OWN: dict[str, Callable[[str], Model]] = {
    "openai": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": Anthropic,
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
        return OWN[provider](name)
    return OpenAIChat(name, service=Service(provider, provider.upper(), COMPATIBLE[provider]))
