"""The shop in LangChain."""

import os

from langchain_openai import ChatOpenAI

from exagent.integrations.langchain import durable
from tests.support.provider import KEY

__all__ = ["agent", "chat", "durable"]

# The first of these that is set decides, and child processes inherit them.
for prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{prefix}_TRACING_V2"] = os.environ[f"{prefix}_TRACING"] = "false"


def chat(url, name="small", **settings):
    return ChatOpenAI(model=name, base_url=url, api_key=KEY, **{"max_retries": 0} | settings)


def agent(url, functions, output=None, **extra):
    own = {"model": chat(url), "tools": functions, "name": "support", "response_format": output}
    return own | extra
