"""Drives a run in the background, for a reader who may leave."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from exagent.runtime.engine import Engine
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.values.errors import ExAgentError
from exagent.values.feed import Feed
from exagent.values.runs import Run
from exagent.values.stream import RunStopped, StreamEvent

logger = logging.getLogger("exagent")


def open_stream(
    engine: Engine, drive: Callable[[StreamEmitter], Coroutine[Any, Any, Run[Any] | None]]
) -> Feed[StreamEvent[Any]]:
    engine.check_open()
    emitter = StreamEmitter()

    def finish(task: asyncio.Task[Run[Any] | None]) -> None:
        emitter.void_the_rest()
        closed = ExAgentError("The runtime was closed. Resume the run later.")
        if error := closed if task.cancelled() else task.exception():
            if emitter.feed.has_ended and error is not closed:
                logger.error("A run whose stream was left could not go on: %s", error)
        elif run := task.result():
            emitter.feed.put(RunStopped(run))
        emitter.feed.end(error)

    engine.spawn(drive(emitter)).add_done_callback(finish)
    return emitter.feed
