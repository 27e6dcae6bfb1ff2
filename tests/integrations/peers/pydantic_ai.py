"""The shop in Pydantic AI."""

import json
import os

import httpx2
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from exagent.integrations.pydantic_ai import durable

__all__ = ["agent", "durable", "model"]

# A first run's banner looks for a newer version on the internet. Child processes inherit these.
os.environ |= {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}


class Completing(httpx2.AsyncHTTPTransport):
    """Adds the fields that the framework insists on, and that our provider leaves out."""

    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        if response.status_code != 200 or "json" not in response.headers["Content-Type"]:
            return response
        reply = json.loads(await response.aread())
        reply["choices"][0]["index"] = 0
        if usage := reply["usage"]:
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        own = {"id": "1", "object": "chat.completion", "created": 1, "model": "small"}
        return httpx2.Response(200, json=own | reply)


def model(url, name="small"):
    """The SDK's retries are left on, since the adapter turns them off for each request."""
    client = httpx2.AsyncClient(transport=Completing())
    provider = OpenAIProvider(base_url=url, api_key="none", http_client=client)
    return OpenAIChatModel(name, provider=provider)


def agent(url, functions, output=str, **extra):
    return Agent(model(url), name="support", tools=functions, output_type=output, **extra)
