"""The options, parameter types and error handling that all commands share."""

import getpass
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar, Unpack

import click

from exagent.async_runtime import RuntimeOptions
from exagent.blocking import Conversation, Runtime, Session
from exagent.cli import ids
from exagent.journal import Store
from exagent.journal.store import Key
from exagent.runtime.storage.open import open_store
from exagent.values.errors import ExAgentError, NotFound
from exagent.values.text import name, safe
from exagent.values.typed_text import count, labels_in

F = TypeVar("F", bound=Callable[..., Any])

STOPPED, UNSUCCESSFUL = 3, 4
"""Exit codes. 0 is success, 1 an error and 2 a mistake in the command line."""


def _remember(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value not in (None, False):
        ctx.meta[f"exagent.{option.name}"] = value


def remember_shared_options(command: F) -> F:
    """These are accepted both before and after the command's name."""
    shared: dict[str, Any] = {"expose_value": False, "callback": _remember}
    for option in (
        click.option("--json", is_flag=True, help="Print JSON.", **shared),
        click.option("--namespace", help="Default: EXAGENT_NAMESPACE, or 'default'.", **shared),
        click.option(
            "--db", metavar="PATH|URL", help="The database. Default: EXAGENT_DB.", **shared
        ),
    ):
        command = option(command)
    return command


def command(function: Callable[..., Any]) -> click.Command:
    return click.command()(remember_shared_options(function))


def setting(name: str) -> Any:
    given = click.get_current_context().meta.get(f"exagent.{name}")
    return given or (name != "json" and os.environ.get(f"EXAGENT_{name.upper()}")) or None


@contextmanager
def plain_errors() -> Iterator[None]:
    """Within this context, an exagent error ends the command with its message."""
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter())
    logging.getLogger("exagent").addHandler(handler)
    try:
        yield
    except ExAgentError as error:
        raise click.ClickException(safe(f"{type(error).__name__}: {error}")) from None
    finally:
        logging.getLogger("exagent").removeHandler(handler)


@contextmanager
def store(*, create: bool = False, default: str | None = None) -> Iterator[Store]:
    location = setting("db") or default
    if not location:
        raise click.UsageError("Name the database with --db or EXAGENT_DB.")
    with plain_errors(), closing(open_store(location, create=create)) as opened:
        click.get_current_context().meta["exagent.store"] = opened
        yield opened


def open_store_of_command() -> Store:
    """The store that the command has open."""
    opened: Store = click.get_current_context().meta["exagent.store"]
    return opened


@contextmanager
def runtime(
    *, create: bool = False, default: str | None = None, **options: Unpack[RuntimeOptions]
) -> Iterator[Runtime]:
    options["namespace"] = setting("namespace") or "default"
    with store(create=create, default=default) as opened, Runtime(opened, **options) as rt:
        try:
            yield rt
        except NotFound as error:
            params = click.get_current_context().params
            given = [
                *params.get("request_ids", ()),
                *map(params.get, ("request_id", "run_id", "id")),
            ]
            wanted = [*filter(None, given)]
            others = ids.about_others(
                opened,
                rt.namespace,
                lambda there: any(ids.has_id(opened, there, id) for id in wanted),
            )
            raise type(error)(f"{error} {others}".strip()) from None


def whole_request(rt: Runtime, given: str) -> str:
    return ids.whole_request_id(open_store_of_command(), rt.namespace, given)


def whole_run(rt: Runtime, given: str, *, only_reads: bool = False) -> str:
    return ids.whole_run_id(open_store_of_command(), rt.namespace, given, only_reads=only_reads)


def handle(rt: Runtime, id: str) -> Conversation[Any] | Session[Any] | None:
    """None if the id is a run's, or nothing's."""
    (head,) = open_store_of_command().heads([Key(rt.namespace, name("An id", id))])
    if head is None or head.listing.kind == "run":
        return None
    return rt.session(id) if head.listing.kind == "session" else rt.conversation(id=id)


def _labels(_: click.Context, __: click.Parameter, given: list[str]) -> dict[str, str]:
    try:
        return labels_in(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


label_option = click.option(
    "--label", "labels", multiple=True, callback=_labels, metavar="NAME=VALUE"
)
account_option = click.option(
    "--account", "accounts", multiple=True, metavar="NAME", help="An account to draw on."
)


def budget_options(function: F) -> F:
    for field in ("bytes", "concurrency", "tool-calls", "effects", "tokens", "steps"):
        function = click.option(f"--{field}", type=count, metavar="N")(function)
    function = click.option("--seconds", type=float, metavar="N")(function)
    return click.option("--usd", metavar="DOLLARS")(function)


raw_option = click.option("--raw", is_flag=True, help="Show in events what hooks have replaced.")
by_option = click.option(
    "--by", metavar="NAME", default=getpass.getuser, help="Who decides. Default: your login name."
)


class _SafeFormatter(logging.Formatter):
    """A log formatter that shows control characters as escapes."""

    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record), keep="\n")
