"""Commands that import an agent and drive it."""

import pkgutil
import secrets
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import click

from exagent.cli import render
from exagent.cli.common import budget_options, command, json_object, json_or_text, runtime, setting
from exagent.cli.tree import live_progress, tree_rows
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import Delegating, Runnable
from exagent.definitions.tools import Tool
from exagent.values.budget import Budget
from exagent.values.normalise import Json
from exagent.values.runs import FINAL, Run

STOPPED, UNSUCCESSFUL = 3, 4
"""Exit codes. 0 is success, 1 an error and 2 a mistake in the command line."""

deps_option = click.option("--deps", metavar="MODULE:OBJECT", help="A value, or a factory of one.")
wait_option = click.option("--wait", is_flag=True, help="Wait if the run has a live owner.")


@command
@click.argument("target", metavar="MODULE:OBJECT")
@click.argument("prompt")
@click.option("--id", help="A known id continues its run.")
@click.option("--context", type=json_object, metavar="JSON")
@deps_option
@wait_option
@budget_options
def run(
    target: str, prompt: str, id: str | None, context: Json, deps: str, wait: bool, **limits: Any
) -> None:
    """Run an agent, a flow or a tool on PROMPT. This may create the database."""
    with _keep_stdout_for_json():
        root = _runnable(target)
        try:
            is_tool = not isinstance(root, Delegating)
            read = str if isinstance(root, Agent) else json_object if is_tool else json_or_text
            input = read(prompt)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="PROMPT") from None
        id = f"run-{secrets.token_hex(8)}" if id is None else id
        with (
            runtime(create=True, deps=deps and _load(deps)) as rt,
            live_progress(lambda: rt.get(id)),
        ):
            start: Any = rt.call if is_tool else rt.run
            result = start(root, input, id=id, context=context, budget=Budget(**limits), wait=wait)
    _finish(result)


@command
@click.argument("target", metavar="MODULE:OBJECT")
@click.argument("run_id")
@deps_option
@wait_option
def resume(target: str, run_id: str, deps: str, wait: bool) -> None:
    """Continue a stored run."""
    with (
        _keep_stdout_for_json(),
        runtime(agents=[_runnable(target)], deps=deps and _load(deps)) as rt,
        live_progress(lambda: rt.get(run_id)),
    ):
        result = rt.resume(run_id, wait=wait)
    _finish(result)


def _keep_stdout_for_json() -> AbstractContextManager[object]:
    return redirect_stdout(sys.stderr) if setting("json") else nullcontext()


def _load(target: str) -> object:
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


def _runnable(target: str) -> Runnable:
    found = _load(target)
    if not isinstance(found, Delegating | Tool):
        raise click.ClickException(f"{target} is a {type(found).__name__}, and cannot be run.")
    return found


def _finish(result: Run[Any]) -> None:
    if setting("json"):
        render.print_json(result)
    else:
        render.print_run(result, tree_rows(result))
    if result.status != "succeeded":
        sys.exit(UNSUCCESSFUL if result.status in FINAL else STOPPED)


COMMANDS = [run, resume]
