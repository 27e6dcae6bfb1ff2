"""Finishes the work that a tool has only promised: coroutines, futures and iterators."""

import asyncio
import concurrent.futures
import dataclasses
import inspect
import io
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sized, ValuesView
from types import SimpleNamespace
from typing import Any

import attrs

from exagent.runtime.host.machine import invoke
from exagent.values.budget import MAX_SLOT
from exagent.values.foreign import count_parts
from exagent.values.normalise import MAX_DEPTH

MAX_ITEMS = 1_000_000
HAVE_NO_WORK_LEFT = (io.IOBase, itertools.count, itertools.cycle, itertools.repeat)


async def finished(value: object, *, must_end: bool) -> object:
    """The value, with what is lazy in it awaited or drained, also inside lists, dicts and records.

    An iterator that is too long to store raises if it `must_end`, and is otherwise left out.
    """
    done: dict[int, tuple[object, object]] = {}

    async def finish(part: Any, depth: int) -> Any:
        if isinstance(part, str | int | float) or depth > MAX_DEPTH:
            return part
        if id(part) not in done:
            done[id(part)] = part, part
            done[id(part)] = part, await finish_new(part, depth + 1)
        return done[id(part)][1]

    async def finish_new(part: Any, depth: int) -> Any:
        if isinstance(part, concurrent.futures.Future):
            part = asyncio.wrap_future(part)
        if inspect.isawaitable(part):
            return await finish(await part, depth)
        if isinstance(part, AsyncIterator):
            return await finish(await _drain_async(part, must_end), depth)
        if _is_lazy_iterator(part):
            return await finish(await invoke(drained, part, must_end), depth)
        if (fields := _fields_of(part)) is not None:
            return part if (after := await finish(fields, depth)) is fields else after
        walks = inspect.isgeneratorfunction(getattr(type(part), "__iter__", None))
        if walks and not isinstance(part, Sized | Iterator):
            return await finish(iter(part), depth)
        if not isinstance(part, dict | list | tuple | set | deque | ValuesView):
            return part
        before = list(part.values() if isinstance(part, dict) else part)
        after = [await finish(each, depth) for each in before]
        if all(new is old for new, old in zip(after, before, strict=True)):
            return part
        return dict(zip(part, after, strict=True)) if isinstance(part, dict) else after

    return await finish(value, 0)


def drained(value: Any, must_end: bool) -> object:
    """The items of a lazy iterator as a list. Any other value is returned as it is."""
    if not _is_lazy_iterator(value):
        return value
    items = _Items()
    return items.found if all(map(items.add, value)) else _too_long(must_end)


async def _drain_async(iterator: AsyncIterator[object], must_end: bool) -> object:
    items = _Items()
    async for item in iterator:
        if not items.add(item):
            return _too_long(must_end)
    return items.found


def _fields_of(value: Any) -> dict[str, object] | None:
    if hasattr(type(value), "model_fields_set"):
        return dict(value)
    if type(value) is SimpleNamespace:
        return dict(vars(value))
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ()
    return {each.name: getattr(value, each.name, None) for each in fields} or None


def _is_lazy_iterator(value: object) -> bool:
    """A database's cursor is none: its statement has run, and its connection may be closed."""
    if not isinstance(value, Iterator) or isinstance(value, (*HAVE_NO_WORK_LEFT, LongIterator)):
        return False
    return not hasattr(value, "fetchone")


class _Items:
    """The items of an iterator so far."""

    def __init__(self) -> None:
        self.found: list[object] = []
        self._size = 0

    def add(self, item: object) -> bool:
        """Returns whether there is room for more."""
        self.found.append(item)
        self._size += len(item) if type(item) is bytes else count_parts(item, {})
        return len(self.found) <= MAX_ITEMS and self._size <= MAX_SLOT


class LongIterator(Iterator[object]):
    """Stands for an iterator that was given up, so that a marker is stored in its place."""

    def __next__(self) -> object:
        raise StopIteration


def _too_long(must_end: bool) -> LongIterator:
    if must_end:
        raise RuntimeError("The tool returned an iterator that gave more than can be stored.")
    return LongIterator()
