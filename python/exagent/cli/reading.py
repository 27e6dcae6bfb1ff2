"""Commands that change nothing."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, get_args

import click
from attrs import evolve

from exagent.blocking import Conversation, Runtime
from exagent.cli import ids, render
from exagent.cli.common import (
    command,
    handle,
    label_option,
    open_store_of_command,
    raw_option,
    runtime,
    setting,
    store,
    whole_run,
)
from exagent.cli.tree import tree_rows
from exagent.journal.audit import audit_store
from exagent.values.errors import MigrationNeeded, NotFound
from exagent.values.fleet import Attention, ProcessInfo
from exagent.values.runs import Request, RequestKind, Run, RunInfo, Status
from exagent.values.text import safe
from exagent.values.typed_text import moment_or_age

Row = TypeVar("Row", RunInfo, Request, Attention, ProcessInfo)

limit_option = click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
after_option = click.option("--after", metavar="ID", help="The last id of the previous page.")


@command
@click.option("--status", type=click.Choice(get_args(Status), case_sensitive=False), multiple=True)
@click.option("--agent", metavar="NAME")
@label_option
@click.option("--since", type=moment_or_age, metavar="DATE|AGE", help="Such as 2027-01-31 or 12h.")
@click.option("--until", type=moment_or_age, metavar="DATE|AGE")
@limit_option
@after_option
def runs(limit: int, after: str | None, **filters: Any) -> None:
    """List runs, newest first."""
    with runtime() as rt:
        found = rt.runs(limit=limit + 1, after=after, **filters)
        _print_page(found, limit, render.print_runs, "No runs.")
        if not (found or after):
            _note_others(rt, lambda there: there.runs(limit=1, **filters))


@command
@click.argument("run_id")
@click.option("--events", is_flag=True, help="Show the journal instead.")
@click.option("--all", "everything", is_flag=True, help="Draw every node of a large tree.")
@raw_option
def show(run_id: str, events: bool, everything: bool, raw: bool) -> None:
    """Show a run, a conversation or a session: its status, usage, messages and requests."""
    with runtime() as rt:
        run_id = whole_run(rt, run_id, only_reads=True)
        if events or raw:
            entries = rt.events(run_id, raw=raw)
            (render.print_json if setting("json") else render.print_events)(entries)
            return
        found = record.get() if (record := handle(rt, run_id)) else rt.get(run_id)
        if setting("json"):
            render.print_json(found)
        elif isinstance(found, Run):
            render.print_run(
                _with_messages(rt, found),
                tree_rows(found, None if everything else 12),
                messages=True,
            )
        else:
            render.print_talk(found, record.history() if isinstance(record, Conversation) else ())
            if found.run_id:
                with suppress(NotFound):  # The turn's run may not have been created yet.
                    turn = rt.get(found.run_id)
                    click.echo()
                    render.print_run(_with_messages(rt, turn), [])


@command
@click.argument("run_id", required=False)
@click.option("--kind", type=click.Choice(get_args(RequestKind), case_sensitive=False))
@click.option("--tool", metavar="NAME")
@label_option
@limit_option
@after_option
def pending(
    run_id: str | None, limit: int, after: str | None, labels: dict[str, str], **filters: Any
) -> None:
    """List what will not move by itself, with why and what to do.

    With --kind or --tool, list only such requests.
    """
    if labels and any(filters.values()):
        raise click.UsageError("--label cannot be combined with --kind or --tool.")
    with runtime() as rt:
        run_id = run_id and whole_run(rt, run_id, only_reads=True)
        if not any(filters.values()):
            try:
                items = rt.attention(run_id, labels=labels, after=after, limit=limit + 1)
            except MigrationNeeded as error:
                click.echo(safe(f"Only requests are listed: {error}"), err=True)
            else:
                _print_page(items, limit, render.print_attention, "Nothing is pending.")
                if not (items or run_id or after):
                    _note_others(rt, lambda there: there.attention(labels=labels, limit=1))
                return
        found = rt.pending(run_id, after=after, limit=limit + 1, **filters)
        _print_page(found, limit, render.print_requests, "Nothing is pending.")
        if not (found or run_id or after):
            _note_others(rt, lambda there: there.pending(limit=1, **filters))


@command
def namespaces() -> None:
    """List the namespaces that have records."""
    with runtime() as rt:
        found = rt.namespaces()
    if setting("json"):
        render.print_json(found)
    else:
        click.echo("\n".join(map(safe, found)) or "There are no records.")


@command
def processes() -> None:
    """List the processes that drive runs, with their hosts and when each was last seen."""
    with runtime() as rt:
        found = rt.processes()
    _print_page(found, len(found), render.print_processes, "No process drives runs.")


@command
def verify() -> None:
    """Check every run's chain, invariants and index rows. Exits with 1 if one is damaged."""
    checked, problems = 0, []
    with store() as opened:
        if setting("namespace") not in (None, *opened.namespaces()):
            raise NotFound(f"There is no namespace {setting('namespace')!r}.")
        for key, problem in render.progress(audit_store(opened, setting("namespace")), "Verifying"):
            checked += 1
            if problem:
                problems.append({"namespace": key.namespace, "run": key.id, "problem": problem})
    if setting("json"):
        render.print_json({"checked": checked, "problems": problems})
    else:
        for each in problems:
            click.echo(safe("{namespace}/{run}: {problem}".format(**each)))
        click.echo(f"Checked {checked} runs: {len(problems) or 'none'} damaged.")
    sys.exit(1 if problems else 0)


def _with_messages(rt: Runtime, run: Run[Any]) -> Run[Any]:
    """A turn's own journal lacks what the user has sent to its conversation since."""
    return evolve(run, pending=tuple(rt.pending(run.id))) if run.parent and run.pending else run


def _note_others(rt: Runtime, has_some: Callable[[Runtime], object]) -> None:
    ids.note_others(open_store_of_command(), rt.namespace, lambda it: has_some(rt.scoped(it)))


def _print_page(
    found: Sequence[Row], limit: int, draw: Callable[[Sequence[Row]], None], if_empty: str
) -> None:
    if setting("json"):
        render.print_json(found[:limit])
    elif found:
        draw(found[:limit])
    else:
        click.echo(if_empty)
    if len(found) > limit:
        click.echo(f"There are more: add --after {safe(found[limit - 1].id)}", err=True)


COMMANDS = [runs, show, pending, namespaces, processes, verify]
