"""Commands that check another implementation, and that measure a store."""

import json
import math
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

from exagent.cli import render
from exagent.cli.common import command, plain_errors, setting
from exagent.values.text import safe


@command
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--command", "program", metavar="COMMAND", help="Check what this prints.")
@click.option(
    "--copy-specs",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Copy the models and the vectors to this new folder.",
)
def conformance(files: tuple[str, ...], program: str | None, folder: Path | None) -> None:
    """Check another implementation's commits or traces. Exits with 1 if a step is wrong.

    FILES are JSON Lines. A command gets the test vectors on its standard input.
    """
    from exagent.specs import claims, spin
    from exagent.specs.conformance import problems

    if not (files or program or folder):
        raise click.UsageError("Give files, or --command.")
    if folder:
        try:
            shutil.copytree(spin.FOLDER, folder, ignore=shutil.ignore_patterns("*.py", "__*"))
        except OSError as error:
            raise click.FileError(str(folder), error.strerror) from None
    sources = []
    for name in files:
        with click.open_file(name, "rb") as file:
            sources.append(("The input" if name == "-" else name, file.read(claims.MOST_BYTES + 1)))
    if program:
        questions = (json.dumps(claims.question(each)) for each in claims.vectors().values())
        sources.append(("The output", _output_of(program, "\n".join(questions) + "\n")))
    found = []
    with plain_errors():
        for source, data in sources:
            if not (read := list(claims.read_claims(source, data))):
                raise click.ClickException(safe(f"{source} has nothing to check."))
            found += read
        wrong = list(problems(found))
    if setting("json"):
        render.print_json({"checked": len(found), "problems": wrong})
    elif sources:
        click.echo("".join(f"{safe(each)}\n" for each in wrong), nl=False)
        click.echo(f"Checked {len(found):,}: {len(wrong) or 'none'} wrong.")
    sys.exit(1 if wrong else 0)


@command
@click.option(
    "--seconds",
    type=click.FloatRange(0, 600),
    default=2,
    show_default=True,
    help="For each of the six measures.",
)
def bench(seconds: float) -> None:
    """Measure commits and turns on your disk or server, in a folder or schema that is removed.

    Your database is not opened. Without one, this measures SQLite in the current folder.
    """
    from exagent.testing.benchmark import measure
    from exagent.testing.scratch import scratch

    if math.isnan(seconds):
        raise click.BadParameter("give a number", param_hint="--seconds")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with plain_errors(), scratch(setting("db") or ".") as place:
            measures = list(render.progress(measure(place, seconds), "Measuring"))
    finally:
        signal.signal(signal.SIGTERM, before)
    if setting("json"):
        render.print_json({"store": place.name, "measures": [each._asdict() for each in measures]})
        return
    click.echo(safe(place.name))
    rows = [
        [what, str(count), f"{rate:,.0f}", f"{median:.2f}", f"{p99:.2f}", f"{share:.0%}"]
        for what, count, rate, median, p99, share in measures
    ]
    render.print_table(["", "at once", "per second", "median ms", "99% ms", "of raw"], rows)


def _output_of(program: str, questions: str) -> bytes:
    try:
        words = shlex.split(program) or [program]
        done = subprocess.run(words, input=questions.encode(), stdout=subprocess.PIPE)
    except (OSError, ValueError) as error:
        raise click.ClickException(safe(f"Could not run the command: {error}")) from None
    if done.returncode:
        raise click.ClickException(f"The command has exited with {done.returncode}.")
    return done.stdout


COMMANDS = [conformance, bench]
