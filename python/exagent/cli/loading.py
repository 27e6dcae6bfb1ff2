"""Imports what a command names as `module:object`."""

import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.tool_protocols import Tool

deps_option = click.option("--deps", metavar="MODULE:OBJECT", help="A value, or a factory of one.")
targets_argument = click.argument("targets", metavar="MODULE:OBJECT...", nargs=-1, required=True)


def load(target: str) -> object:
    module, _, name = target.strip().partition(":")
    if not module or not name:
        raise click.UsageError(f"Name it as module:object, such as app:support, not {target!r}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (AttributeError, ImportError, ValueError) as error:
        raise click.ClickException(f"Cannot load {target}: {error}") from None


def runnable(target: str) -> Runnable:
    return _checked(target, load(target))


def runnables(targets: Iterable[str]) -> list[Runnable]:
    """Load the agents, flows and tools that the targets name. A target may name a list of them."""
    found = []
    for target in targets:
        loaded = load(target)
        items = loaded if isinstance(loaded, list | tuple) else [loaded]
        found += [_checked(target, item) for item in items]
    return found


def _checked(target: str, found: object) -> Runnable:
    if not (isinstance(found, (AgentOrFlow, Tool))):
        raise click.ClickException(f"{target} is a {type(found).__name__}, and cannot be run.")
    return found
