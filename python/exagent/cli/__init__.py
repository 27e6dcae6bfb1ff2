"""The `exagent` command."""

import click

from exagent.cli import deciding, reading, running
from exagent.cli.common import remember_shared_options

__all__ = ["main"]


@click.group(
    commands=[*reading.COMMANDS, *deciding.COMMANDS, *running.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="exagent-runtime")
@remember_shared_options
def main() -> None:
    """Inspect, decide on and drive exagent runs."""
