"""The same shop in each framework.

Each module has `durable`, and `agent(url, functions, **extra)`, which makes the framework's own
agent, named "support", with these plain functions as its tools. Its model is "small", on the Chat
Completions API at `url`. `output=` gives it an output type.
"""

PEERS = ["pydantic_ai", "openai_agents", "langchain"]
