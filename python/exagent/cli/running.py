"""Commands that import an agent and drive it."""

import logging
import secrets
import sys
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, get_args

import click

from exagent.blocking import Runtime
from exagent.cli import render
from exagent.cli.common import (
    STOPPED,
    UNSUCCESSFUL,
    account_option,
    budget_options,
    command,
    label_option,
    runtime,
    setting,
    store,
    whole_run,
)
from exagent.cli.loading import deps_option, load, runnable, runnables, targets_argument
from exagent.cli.tree import live_progress, tree_rows
from exagent.core.read.deploy_check import Finding
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import AgentOrFlow
from exagent.definitions.tree import identify
from exagent.definitions.workflows import Workflow
from exagent.values.budget import Budget
from exagent.values.errors import CorruptJournal, NewerFormat, NotFound
from exagent.values.normalise import Json
from exagent.values.runs import FINAL, Run, Status
from exagent.values.text import safe
from exagent.values.typed_text import json_object, json_or_text

wait_option = click.option("--wait", is_flag=True, help="Wait if the run has a live owner.")


@command
@click.argument("target", metavar="MODULE:OBJECT")
@click.argument("prompt", required=False)
@click.option("--id", help="A known id continues its run.")
@click.option("--context", type=json_object, metavar="JSON")
@click.option("--submit", is_flag=True, help="Only store it, for a worker.")
@account_option
@label_option
@deps_option
@wait_option
@budget_options
def run(
    target: str,
    prompt: str | None,
    id: str | None,
    context: Json,
    submit: bool,
    accounts: list[str],
    labels: dict[str, str],
    deps: str,
    wait: bool,
    **limits: Any,
) -> None:
    """Run an agent, a flow, a workflow or a tool on PROMPT. This may create the database."""
    with _keep_stdout_for_json():
        root = runnable(target)
        if prompt is None and not isinstance(root, Workflow):
            raise click.MissingParameter(param_hint="'PROMPT'", param_type="argument")
        try:
            is_tool = not isinstance(root, AgentOrFlow)
            read = str if isinstance(root, Agent) else json_object if is_tool else json_or_text
            input = None if prompt is None else read(prompt)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="PROMPT") from None
        id = f"run-{secrets.token_hex(8)}" if id is None else id
        with (
            runtime(create=True, deps=deps and load(deps)) as rt,
            live_progress(lambda: rt.get(id)),
        ):
            start: Any = rt.submit if submit else rt.call if is_tool else rt.run
            result = start(
                root,
                input,
                id=id,
                context=context,
                budget=Budget(**limits),
                accounts=accounts,
                labels=labels,
                wait=wait,
            )
    _finish(result, expected="ready" if submit else None)


@command
@click.argument("target", metavar="MODULE:OBJECT")
@click.argument("run_id")
@deps_option
@wait_option
def resume(target: str, run_id: str, deps: str, wait: bool) -> None:
    """Continue a stored run."""
    with (
        _keep_stdout_for_json(),
        runtime(agents=[runnable(target)], deps=deps and load(deps)) as rt,
    ):
        run_id = whole_run(rt, run_id)
        with live_progress(lambda: rt.get(run_id)):
            result = rt.resume(run_id, wait=wait)
    _finish(result)


@command
@targets_argument
@click.option("--concurrency", type=click.IntRange(1), default=10, show_default=True)
@click.option("--namespaces", metavar="A,B|*", help="Those to serve, or * for all.")
@click.option("--per-namespace", type=click.IntRange(1), help="The most places for any one.")
@click.option("--until-idle", is_flag=True, help="Exit when there is nothing left to take.")
@click.option(
    "--grace", type=click.FloatRange(0), default=30, show_default=True, help="Seconds to drain for."
)
@click.option("--stream/--no-stream", default=True, help="Stream responses that nobody reads yet.")
@click.option("--lease", type=float, default=30, show_default=True, help="Seconds.")
@click.option(
    "--on-attention", metavar="MODULE:OBJECT", help="A function to tell of what needs a person."
)
@deps_option
def worker(
    targets: list[str],
    lease: float,
    deps: str,
    namespaces: str | None,
    on_attention: str | None,
    **options: Any,
) -> None:
    """Drive these agents' runs and conversations until SIGTERM or Ctrl-C."""
    agents = runnables(targets)
    told: Any = load(on_attention) if on_attention else None
    with runtime(
        create=True, agents=agents, lease=lease, deps=deps and load(deps), on_attention=told
    ) as rt:
        where = f"the namespace {rt.namespace}"
        if namespaces is not None:
            options["namespaces"] = namespaces.split(",")
            where = (
                "all namespaces" if namespaces.strip() == "*" else f"the namespaces {namespaces}"
            )
        logging.getLogger("exagent").setLevel(logging.INFO)
        names = ", ".join(identify(each)[1] for each in agents)
        click.echo(safe(f"Working for {names} in {where}."), err=True)
        click.echo(f"Stopped, after moving runs on {rt.work(**options)} times.", err=True)


@command
@targets_argument
def check(targets: list[str]) -> None:
    """Say which open runs this code would refuse (exit 4), or deny or ask about again (exit 3).

    It covers every namespace, unless one is named.
    """
    with _keep_stdout_for_json():
        agents = runnables(targets)
    names, findings, checked = {identify(each)[1] for each in agents}, [], 0
    open_statuses = [each for each in get_args(Status) if each not in FINAL]
    with store() as opened, Runtime(opened, agents=agents) as whole:
        namespaces = [setting("namespace")] if setting("namespace") else whole.namespaces()
        scopes = map(whole.scoped, namespaces)
        runs = [(rt, run) for rt in scopes for run in rt.runs(status=open_statuses, limit=None)]
        others = Counter(run.name for _, run in runs if run.name not in names)
        for rt, run in render.progress(
            [each for each in runs if each[1].name in names], "Checking"
        ):
            try:
                found = rt.check(run.id)
            except (CorruptJournal, NewerFormat) as error:
                found = [Finding("refused", str(error))]
            except NotFound:  # The run has ended and been pruned since it was listed.
                continue
            findings += [{"namespace": rt.namespace, "run": run.id, **f._asdict()} for f in found]
            checked += 1
    if setting("json"):
        render.print_json({"checked": checked, "findings": findings, "others": dict(others)})
    else:
        if findings:
            render.print_table(
                ["namespace", "run", "finding", ""], [list(each.values()) for each in findings]
            )
        click.echo(f"Checked {checked} open runs: {len(findings) or 'no'} findings.")
        for name, count in others.items():
            click.echo(safe(f"Not checked: {count} open runs of {name}, which was not named."))
    if findings:
        sys.exit(UNSUCCESSFUL if any(each["kind"] == "refused" for each in findings) else STOPPED)


def _keep_stdout_for_json() -> AbstractContextManager[object]:
    return redirect_stdout(sys.stderr) if setting("json") else nullcontext()


def _finish(result: Run[Any], expected: str | None = None) -> None:
    if setting("json"):
        render.print_json(result)
    else:
        render.print_run(result, tree_rows(result))
    if result.status not in ("succeeded", expected):
        sys.exit(UNSUCCESSFUL if result.status in FINAL else STOPPED)


COMMANDS = [run, resume, worker, check]
