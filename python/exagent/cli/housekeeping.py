"""Commands that remove runs, move them between databases, or migrate a database."""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

import click

from exagent._native import FORMAT
from exagent.cli import render
from exagent.cli.common import by_option, command, runtime, setting, store
from exagent.journal import Store, cas
from exagent.journal import export as transfer
from exagent.journal.store import ExportedRecord, Migrates, Tally, all_heads
from exagent.values.errors import NotFound, RunBusy, RunConflict
from exagent.values.text import safe
from exagent.values.typed_text import duration

ONE_COPY = (
    "Only one copy may ever run, or each will make the same writes. Before you start workers on "
    "the new database, stop all that use the old one, and rename its file or revoke their access."
)


@command
@click.argument("run_id", required=False)
@click.option("--older-than", type=duration, metavar="TIME", help="Such as 30d, 12h or 0s.")
@click.option("--forget", is_flag=True, help="Leave no tombstone, so that an id can run again.")
@click.option("--dry-run", is_flag=True, help="List what would be removed, and remove nothing.")
@by_option
def prune(run_id: str | None, older_than: timedelta | None, **options: Any) -> None:
    """Remove final runs with nothing pending, and closed sessions: one, or all old enough."""
    if run_id is None and older_than is None:
        raise click.UsageError("Give a run's id, or --older-than.")
    pages = render.progress(iter(int, 1), "Pruning, in pages of 500")
    with runtime() as rt:
        one, age = [] if run_id is None else [run_id], older_than or timedelta(0)
        ids = rt.prune(*one, older_than=age, progress=lambda _: next(pages), **options)
    pages.close()
    if setting("json"):
        render.print_json({"would_prune" if options["dry_run"] else "pruned": ids})
    elif options["dry_run"]:
        click.echo("".join(f"{safe(id)}\n" for id in ids) + f"Would prune {len(ids):,}.")
    else:
        click.echo(f"Pruned {len(ids):,}.")
    if run_id is not None and not ids:
        why = (
            "it is pruned already, not over, too new, in a conversation's history, or has a request"
        )
        raise click.ClickException(safe(f"{run_id} was not pruned: {why}."))


@command
@click.argument("id")
@by_option
def erase(id: str, by: str) -> None:
    """Remove a run, or a conversation or a session with its turns and queue. Give its whole ID."""
    with runtime() as rt:
        erased = rt.erase(id, by=by)
    if setting("json"):
        render.print_json(erased)
    elif not (erased.has_removed_record or erased.runs):
        click.echo("Nothing was left to erase but any labels.")
    else:
        parts = f", with {len(erased.runs):,} turns and {len(erased.queued):,} queued messages"
        what = f"Erased the {erased.kind} {erased.id}{parts * (erased.kind != 'run')}."
        click.echo(safe(what))


@command
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--live", is_flag=True, help="Go on though runs are being driven, as for a backup.")
def export(file: str, live: bool) -> None:
    """Write every record, or those of --namespace, as JSON Lines. FILE must not exist yet."""
    namespace, damaged = setting("namespace"), list[str]()
    with store() as source:
        if namespace not in (None, *source.namespaces()):
            raise NotFound(f"There is no namespace {namespace!r}.")
        if not live:
            _require_quiet(source, namespace)
        lines = transfer.export_lines(source, namespace, lambda _, why: damaged.append(why))
        if file != "-" and os.path.exists(file):
            raise click.FileError(file, "it exists already")
        line = ""
        try:
            with _private_files(), click.open_file(file, "w", atomic=True) as out:
                for line in render.progress(lines, "Exporting"):
                    print(line, file=out)
        except OSError as error:
            raise click.FileError(file, error.strerror) from None
    for why in damaged:
        click.echo(safe(f"Left out: {why}"), err=True)
    click.echo(f"Exported {json.loads(line)['records']:,} records. {ONE_COPY}", err=True)
    sys.exit(1 if damaged else 0)


@command
@click.argument("file", type=click.File(encoding="utf-8-sig", errors="replace"))
def import_(file: TextIO) -> None:
    """Add an export's records, in their own namespaces: all of them, or none."""
    with store(create=True) as target, tempfile.TemporaryFile("w+", encoding="utf-8") as copy:
        shutil.copyfileobj(file, copy)

        def records(doing: str) -> Iterator[ExportedRecord | Tally]:
            copy.seek(0)
            found = render.progress(transfer.read_lines(copy), doing)
            return (each for each in found if setting("namespace") in (None, _namespace_of(each)))

        if conflicts := ["/".join(key) for key in transfer.conflicts(target, records("Verifying"))]:
            raise RunConflict(
                f"Nothing was imported. {len(conflicts):,} ids are here already, for other runs or "
                f"as older copies, such as {conflicts[0]}. Import into an empty database or schema."
            )
        are_new = Counter(transfer.restore(target, records("Importing")))
    if setting("json"):
        render.print_json({"imported": are_new[True], "present": are_new[False]})
    else:
        click.echo(f"Imported {are_new[True]:,} records; {are_new[False]:,} were here already.")
    click.echo(ONE_COPY, err=True)


@command
def migrate() -> None:
    """Bring the database to this version's format. Stop all older processes first."""
    with store() as opened:
        before = opened.migrate() if isinstance(opened, Migrates) else FORMAT
    if setting("json"):
        render.print_json({"before": before, "format": FORMAT})
    elif before == FORMAT:
        click.echo(f"The database has format {FORMAT} already.")
    else:
        click.echo(f"Migrated the database from format {before} to {FORMAT}.")


def _namespace_of(item: ExportedRecord | Tally) -> str:
    return item.namespace if isinstance(item, Tally) else item.head.key.namespace


@contextmanager
def _private_files() -> Iterator[None]:
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def _require_quiet(source: Store, namespace: str | None) -> None:
    now = source.now()
    for head in all_heads(source, namespace, ("running",)):
        if cas.is_held(head, now, source.is_dead):
            raise RunBusy(
                f"Run {head.key.id!r} is being driven, so an export would miss what it does next. "
                "Stop the workers first, or pass --live."
            )


import_.name = "import"

COMMANDS = [prune, erase, export, import_, migrate]
