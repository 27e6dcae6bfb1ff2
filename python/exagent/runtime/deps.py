"""Makes `ctx.deps` for one owner of a run, and afterwards leaves any context manager behind it."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    _AsyncGeneratorContextManager,
    _GeneratorContextManager,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from typing import Any, TypeAlias

from exagent.definitions.typed_values import Typed, restore
from exagent.runtime.execute.computations import CALLBACK_SECONDS
from exagent.runtime.host.machine import invoke
from exagent.values.errors import InvalidInput

Leave: TypeAlias = Callable[[], Awaitable[None]]

GENERATED = (_GeneratorContextManager, _AsyncGeneratorContextManager)
"""What a function under `contextmanager` or `asynccontextmanager` returns."""

logger = logging.getLogger("exagent")


async def make_deps(given: Any, context: Typed) -> tuple[object, Leave | None]:
    """The deps, and how to leave them if a context manager was entered.

    One is entered only if it is sure to be new: a class's instance, or a generator's. What any
    other function returns may be shared, as a pool is, and must not be closed.
    """
    if isinstance(given, GENERATED) or inspect.isgenerator(given) or inspect.isasyncgen(given):
        raise InvalidInput("deps can be entered only once. Give its function, without calling it.")
    if not (inspect.isroutine(given) or isinstance(given, type | partial)):
        return given, None
    if inspect.isasyncgenfunction(given):
        given = asynccontextmanager(given)
    elif inspect.isgeneratorfunction(given):
        given = contextmanager(given)
    is_class = isinstance(given.func if isinstance(given, partial) else given, type)

    async with asyncio.timeout(CALLBACK_SECONDS):
        made = await invoke(given, restore(*context))
        is_new = is_class or isinstance(made, GENERATED)
        if is_new and isinstance(made, AbstractAsyncContextManager):
            return _or_itself(await made.__aenter__(), made), partial(_leave, made.__aexit__)
        if is_new and isinstance(made, AbstractContextManager):
            return _or_itself(await invoke(made.__enter__), made), partial(_leave, made.__exit__)
    return made, None


def _or_itself(entered: object, manager: object) -> object:
    return manager if entered is None and not isinstance(manager, GENERATED) else entered


async def _leave(exit: Callable[..., Any]) -> None:
    """What the run has come to is stored by now, so an error here must not hide that."""
    try:
        async with asyncio.timeout(CALLBACK_SECONDS):
            await invoke(exit, None, None, None)
    except Exception:
        logger.exception("Leaving the deps of a run raised an exception")
