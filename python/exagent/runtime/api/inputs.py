"""Checks what a caller gives, and makes of it the observation that starts a run."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypedDict

from exagent._native import measure
from exagent.core import Definition, Limits, Start, limits_of
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.typed_values import Typed, keep, restore, types_of, without_secrets
from exagent.runtime.host.machine import Host
from exagent.values.budget import Budget
from exagent.values.errors import InvalidInput
from exagent.values.files import File
from exagent.values.normalise import normalise
from exagent.values.text import name

MAX_CONTEXT = 256 << 10


class RunOptions(TypedDict, total=False):
    """The options of `run`, `stream`, `call` and `submit`."""

    id: str | None
    """A known id continues or returns its run, whose budget and deadline can only be lowered."""
    budget: Budget | None
    context: Mapping[str, Any] | None
    deadline: datetime | timedelta | None
    wait: bool
    """If the run has a live owner, wait for it rather than raise `RunBusy`."""


def new_start(host: Host, definition: Definition, input: Typed, options: RunOptions) -> Start:
    check_keys("A run", options, RunOptions.__optional_keys__)
    now, id, lifetime = host.time(), options.get("id"), new_lifetime(host)
    (kind, root_name), context = definition, checked_context(options.get("context"))
    return Start(
        at=now,
        owner=None,
        id=name("A run id", f"run-{lifetime}" if id is None else id),
        lifetime=lifetime,
        kind=kind,
        name=root_name,
        input=input.json,
        input_types=input.types or {},
        context=context.json,
        context_types=context.types,
        limits=checked_limits(options.get("budget")),
        deadline=_deadline(options.get("deadline"), now.wall),
    )


def new_lifetime(host: Host) -> str:
    """A unique name that begins with the time, so that lifetimes sort by age."""
    return f"{host.time().wall:012x}{host.random(6).hex()}"


def checked_input(root: Runnable, given: object) -> Typed:
    if not isinstance(root, AgentOrFlow):
        if not isinstance(given, Mapping | None):
            raise InvalidInput("A tool takes a dict of its arguments.")
        return keep(given or {})
    if not isinstance(root, Agent) or isinstance(given, str):
        return keep(given)
    parts: Sequence[Any] = given if isinstance(given, list | tuple) and given else [given]
    for part in parts:
        if not isinstance(part, str | File):
            raise InvalidInput(
                f"The prompt must be text, or a list of texts and files, not {type(part).__name__}."
            )
    return Typed(normalise(parts if File in map(type, parts) else "\n\n".join(parts)), None)


def checked_limits(budget: object) -> Limits:
    if not isinstance(budget, Budget | None):
        raise InvalidInput(f"The budget must be a Budget, not {budget!r}.")
    return limits_of(budget)


def checked_context(context: object) -> Typed:
    try:
        stored = normalise({} if context is None else context, MAX_CONTEXT)
        if types := None if context is None else without_secrets(types_of(context, stored)):
            restore(stored, types)  # This raises for an instance, since no hint declares its class.
    except InvalidInput as error:
        raise InvalidInput(f"The context cannot be stored, so use `deps`: {error}") from None
    if not isinstance(stored, dict):
        raise InvalidInput(f"The context must be a dict, not {type(context).__name__}.")
    if (size := measure(stored)) > MAX_CONTEXT:
        raise InvalidInput(f"The context takes {size} bytes, and the limit is {MAX_CONTEXT}.")
    return Typed(stored, types)


def check_keys(what: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise InvalidInput(
            f"{what} has no option {min(unknown)!r}, only: {', '.join(sorted(known))}."
        )


def _deadline(deadline: object, now: int) -> int | None:
    if isinstance(deadline, datetime) and 1 < deadline.year < 9999:
        return round(deadline.timestamp() * 1000)
    if isinstance(deadline, timedelta):
        return now + round(deadline.total_seconds() * 1000)
    if deadline is not None:
        raise InvalidInput(f"The deadline must be a datetime or a timedelta, not {deadline!r}.")
    return None
