"""The `chat` command, which holds a conversation in the terminal."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from exagent.blocking import Conversation, Runtime
from exagent.cli import render
from exagent.cli.common import (
    STOPPED,
    account_option,
    budget_options,
    by_option,
    command,
    label_option,
    runtime,
)
from exagent.cli.loading import deps_option, load, runnable
from exagent.cli.prompts import discard_typeahead, note, read, why_not_for
from exagent.core.types.ledger import limits_of
from exagent.definitions.agent import Agent
from exagent.values.budget import Budget
from exagent.values.errors import ExAgentError, StoreError
from exagent.values.normalise import Json, as_text, normalise
from exagent.values.runs import FINAL, Request, Run
from exagent.values.stream import (
    ModelReplied,
    RunStopped,
    StreamEvent,
    TextDelta,
    ToolStarted,
    Voided,
)
from exagent.values.text import clip, safe
from exagent.values.typed_text import json_object, json_or_text

HELP = "/abort ends a turn that waits, /resume tries it again, /reset forgets, /quit leaves."


@command
@click.argument("target", metavar="MODULE:OBJECT")
@click.option("--id", help="A known id continues its conversation.")
@click.option("--context", type=json_object, metavar="JSON")
@deps_option
@account_option
@label_option
@by_option
@budget_options
def chat(
    target: str,
    id: str | None,
    context: Json,
    deps: str,
    by: str,
    accounts: list[str],
    labels: dict[str, str],
    **limits: Any,
) -> None:
    """Talk to an agent. With no database, nothing is kept. Limits are totals for all its turns."""
    if not isinstance(agent := runnable(target), Agent):
        raise click.ClickException(f"{target} is no Agent, so it cannot hold a conversation.")
    turn_budget = Budget(bytes=limits.pop("bytes"))
    default = ":memory:" if id is None else None  # An id is of no use if nothing is kept.
    with runtime(create=True, default=default, deps=deps and load(deps)) as rt:
        terms: dict[str, Any] = {"budget": Budget(**limits), "turn_budget": turn_budget}
        terms |= {"accounts": accounts, "labels": labels}
        terms |= {} if context is None else {"context": context}
        talk = _Talk(rt, rt.conversation(agent, id, **terms), by)
        if raised := _above_all_earlier(rt, talk.conversation, limits):
            talk.conversation.extend(Budget(**raised), by=by)
        note(f"Conversation {talk.conversation.id}. {HELP}")
        with suppress(EOFError, KeyboardInterrupt):
            talk.take("/resume")
            while (line := read("> ")).lower() not in ("/quit", "/exit"):
                talk.take(line)
        is_waiting = talk.conversation.get().status not in ("idle", "waiting")
    sys.exit(STOPPED if is_waiting else 0)


def _above_all_earlier(
    rt: Runtime, conversation: Conversation[Any], given: dict[str, Any]
) -> dict[str, Any]:
    """The limits that are higher than ever. So the same command never undoes a person's change."""
    if not (limits := limits_of(Budget(**given))):
        return {}
    conversation.get()
    earlier = [each.data["limits"] for each in rt.events(conversation.id) if each.type == "fund"]
    highest = {name: max(each.get(name, 0) for each in earlier) for name in limits}
    return {name: given[name] for name, limit in limits.items() if limit > highest[name]}


class _Talk:
    """An interactive chat, which handles the user's lines and prompts for decisions."""

    def __init__(self, rt: Runtime, conversation: Conversation[Any], by: str) -> None:
        self._rt, self.conversation, self._by = rt, conversation, by

    def take(self, line: str) -> None:
        try:
            if line.lower() == "/reset":
                self.conversation.reset(by=self._by)
                note("The history is forgotten.")
            elif line.lower() == "/abort":
                self.conversation.abort(by=self._by)
                self._answer(None)
            elif line.lower() == "/resume":
                self._answer(None)
            elif line.startswith("/") and line[1:].isalpha():
                note(HELP)
            elif line:
                self._answer(line)
        except KeyboardInterrupt:
            note("\nAborting. What is in flight is still recorded.")
            self.conversation.abort(by=self._by)
        except ExAgentError as error:
            if isinstance(error, StoreError) or line == "/resume":
                raise
            note(f"{type(error).__name__}: {error}")

    def _answer(self, message: str | None) -> None:
        while run := _show(self.conversation.stream(message)):
            if run.status in FINAL or not run.pending:
                if run.status != "succeeded":
                    note(f"The turn is {run.status} ({run.reason}). {run.detail}")
                if run.status in FINAL and self._decide_for_background_calls():
                    self._answer(None)
                return
            for request in run.pending:
                self._decide(request)
            if run.status == "uncertain":
                return
            if {each.id for each in run.pending} & {each.id for each in self._rt.pending(run.id)}:
                note("That needs somebody else's approval. Then /resume.")
                return
            message = None

    def _decide_for_background_calls(self) -> bool:
        """Returns whether that has ended any request."""

        def pending() -> list[Request]:
            return [each for run in runs for each in self._rt.pending(run)]

        runs = self.conversation.get().background
        for request in (before := pending()):
            self._decide(request)
        return bool({each.id for each in before} - {each.id for each in pending()})

    def _decide(self, request: Request) -> None:
        if why_not := why_not_for(request, self._by):
            note(why_not)
            return
        if request.kind == "approval":
            discard_typeahead()
        request = self._rt.request(request.id)  # This also has what the user has sent since.
        render.print_requests([request], advise=request.kind == "uncertain")
        if request.question:
            self._rt.answer(request.id, json_or_text(read("Your answer: ")), by=self._by)
        elif request.kind == "uncertain":
            note("Resolve that from a shell, and then /resume.")
        elif (reply := read("Approve? [y/N, or why not] ")).lower() in ("y", "yes"):
            self._rt.approve(request.id, by=self._by)
        else:
            reason = "" if reply.lower() in ("n", "no") else reply
            self._rt.deny(request.id, by=self._by, reason=reason)
            note("Denied.")


def _show(events: Iterable[StreamEvent[Any]]) -> Run[Any] | None:
    """Print a turn's events, and return the run as it stopped.

    Only the root agent's text is printed. The work of its children is shown as tool calls.
    """
    run: Run[Any] | None = None
    has_replied = False
    for event in events:
        match event:
            case TextDelta(path, text) if "/" not in path:
                click.echo(safe(text, keep="\n\t"), nl=False)
            case ModelReplied(path, response) if "/" not in path and response.content:
                click.echo()
                has_replied = True
            case Voided(path, reason) if "/" not in path:
                note(f"\n(Disregard that. {reason})")
            case ToolStarted(path, call):
                note(clip(f"[{path}: {call.name} {as_text(normalise(call.args))}]", 200))
            case RunStopped():
                run = event.run
                # Print the output if it was not streamed: it is typed, or a worker drove the turn.
                if run.status == "succeeded" and not (has_replied and isinstance(run.output, str)):
                    click.echo(safe(as_text(normalise(run.output)), keep="\n\t"))
            case _:
                pass
    return run


COMMANDS = [chat]
