"""Takes a model's reply from its stream, to the journal and back to the SDK."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, cast

import agents
from agents import ModelBehaviorError
from openai.types.responses import Response, ResponseUsage

from exagent import ModelResponse, Usage


async def streamed(events: AsyncIterator[Any], emit: Any) -> agents.ModelResponse:
    response, finished, names = None, [], []
    async with aclosing(cast(Any, events)):
        async for event in events:
            match event.type:
                case "response.output_text.delta":
                    emit.text(event.delta)
                case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                    emit.thinking(event.delta)
                case "response.output_item.added" if event.item.type == "function_call":
                    names.append((event.output_index, event.item.name))
                case "response.function_call_arguments.delta":
                    for number, (index, name) in enumerate(names):
                        if index == event.output_index:
                            emit.arguments(number, name, event.delta)
                case "response.output_item.done":
                    finished.append(event.item)
                case "response.completed":
                    response = event.response
                case _:
                    pass
    if response is None:
        raise ConnectionError("The stream ended before the response was complete.")
    usage = _usage(response.usage.model_dump(warnings=False) if response.usage else {})
    return agents.ModelResponse(response.output or finished, usage, response.id)


def stored(reply: agents.ModelResponse, cap: int | None) -> ModelResponse:
    used, details = reply.usage, reply.usage.input_tokens_details
    native = {
        "id": reply.response_id,
        "end_turn": reply.end_turn,
        "output": [
            item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
            for item in reply.output
        ],
        "usage": {
            "input_tokens": used.input_tokens,
            "output_tokens": used.output_tokens,
            "input_tokens_details": details.model_dump(exclude_none=True),
            "output_tokens_details": used.output_tokens_details.model_dump(exclude_none=True),
        },
    }
    usage = Usage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cached_tokens=details.cached_tokens or 0,
        cache_write_tokens=getattr(details, "cache_write_tokens", 0) or 0,
    )
    text = "".join(filter(None, map(agents.ItemHelpers.extract_text, reply.output)))
    # The SDK does not pass on why a reply has ended.
    is_cut = cap is not None and used.output_tokens >= cap
    return ModelResponse(text, finish="length" if is_cut else "stop", usage=usage, native=native)


def rebuilt(native: Any) -> agents.ModelResponse:
    if "error" in native:
        raise ModelBehaviorError(native["error"])
    # Providers leave out fields, so the items are built unchecked, as the OpenAI client does.
    output = Response.model_construct(output=native["output"]).output
    usage = _usage(native["usage"])
    return agents.ModelResponse(output, usage, native["id"], end_turn=native["end_turn"])


def _usage(counts: dict[str, Any]) -> agents.Usage:
    known = ResponseUsage.model_construct(**counts)
    read, written = counts.get("input_tokens") or 0, counts.get("output_tokens") or 0
    return agents.Usage(
        requests=1,
        input_tokens=read,
        output_tokens=written,
        total_tokens=read + written,
        input_tokens_details=known.input_tokens_details,
        output_tokens_details=known.output_tokens_details,
    )
