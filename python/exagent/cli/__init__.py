"""The `exagent` command."""

import click

from exagent.cli import (
    chat,
    deciding,
    housekeeping,
    kit,
    reading,
    review,
    running,
    spending,
    ui,
    watching,
)
from exagent.cli.common import remember_shared_options

__all__ = ["main"]


@click.group(
    commands=[
        each
        for module in (
            reading,
            watching,
            deciding,
            review,
            ui,
            running,
            chat,
            spending,
            housekeeping,
            kit,
        )
        for each in module.COMMANDS
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="exagent-runtime")
@remember_shared_options
def main() -> None:
    """Inspect, decide on and drive exagent runs."""
