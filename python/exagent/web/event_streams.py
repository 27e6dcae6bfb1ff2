"""Server-sent events."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from typing import TypeVar

from sse_starlette import EventSourceResponse

from exagent import ExAgentError
from exagent.values.normalise import Json

T = TypeVar("T")

SEND_SECONDS = 60
"""A reader who takes nothing for this long is dropped."""


def event_stream(frames: AsyncIterator[bytes]) -> EventSourceResponse:
    """It keeps proxies from buffering or timing out, and ends when the server is told to stop."""
    return EventSourceResponse(frames, sep="\n", send_timeout=SEND_SECONDS)


async def json_stream(
    events: AsyncGenerator[T], describe: Callable[[T], Iterable[Json]]
) -> EventSourceResponse:
    """An error before the first event gets its status. A later one only ends the stream."""

    def frames_of(event: T) -> bytes:
        return b"".join(f"data: {json.dumps(each)}\n\n".encode() for each in describe(event))

    async def frames() -> AsyncIterator[bytes]:
        async with aclosing(events):
            yield first
            with suppress(ExAgentError):
                async for event in events:
                    if data := frames_of(event):
                        yield data

    first = frames_of(await anext(events))
    return event_stream(frames())
