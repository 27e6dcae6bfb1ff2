"""Reads a streamed reply, in the several ways that servers end one."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, Protocol

import httpx2

from exagent.values.normalise import Json
from exagent.values.tool_outcomes import ModelUnavailable

MAX_EVENT_BYTES = 32 << 20
LINGER_SECONDS = 0.25
"""How long a server has to close a stream that has ended, which lets its connection be reused."""


class Assembler(Protocol):
    """Builds from a stream's events the reply that the same request would get without streaming."""

    has_ended: bool
    """Whether the API's last event has come."""

    def feed(self, event: Json) -> None: ...

    def reply(self, *, said_done: bool) -> Json | None:
        """None if the stream was cut short."""


async def assemble(answer: httpx2.Response, assembler: Assembler, lost: type[Exception]) -> Json:
    """`lost` is what the SDK raises when the connection breaks."""
    said_done, broken = False, None
    try:
        async with asyncio.timeout(None) as linger, aclosing(_events(answer)) as events:
            async for event in events:
                if linger.when() is not None:
                    continue
                data = event.data.strip()
                if event.event == "error":
                    assembler.feed({"type": "error", "error": data or "an error"})
                elif data.startswith("{"):  # Anything else is a sign of life.
                    assembler.feed(json.loads(data))
                said_done = data.startswith("[DONE]")
                if said_done or assembler.has_ended:
                    linger.reschedule(asyncio.get_running_loop().time() + LINGER_SECONDS)
    except (TimeoutError, httpx2.RequestError, lost) as error:
        broken = error
    is_cut = broken and not (said_done or assembler.has_ended)
    if is_cut or (reply := assembler.reply(said_done=said_done)) is None:
        cause = f" ({type(broken).__name__})" if broken else ""
        raise ModelUnavailable(f"The stream ended before its last event{cause}.", sent=True)
    return reply


def _events(answer: httpx2.Response) -> Any:
    """Some servers leave out the content type, or the blank line after the last event, and
    llama.cpp gives an error a field of its own, which a standard reader would pass over."""

    async def content() -> AsyncIterator[bytes]:
        last = b"\n"
        async for chunk in answer.aiter_bytes():
            yield (last + chunk).replace(b"\nerror:", b"\nevent: error\ndata:")[1:]
            last = chunk[-1:] or last
        yield b"\n\n"

    headers = {"content-type": "text/event-stream; charset=utf-8"}
    whole = httpx2.Response(200, headers=headers, content=content(), request=answer.request)
    return aiter(httpx2.EventSource(whole, MAX_EVENT_BYTES))
