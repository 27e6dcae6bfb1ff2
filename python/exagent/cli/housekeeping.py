"""Commands that remove runs, or move them between databases."""

import shutil
import sys
import tempfile
from collections import Counter
from datetime import timedelta
from typing import TextIO

import click

from exagent.cli import render
from exagent.cli.common import by_option, command, duration, runtime, setting, store
from exagent.journal import Store, transfer
from exagent.journal.audit import all_heads
from exagent.values.errors import NotFound, RunBusy

ONE_COPY = (
    "Only one copy may ever run, or each will make the same writes. Before you start workers on "
    "the new database, stop all that use the old one, and rename its file or revoke their access."
)


@command
@click.argument("run_id", required=False)
@click.option("--older-than", type=duration, metavar="TIME", help="Such as 30d, 12h or 0s.")
@click.option("--forget", is_flag=True, help="Leave no tombstone, so that an id can run again.")
@by_option
def prune(run_id: str | None, older_than: timedelta | None, forget: bool, by: str) -> None:
    """Remove final runs with nothing pending: one, or all that are old enough."""
    if run_id is None and older_than is None:
        raise click.UsageError("Give a run's id, or --older-than.")
    pages = render.progress(iter(int, 1), "Pruning, in pages of 500")
    with runtime() as rt:
        age = older_than or timedelta(0)
        ids = rt.prune(run_id, older_than=age, forget=forget, by=by, progress=lambda _: next(pages))
    pages.close()
    if setting("json"):
        render.print_json({"pruned": ids})
    else:
        click.echo(f"Pruned {len(ids):,}.")
    if run_id is not None and not ids:
        why = (
            "it is not final, has a request pending, is too new, or is in a conversation's history"
        )
        raise click.ClickException(render.safe(f"{run_id} was not pruned: {why}."))


@command
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--live", is_flag=True, help="Go on though runs are being driven, as for a backup.")
def export(file: str, live: bool) -> None:
    """Write every record, or those of --namespace, as JSON Lines. FILE must not exist yet."""
    namespace = setting("namespace")
    with store() as source:
        if namespace not in (None, *source.namespaces()):
            raise NotFound(f"There is no namespace {namespace!r}.")
        if not live:
            _require_quiet(source, namespace)
        keys = transfer.keys_in(source, namespace)
        try:
            with click.open_file(file, "w" if file == "-" else "x") as out:
                for line in transfer.export_lines(source, render.progress(keys, "Exporting")):
                    print(line, file=out)
        except OSError as error:
            raise click.FileError(file, error.strerror) from None
    click.echo(f"Exported {len(keys):,} records. {ONE_COPY}", err=True)


@command
@click.argument("file", type=click.File(encoding="utf-8-sig", errors="replace"))
def import_(file: TextIO) -> None:
    """Add an export's records, in their own namespaces. Exits with 1 if an id is another run's."""
    fates, conflicts = Counter[str](), []
    with store(create=True) as target, tempfile.TemporaryFile("w+", encoding="utf-8") as text:
        shutil.copyfileobj(file, text)  # It is read twice, so that a bad one imports nothing.
        text.seek(0)
        for _ in render.progress(transfer.read_lines(text), "Verifying"):
            pass
        text.seek(0)
        wanted = (
            r
            for r in transfer.read_lines(text)
            if setting("namespace") in (None, r.head.key.namespace)
        )
        for key, fate in render.progress(transfer.restore(target, wanted), "Importing"):
            fates[fate] += 1
            conflicts += ["/".join(key)] * (fate == "conflict")
    if setting("json"):
        render.print_json(
            {"imported": fates["imported"], "present": fates["present"], "conflicts": conflicts}
        )
    else:
        for each in conflicts:
            click.echo(render.safe(f"{each} is here already, with another history. It was left."))
        click.echo(
            f"Imported {fates['imported']:,} records; {fates['present']:,} were here already."
        )
    click.echo(ONE_COPY, err=True)
    sys.exit(1 if conflicts else 0)


def _require_quiet(source: Store, namespace: str | None) -> None:
    now = source.now()
    for head in all_heads(source, namespace, ("running",)):
        if head.lease_until > now and not source.is_dead(
            (head.listing.owner or "").partition("/")[0]
        ):
            raise RunBusy(
                f"Run {head.key.id!r} is being driven, so an export would miss what it does next. "
                "Stop the workers first, or pass --live."
            )


import_.name = "import"

COMMANDS = [prune, export, import_]
