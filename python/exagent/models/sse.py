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
"""How long to wait for the server to close a finished stream, so the connection can be reused."""


class Assembler(Protocol):
    """A builder that turns a stream's events into the reply of an unstreamed request."""

    has_ended: bool
    """Whether the API's last event has come."""

    def feed(self, event: Json) -> None: ...

    def reply(self, *, said_done: bool) -> Json | None:
        """Return the assembled reply, or None if the stream was cut short.

        `said_done` is True if the server sent `[DONE]`.
        """


async def assemble(answer: httpx2.Response, assembler: Assembler, lost: type[Exception]) -> Json:
    """Feed the stream to `assembler` and return the reply. Raises `ModelUnavailable` if it is cut.

    `lost` is the exception that the SDK raises when the connection breaks.
    """
    said_done, broken = False, None
    try:
        async with asyncio.timeout(None) as linger, aclosing(_events(answer)) as events:
            async for event in events:
                if linger.when() is not None:
                    continue
                data = event.data.strip()
                if event.event == "error":
                    assembler.feed({"type": "error", "error": data or "an error"})
                elif data.startswith("{"):  # Any other data is only a keep-alive.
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
    """Return an iterator over the response's server-sent events, allowing for servers' faults.

    Some servers leave out the content type, or the blank line after the last event. llama.cpp sends
    an error in an `error:` field, which a standard reader would ignore.
    """

    async def content() -> AsyncIterator[bytes]:
        last = b"\n"
        async for chunk in answer.aiter_bytes():
            yield (last + chunk).replace(b"\nerror:", b"\nevent: error\ndata:")[1:]
            last = chunk[-1:] or last
        yield b"\n\n"

    headers = {"content-type": "text/event-stream; charset=utf-8"}
    whole = httpx2.Response(200, headers=headers, content=content(), request=answer.request)
    return aiter(httpx2.EventSource(whole, MAX_EVENT_BYTES))
