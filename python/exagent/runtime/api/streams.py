"""Drives a run in the background for a reader who may leave, or only watches one."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from exagent.core import State
from exagent.journal.store import Key
from exagent.runtime.engine import Engine
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.follower import Follower
from exagent.values.errors import ExAgentError
from exagent.values.feed import Feed
from exagent.values.runs import FINAL, Run
from exagent.values.stream import RunSeen, RunStopped, StreamEvent

T = TypeVar("T")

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


async def watch_run(engine: Engine, key: Key) -> AsyncGenerator[list[Any]]:
    """Yield the run as it is, and then batches of its events, until it is final."""

    def seen(state: State) -> RunSeen:
        return RunSeen(state.status, partial(engine.view, key.namespace, state))

    engine.check_open()
    with Follower(engine.client, engine.host, key, StreamEmitter()) as follower:
        await follower.join("now")
        yield [seen(follower.state)]
        while follower.state.status not in FINAL:
            engine.check_open()
            yield await follower.news(seen)


async def one_by_one(batches: AsyncGenerator[list[T]]) -> AsyncGenerator[T]:
    async with aclosing(batches):
        async for batch in batches:
            for item in batch:
                yield item
