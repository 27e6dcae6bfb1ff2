"""Chat models whose requests are steps."""

from functools import cache
from typing import Any, TypeVar, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import (
    AIMessage,
    message_chunk_to_message,
    message_to_dict,
    messages_from_dict,
)
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_NOSTREAM

from exagent import DefinitionError, ModelRequest, ModelResponse
from exagent.integrations.langchain import metering, providers
from exagent.integrations.langchain.entry import ENTRY

Chat = TypeVar("Chat", bound=BaseChatModel)


def stepped(model: Chat) -> Chat:
    """A copy of the model, for middleware that asks one by itself.

    In a durable agent's middleware, each `ainvoke` is a step. Elsewhere it is the same model, but
    without the retries of its SDK.
    """
    if isinstance(model, Stepped):
        return model
    providers.check_model(model)
    twin = providers.for_steps(model)
    # LangChain chooses how to bind tools and formats by the model's class, which a wrapper hides.
    object.__setattr__(twin, "__class__", _stepped_class(cast(Any, type(model))))
    return twin


@cache
def _stepped_class(kind: type) -> type:
    return type(kind.__name__, (Stepped, kind), {"__module__": kind.__module__})


class Stepped:
    """Mixed into a model's class. By `ainvoke`, all tools and settings have become `kwargs`."""

    async def ainvoke(
        self: Any, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        if (entry := ENTRY.get()) is None:
            return cast(AIMessage, await cast(Any, super()).ainvoke(input, config, **kwargs))
        is_quiet = TAG_NOSTREAM in (config or {}).get("tags", ())

        async def send(request: ModelRequest) -> ModelResponse:
            ENTRY.set(None)
            model, settings = providers.capped(self, kwargs, request.max_tokens)
            try:
                if request.emit is None or is_quiet:
                    message = await model.ainvoke(input, config, **settings)
                else:
                    message = await _relay(model.astream(input, config, **settings), request.emit)
            except Exception as error:
                if (message := metering.cut_reply_in(error)) is None:
                    raise
            finally:
                ENTRY.set(entry)
            return ModelResponse(
                "" if is_quiet else str(message.text),
                finish="length" if metering.is_cut(message) else "stop",
                usage=metering.usage_of(message),
                native=message_to_dict(message),
            )

        info = providers.model_info(self, kwargs, entry)
        prompt = metering.prompt_parts(input, kwargs)
        response = await entry.steps.request(entry.agent, info, prompt, send)
        return cast(AIMessage, messages_from_dict([response.native])[0])


async def _relay(stream: Any, emit: Any) -> AIMessage:
    """Pass a stream on as it comes, and give the whole message."""
    chunks = []
    names: dict[int, str] = {}
    async for chunk in stream:
        chunks.append(chunk)
        for block in chunk.content_blocks:
            if block["type"] == "text" and block["text"]:
                emit.text(block["text"])
            elif block["type"] == "reasoning" and block.get("reasoning"):
                emit.thinking(block["reasoning"])
        # A model that cannot stream gives one whole message, which has no chunks of calls.
        for call in getattr(chunk, "tool_call_chunks", ()):
            name = names.setdefault(index := call["index"] or 0, call["name"] or "")
            emit.arguments(index, name, call["args"] or "")
    whole = add_ai_message_chunks(*chunks) if chunks[1:] else chunks[0]
    return cast(AIMessage, message_chunk_to_message(whole))


class StrayRequests(BaseCallbackHandler):
    """Stops a request that is no step, which would have no budget and be made at every entry."""

    raise_error = run_inline = True
    ignore_chain = ignore_agent = True

    def on_chat_model_start(self, serialized: Any, *_: Any, **__: Any) -> None:
        if entry := ENTRY.get():
            entry.refusal = DefinitionError(
                f"The middleware of {entry.agent} asks {(serialized or {}).get('name', 'a model')} "
                "outside any step. Use `await stepped(model).ainvoke(...)`, with `stepped` from "
                "exagent.integrations.langchain."
            )
            raise entry.refusal

    on_llm_start = on_chat_model_start
