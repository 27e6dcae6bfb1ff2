"""Tells which failures of its children have ended a tool, so that a retry can leave the others."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class ChildFailure(NamedTuple):
    """An error that `ctx.run` has raised."""

    node: int
    error: BaseException
    task: asyncio.Task[Any] | None
    """The task that it was raised in."""
    asked: int
    """How many calls of `ctx.run` the attempt had made by then."""


class Causes(NamedTuple):
    """The fields of `Finished` that say why a tool has failed."""

    causes: tuple[int, ...] = ()
    told: int | None = None


NO_CAUSES = Causes()


def uncaught(error: BaseException, failures: Sequence[ChildFailure], asked: int) -> tuple[int, ...]:
    """The children behind the error that has ended a tool, after `asked` calls of `ctx.run`.

    An error that was raised while a child's was being handled counts, unless the handler has gone
    on to another child. `gather` raises only the first of several, and the others end only their
    tasks.
    """
    latest = {id(each.error) for each in failures if each.asked == asked}
    behind = {*map(id, _behind(error, latest))}
    found = [each for each in failures if id(each.error) in behind]
    moments = {each.asked for each in found}
    beside = (each for each in failures if each.asked in moments and _has_ended_its_task(each))
    return tuple(dict.fromkeys(each.node for each in (*found, *beside)))


def _behind(error: BaseException, latest: set[int]) -> Iterator[BaseException]:
    todo, seen = [error], set()
    while todo:
        if id(error := todo.pop()) not in seen:
            seen.add(id(error))
            yield error
            todo += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            todo += filter(None, [error.__cause__])
            todo += (
                [error.__context__] if error.__context__ and id(error.__context__) in latest else []
            )


def _has_ended_its_task(failure: ChildFailure) -> bool:
    task = failure.task
    return bool(task and task.done() and not task.cancelled() and task.exception() is failure.error)
