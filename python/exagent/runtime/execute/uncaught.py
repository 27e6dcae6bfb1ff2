"""Tells which failures of its children have ended a tool, so that a retry can leave the others."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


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


class Failures:
    """The errors that `ctx` has raised in one attempt."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        """`task` is the one that runs the tool."""
        self._task, self._calls = task, 0
        self._failures: list[ChildFailure] = []
        """Those that the tool has not made up for."""
        self._seen_at = WeakKeyDictionary[asyncio.Task[Any], int]()
        """The tasks that there were at some failure, with the number of calls by the first such."""

    def noted(self, node: int, error: Exception) -> Exception:
        if (task := asyncio.current_task()) and task not in self._seen_at:
            for each in asyncio.all_tasks():
                self._seen_at.setdefault(each, self._calls)
        self._failures.append(ChildFailure(node, error, task, self._calls))
        return error

    def note_call(self) -> None:
        self._calls += 1

    def note_write(self) -> None:
        """A step that may write may make up for a failure, as a refund does, which must then stand.

        That is not so in a task that was already there beside the one that failed.
        """
        if self._failures and (task := asyncio.current_task()):
            since = self._calls if task is self._task else self._seen_at.get(task, self._calls)
            self._failures = [
                each for each in self._failures if each.task is not task and since <= each.asked
            ]

    def behind(self, error: BaseException) -> tuple[int, ...]:
        """The children behind the error that has ended the tool.

        An error that was raised while a child's was being handled counts, unless the handler has
        gone on to another child. `gather` raises only the first of several, and the others end only
        their tasks.
        """
        latest = {id(each.error) for each in self._failures if each.asked == self._calls}
        behind = {*map(id, _behind(error, latest))}
        found = [each for each in self._failures if id(each.error) in behind]
        moments = {each.asked for each in found}
        beside = (it for it in self._failures if it.asked in moments and _has_ended_its_task(it))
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
