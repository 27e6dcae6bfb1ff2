"""Measures a store's commits and a run's turns, beside the raw commits of the same database."""

import asyncio
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import cbor2

from exagent import _native
from exagent.async_runtime import AsyncRuntime
from exagent.definitions.agent import Agent
from exagent.definitions.context import Context
from exagent.definitions.tools import tool
from exagent.journal import Store
from exagent.journal.record import NO_LIMIT
from exagent.journal.store import Append, Key, Listing
from exagent.primitives import GUEST
from exagent.testing.models import ScriptedModel
from exagent.testing.scratch import Scratch
from exagent.values.errors import StoreError
from exagent.values.messages import ToolCall

CROWD = 100
PAYLOAD_BYTES = 1000
TURNS = 20
"""Of each run. A turn is a request to a model that answers at once, and a write."""
COMMITS_IN_A_TURN = 2


class Measure(NamedTuple):
    """How fast one thing is done."""

    what: str
    at_once: int
    per_second: float
    median_ms: float
    p99_ms: float
    share_of_raw: float
    """Its commits in a second, over as many raw ones at once."""


class Timing(NamedTuple):
    """How many things were done in a second, and how many seconds each took."""

    rate: float
    waits: list[float]


def measure(place: Scratch, seconds: float) -> Iterator[Measure]:
    """Each of the six measures takes about so many seconds."""
    for count in (1, CROWD):
        rows = [os.urandom(PAYLOAD_BYTES) for _ in range(count)]
        raw = _repeat(partial(place.commit, rows), count, seconds)
        yield _measure("raw commits", count, raw, 1)
        records = _repeat(_appender(place.store, count), count, seconds)
        yield _measure("record commits", count, records, records.rate / raw.rate)
        turns = asyncio.run(_turns(place.store, count, seconds))
        yield _measure("turns", count, turns, COMMITS_IN_A_TURN * turns.rate / raw.rate)


def _measure(what: str, count: int, timing: Timing, share: float) -> Measure:
    waits = sorted(timing.waits)
    median, p99 = (1000 * waits[len(waits) * percent // 100] for percent in (50, 99))
    return Measure(what, count, timing.rate, median, p99, share)


def _repeat(commit: Callable[[], object], count: int, seconds: float) -> Timing:
    commit()
    times = [time.perf_counter()]
    while times[-1] - times[0] <= seconds:
        commit()
        times.append(time.perf_counter())
    return Timing(count * (len(times) - 1) / (times[-1] - times[0]), _gaps(times))


def _appender(store: Store, count: int) -> Callable[[], None]:
    """Seals a commit for each of so many records, and appends them together."""
    lifetimes = [os.urandom(12).hex() for _ in range(count)]
    tips, revisions = {each: _native.origin(each) for each in lifetimes}, itertools.count(1)
    unlisted = {
        id: Listing(id, "conversation", "", "idle", None, 0, None, None, None) for id in lifetimes
    }
    body = cbor2.dumps([["note", os.urandom(PAYLOAD_BYTES // 2).hex()]])

    def append() -> None:
        revision, appends = next(revisions), []
        for id in lifetimes:
            commit, tips[id] = _native.seal(tips[id], (GUEST, 0, 0), body, NO_LIMIT, 0)
            appends.append(Append(Key("records", id), revision, commit, unlisted.pop(id, None)))
        if set(replies := store.append(appends)) != {"committed"}:
            raise StoreError(f"The store has refused a commit: {set(replies)}.")

    return append


async def _turns(store: Store, count: int, seconds: float) -> Timing:
    """The rate includes the start and the end of each run."""
    times: dict[str, list[float]] = defaultdict(list)

    @tool
    async def write(ctx: Context[None], turn: int) -> str:
        times[ctx.run_id].append(time.perf_counter())
        return "r" * PAYLOAD_BYTES

    calls = [ToolCall("write", {"turn": turn}) for turn in range(TURNS)]
    agent = Agent("bench", ScriptedModel([*calls, "Done."]), tools=[write])

    async def keep_running(rt: AsyncRuntime, until: float) -> None:
        while (run := await rt.run(agent, "Go")).status == "succeeded":
            if time.perf_counter() > until:
                return
        raise StoreError(f"A run of the benchmark is {run.status}: {run.detail}")

    async with AsyncRuntime(store) as rt:
        await keep_running(rt, 0)
        times.clear()
        began = time.perf_counter()
        await asyncio.gather(*(keep_running(rt, began + seconds) for _ in range(count)))
        rate = TURNS * len(times) / (time.perf_counter() - began)
    return Timing(rate, [wait for each in times.values() for wait in _gaps(each)])


def _gaps(times: list[float]) -> list[float]:
    return [after - before for before, after in itertools.pairwise(times)]
