"""Checks what a caller gives, and makes of it the observation that starts a run."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypedDict
from uuid import UUID

from exagent._native import measure
from exagent.core import Definition, Limits, Signal, Start, limits_of
from exagent.core.rules.waits import LONGEST_WAIT_MS
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.typed_values import Typed, keep, restore, types_of, without_secrets
from exagent.definitions.user_state import checked_state
from exagent.runtime.host.machine import Host
from exagent.values.budget import Budget
from exagent.values.errors import InvalidInput
from exagent.values.files import File
from exagent.values.messages import Message
from exagent.values.normalise import Json, normalise
from exagent.values.text import name
from exagent.values.transcripts import rows_of

MAX_CONTEXT = 256 << 10
MAX_ACCOUNTS = MAX_LABELS = 10


class StartOptions(TypedDict, total=False):
    """The options of `run`, `stream`, `call` and `submit`."""

    id: str | None
    """A known id continues or returns its run, whose budget and deadline can only be lowered."""
    budget: Budget | None
    context: Mapping[str, Any] | None
    state: Mapping[str, Any] | None
    """What `ctx.state` begins as."""
    history: Iterable[Message | Mapping[str, Any]] | None
    """The messages before an agent's prompt: exagent's, or those of OpenAI's Chat Completions."""
    deadline: datetime | timedelta | None
    accounts: Iterable[str] | None
    """The accounts that all its work draws on. A known id may be given further ones."""
    labels: Mapping[str, str | int] | None
    """Names and values by which it can be found, and its usage added up."""
    wait: bool
    """If the run has a live owner, wait for it rather than raise `RunBusy`."""


class RunOptions(StartOptions, total=False):
    """The options of a call that also drives the run."""

    deps: object
    """What stands in place of the runtime's `deps`, until the run next stops."""


class SubmitOptions(StartOptions, total=False):
    """The options of `submit`."""

    at: datetime | timedelta | None
    """The run waits until this time, or for this long, before it starts."""


def new_start(
    host: Host, definition: Definition, input: Typed, options: StartOptions, at: object = None
) -> Start:
    check_keys("A run", options, RunOptions.__optional_keys__)
    now, id, lifetime = host.time(), options.get("id"), host.new_lifetime()
    (kind, root_name), context = definition, checked_context(options.get("context"))
    deadline, starts_at = (
        _time("deadline", options.get("deadline"), now.wall),
        checked_start(at, now.wall),
    )
    if starts_at and deadline is not None and deadline <= starts_at:
        raise InvalidInput("The run's deadline comes before `at`, so it could never start.")
    if (history := checked_history(options.get("history"))) and kind != "agent":
        raise InvalidInput(f"Only an agent has a history, and {root_name} is a {kind}.")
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
        deadline=deadline,
        starts_at=starts_at,
        accounts=checked_accounts(options.get("accounts")),
        labels=checked_labels(options.get("labels")),
        state=checked_first_state(options.get("state")),
        history=history,
    )


def checked_first_state(given: object) -> Json:
    return None if given is None else checked_state(given, "state") or None


def checked_history(given: object) -> list[Json] | None:
    return None if given is None else rows_of(given, "history") or None


def checked_input(root: Runnable, given: object) -> Typed:
    if not isinstance(root, AgentOrFlow):
        if not isinstance(given, Mapping | None):
            raise InvalidInput("A tool takes a dict of its arguments.")
        return keep(given or {})
    if not isinstance(root, Agent) or isinstance(given, str):
        return keep(given)
    parts: Sequence[Any] = given if isinstance(given, list | tuple) and given else [given]
    for part in parts:
        if isinstance(part, Message) or (isinstance(part, Mapping) and "role" in part):
            raise InvalidInput("The prompt is the new text alone. Give messages as history=.")
        if not isinstance(part, str | File):
            raise InvalidInput(
                f"The prompt must be text, or a list of texts and files, not {type(part).__name__}."
            )
    return Typed(normalise(parts if File in map(type, parts) else "\n\n".join(parts)), None)


def checked_signal(host: Host, given: object, value: object, id: object, by: str) -> Signal:
    stored, types = keep(value)
    return Signal(
        at=host.time(),
        name=name("A signal's name", given),
        value=stored,
        id=None if id is None else name("A signal's id", id),
        types=types,
        by=name("by", by) if by else None,
    )


def checked_limits(budget: object) -> Limits:
    if not isinstance(budget, Budget | None):
        raise InvalidInput(f"The budget must be a Budget, not {budget!r}.")
    return limits_of(budget)


def checked_names(option: str, what: str, given: object) -> tuple[str, ...]:
    """One name stands for a list of it."""
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"{option} must be a list of names, not {given!r}.")
    names = [given] if isinstance(given, str) else given
    return tuple(dict.fromkeys(name(what, each) for each in names))


def checked_accounts(given: object) -> tuple[str, ...]:
    accounts = () if given is None else checked_names("accounts", "An account's name", given)
    if len(accounts) > MAX_ACCOUNTS:
        raise InvalidInput(f"A run may draw on {MAX_ACCOUNTS} accounts, not {len(accounts)}.")
    return accounts


def checked_labels(given: object) -> dict[str, str]:
    """A whole number or a UUID, as an id often is, stands for its text."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidInput(f'labels must be a dict, such as {{"user": "u7"}}, not {given!r}.')
    if len(given) > MAX_LABELS:
        raise InvalidInput(f"There may be {MAX_LABELS} labels, not {len(given)}.")
    labels = {}
    for label, value in given.items():
        text = str(value) if type(value) in (int, UUID) else value
        labels[name("A label's name", label)] = name(f"The label {label!r}", text)
    return labels


def checked_context(context: object) -> Typed:
    if not isinstance(context, Mapping | None):
        raise InvalidInput(
            f"The context must be a dict, not {type(context).__name__}. Give what tools change as "
            "`state`, and live objects as `deps`."
        )
    try:
        stored = normalise({} if context is None else context, MAX_CONTEXT)
        if types := None if context is None else without_secrets(types_of(context, stored)):
            restore(stored, types)  # This raises for an instance, since no hint declares its class.
    except InvalidInput as error:
        raise InvalidInput(f"The context cannot be stored, so use `deps`: {error}") from None
    if (size := measure(stored)) > MAX_CONTEXT:
        raise InvalidInput(f"The context takes {size} bytes, and the limit is {MAX_CONTEXT}.")
    return Typed(stored, types)


def check_keys(what: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise InvalidInput(
            f"{what} has no option {min(unknown)!r}, only: {', '.join(sorted(known))}."
        )


def checked_start(at: object, now: int) -> int | None:
    """The time that `at=` stands for, or None if that has already come."""
    time = _time("at", at, now)
    if time is not None and time > now + LONGEST_WAIT_MS:
        raise InvalidInput(f"at is more than a hundred years from now: {at!r}.")
    return time if time is not None and time > now else None


def _time(option: str, given: object, now: int) -> int | None:
    if isinstance(given, datetime) and 1 < given.year < 9999:
        return round(given.timestamp() * 1000)
    if isinstance(given, timedelta):
        return now + round(given.total_seconds() * 1000)
    if given is not None:
        raise InvalidInput(f"{option} must be a datetime or a timedelta, not {given!r}.")
    return None
