"""Commands that record an operator's decisions. None of them needs the agent's code."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
from attrs import evolve

from exagent.blocking import Runtime
from exagent.cli import render
from exagent.cli.common import (
    budget_options,
    by_option,
    command,
    handle,
    runtime,
    setting,
    whole_request,
    whole_run,
)
from exagent.core.rules.authority import with_changes
from exagent.values.budget import Budget
from exagent.values.errors import AlreadyDecided
from exagent.values.normalise import Json
from exagent.values.runs import Request, Run
from exagent.values.text import safe
from exagent.values.tool_outcomes import NOT_DONE, Done
from exagent.values.typed_text import json_object, json_or_text

request_argument = click.argument("request_id")
requests_argument = click.argument("request_ids", nargs=-1, required=True, metavar="REQUEST_ID...")


@command
@requests_argument
@click.option("--args", type=json_object, metavar="JSON", help="Arguments to change first.")
@by_option
def approve(request_ids: list[str], args: Json, by: str) -> None:
    """Let calls run, or vote for those that need more than one approver."""
    if args is not None and len(request_ids) > 1:
        raise click.UsageError("--args edits one call, so give one request.")
    with runtime() as rt:
        ids = [whole_request(rt, each) for each in request_ids]
        shown = _open_among(rt, ids)
        runs = rt.approve(ids, by=by) if args is None else [rt.approve(ids[0], by=by, args=args)]
    if args is not None:
        shown = [
            evolve(it, args=with_changes(it.args, args, it.schema, it.args), summary="")
            for it in shown
        ]
    waiting, asked = {each.id: each for run in runs for each in run.pending}, set(ids)
    has_policy = any(each.approvers > 1 for each in shown)

    def what_it_did(run: Run[Any]) -> str:
        if any(each.id in asked for each in run.pending):
            return "Voted: more approvals are needed."
        if args is not None and has_policy:
            return "Edited: any further approvals are asked for when the run goes on."
        return "Approved."

    echoed = [waiting.get(each.id) or evolve(each, approvers=1) for each in shown]
    _report_all(what_it_did, runs, echoed, len(ids))


@command
@requests_argument
@click.option("--reason", default="", help="What the model is told.")
@click.option("--stop", is_flag=True, help="Also cancel the run.")
@by_option
def deny(request_ids: list[str], reason: str, stop: bool, by: str) -> None:
    """Refuse calls."""
    with runtime() as rt:
        ids = [whole_request(rt, each) for each in request_ids]
        shown = _open_among(rt, ids)
        runs = rt.deny(ids, by=by, reason=reason, stop=stop)
    _report_all(lambda _: "Denied.", runs, shown, len(ids))


@command
@request_argument
@click.argument("value", type=lambda text: Done(json_or_text(text)))
@by_option
def answer(request_id: str, value: Done, by: str) -> None:
    """Answer a question with VALUE, which is JSON or plain text."""
    with runtime() as rt:
        _report("Answered.", rt.answer(whole_request(rt, request_id), value.value, by=by))


@command
@request_argument
@click.option(
    "--done",
    type=lambda text: Done(json_or_text(text)),
    metavar="VALUE",
    help="It landed, and this JSON or text is its result.",
)
@click.option("--not-done", is_flag=True, help="It did not land, so it will run again.")
@click.option("--force", is_flag=True, help="Accept --not-done though it might still land.")
@by_option
def resolve(request_id: str, done: Done | None, not_done: bool, force: bool, by: str) -> None:
    """Say what an uncertain write did."""
    if (done is not None) == not_done:
        raise click.UsageError("Give either --done VALUE or --not-done.")
    with runtime() as rt:
        _report(
            "Resolved.",
            rt.resolve(whole_request(rt, request_id), done or NOT_DONE, by=by, force=force),
        )


@command
@click.argument("run_id")
@click.option("--reason", default="")
@by_option
def cancel(run_id: str, reason: str, by: str) -> None:
    """Stop a run for good. Writes in flight are still recorded."""
    with runtime() as rt:
        run = rt.cancel(whole_run(rt, run_id), by=by, reason=reason)
    done = {"cancelled": "Cancelled.", "running": "It will stop when what is in flight has ended."}
    done["failed"] = "It had already failed, and cannot be retried now."
    _report(done.get(run.status, "It had already ended."), run)


@command
@click.argument("run_id")
@by_option
def retry(run_id: str, by: str) -> None:
    """Make a failed run ready again. Nothing that it has done is repeated."""
    with runtime() as rt:
        _report("Retried.", rt.retry(whole_run(rt, run_id), by=by))


@command
@click.argument("run_id")
@click.argument("name")
@click.argument("value", type=lambda text: Done(json_or_text(text)), default="null")
@click.option("--id", help="A known id is not taken again.")
@by_option
def signal(run_id: str, name: str, value: Done, id: str | None, by: str) -> None:
    """Send a run the signal NAME with VALUE, which is JSON or plain text."""
    with runtime() as rt:
        _report("Sent.", rt.signal(whole_run(rt, run_id), name, value.value, id=id, by=by))


@command
@click.argument("process")
@by_option
def declare_dead(process: str, by: str) -> None:
    """Vouch that a process has ended, so that reconcilers can settle its writes."""
    with runtime() as rt:
        info = rt.declare_dead(process, by=by)
    render.print_json(info) if setting("json") else render.print_processes([info])


@command
@click.argument("run_id")
@budget_options
@by_option
@click.option("--node", metavar="PATH", help="Whose limits to raise. It may have * in it.")
def extend(run_id: str, by: str, node: str | None, **totals: Any) -> None:
    """Raise the budget of a run, a conversation or a session to new totals."""
    with runtime() as rt:
        run_id = whole_run(rt, run_id)
        if (record := handle(rt, run_id)) is None:
            _report("Extended.", rt.extend(run_id, Budget(**totals), by=by, node=node))
        elif node or set(totals.values()) == {None}:
            raise click.UsageError("For a conversation or a session, give totals and no --node.")
        else:
            record.extend(Budget(**totals), by=by)
            render.print_json(record.get()) if setting("json") else click.echo("Extended.")


@command
@click.argument("run_id")
@budget_options
@by_option
def limit(run_id: str, by: str, **limits: Any) -> None:
    """Lower the limits of a run, a conversation or a session, or add ones that it lacks."""
    with runtime() as rt:
        run = rt.limit(whole_run(rt, run_id), Budget(**limits), by=by)
    render.print_json(run) if setting("json") else click.echo("Limited.")


def _open_among(rt: Runtime, ids: list[str]) -> list[Request]:
    """An id always stands for one call, so these are what a decision on them is about."""
    found: dict[str, Request] = {}
    for id in ids:
        if id not in found:
            with suppress(AlreadyDecided):
                request = rt.request(id)
                others = rt.pending(request.run_id) if ids[1:] else []
                found |= {each.id: each for each in [*others, request]}
    return [found[id] for id in dict.fromkeys(ids) if id in found]


def _report_all(
    done: Callable[[Run[Any]], str], runs: list[Run[Any]], requests: list[Request], count: int
) -> None:
    if setting("json"):
        render.print_json(runs if count > 1 else runs[0])
        return
    render.print_requests(requests, advise=False)
    for run in runs:
        _report(done(run), run)


def _report(done: str, run: Run[Any]) -> None:
    if setting("json"):
        render.print_json(run)
        return
    waiting = f", with {len(run.pending)} pending" if run.pending else ""
    resume = ": resume it to go on" if run.status == "ready" else ""
    click.echo(safe(f"{done} Run {run.id} is {run.status}{waiting}{resume}."))


# Let these take a value such as -5, which click would read as an option.
answer.context_settings["ignore_unknown_options"] = True
signal.context_settings["ignore_unknown_options"] = True

COMMANDS = [approve, deny, answer, resolve, signal, cancel, retry, declare_dead, extend, limit]
