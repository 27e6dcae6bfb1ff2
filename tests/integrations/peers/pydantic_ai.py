"""The shop in Pydantic AI."""

import os

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from exagent.integrations.pydantic_ai import durable

__all__ = ["agent", "durable", "model"]

# A first run's banner looks for a newer version on the internet. Child processes inherit these.
os.environ |= {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}


def model(url, name="small"):
    """The SDK's retries are left on, since the adapter turns them off for each request."""
    provider = OpenAIProvider(base_url=url, api_key="none")
    return OpenAIChatModel(name, provider=provider)


def agent(url, functions, output=str, **extra):
    return Agent(model(url), name="support", tools=functions, output_type=output, **extra)
