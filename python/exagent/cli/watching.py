"""The `watch` command, which shows runs and their events as they happen."""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import get_args

import click
from attrs import evolve
from rich.console import Console
from rich.live import Live

from exagent.blocking import Runtime
from exagent.cli import render
from exagent.cli.common import UNSUCCESSFUL, command, raw_option, runtime, setting, whole_run
from exagent.cli.tree import live_progress, tree_rows
from exagent.values.errors import NotFound, RunConflict
from exagent.values.runs import FINAL, RunInfo, Status

OPEN = [status for status in get_args(Status) if status not in FINAL]
SHOWN = 200


@command
@click.argument("id", required=False)
@click.option("--after", type=click.IntRange(0), default=0, help="The last event that you have.")
@click.option("--interval", type=click.FloatRange(0.05), default=1, help="Seconds between looks.")
@raw_option
def watch(id: str | None, after: int, interval: float, raw: bool) -> None:
    """Follow a run, a conversation or a session until it ends, or else all runs until Ctrl-C."""
    with runtime() as rt, suppress(KeyboardInterrupt):
        if id is None:
            _watch_all(rt, interval)
        else:
            _watch_one(rt, whole_run(rt, id, only_reads=True), after, raw)


def _watch_one(rt: Runtime, id: str, after: int, raw: bool) -> None:
    run = None
    with suppress(RunConflict):  # The id belongs to a conversation or a session.
        run = rt.get(id)
    is_drawn = run is not None and sys.stdout.isatty() and not (raw or setting("json"))
    with live_progress(lambda: rt.get(id)) if is_drawn else nullcontext():
        for entry in rt.events(id, after=after, follow=True, raw=raw):
            if not is_drawn:
                render.print_event(entry, as_json=bool(setting("json")))
    if run is not None:
        run = rt.get(id)
        if is_drawn:
            render.print_run(run, tree_rows(run))
        sys.exit(0 if run.status == "succeeded" else UNSUCCESSFUL)


def _watch_all(rt: Runtime, interval: float) -> None:
    console = Console(emoji=False, highlight=False, markup=False)
    if console.is_terminal and not setting("json"):
        with Live(console=console, auto_refresh=False) as live:
            for runs in _looks(rt, interval):
                rows = render.run_rows(runs[: max(1, console.height - 3)])
                live.update(render.as_table(render.RUN_HEADERS, rows), refresh=True)
    seen: dict[str, tuple[object, ...]] = {}
    for runs in _looks(rt, interval):
        before, seen = seen, {run.id: (run.status, run.reason, run.pending) for run in runs}
        for run in reversed(runs):
            if before.get(run.id) != seen[run.id]:
                render.print_change(run, as_json=bool(setting("json")))


def _looks(rt: Runtime, interval: float) -> Iterator[list[RunInfo]]:
    """Yield a list of runs every `interval` seconds.

    Each list has the newest open runs, and then the runs that are new or have just ended.
    """
    were_open: list[RunInfo] = []
    while True:
        runs = {run.id: run for run in (*rt.runs(status=OPEN, limit=SHOWN), *rt.runs(limit=SHOWN))}
        for run in were_open:
            with suppress(NotFound):
                if run.id not in runs:
                    now = rt.get(run.id)
                    runs[run.id] = evolve(
                        run, status=now.status, reason=now.reason, pending=len(now.pending)
                    )
        yield list(runs.values())
        were_open = [run for run in runs.values() if run.status in OPEN][:SHOWN]
        time.sleep(interval)


COMMANDS = [watch]
