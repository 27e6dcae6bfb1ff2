"""The shop in the OpenAI Agents SDK."""

from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from exagent.integrations.openai_agents import durable

__all__ = ["agent", "durable"]

# Child processes import this module too.
set_tracing_disabled(True)


def agent(url, functions, output=None):
    client = AsyncOpenAI(base_url=url, api_key="not-a-real-key", max_retries=0)
    return Agent(
        name="support",
        model=OpenAIChatCompletionsModel("small", client),
        tools=[*map(function_tool, functions)],
        output_type=output,
    )
