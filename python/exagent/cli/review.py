"""The `review` command, which walks through everything that waits for a person."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import click

from exagent.blocking import Runtime
from exagent.cli import ids, render
from exagent.cli.common import by_option, command, label_option, open_store_of_command, runtime
from exagent.cli.prompts import discard_typeahead, note, read, why_not_for
from exagent.values.errors import ExAgentError, StoreError
from exagent.values.fleet import Attention
from exagent.values.runs import Request
from exagent.values.tool_outcomes import NOT_DONE, Done
from exagent.values.typed_text import json_object, json_or_text

PAGE = 100
CHOICES = {
    "approval": {"a": "approve", "d": "deny", "e": "edit"},
    "question": {"a": "answer"},
    "diverged": {"a": "answer"},
    "uncertain": {"d": "done", "n": "not done"},
    "failed": {"r": "retry"},
}


@command
@label_option
@by_option
def review(labels: dict[str, str], by: str) -> None:
    """Go through what waits for a person, oldest first, and decide each item or skip it."""
    counts = Counter[str]()
    with runtime() as rt:
        with suppress(EOFError, KeyboardInterrupt):
            for item in _inbox(rt, labels):
                counts[_take_up(rt, item, by)] += 1
            if not counts:
                ids.note_others(
                    open_store_of_command(),
                    rt.namespace,
                    lambda there: rt.scoped(there).attention(labels=labels, limit=1),
                )
                click.echo("Nothing is pending.")
                return
        click.echo(f"Decided {counts['decided']}, and left {counts['left']}.")


def _inbox(rt: Runtime, labels: dict[str, str]) -> Iterator[Attention]:
    after = None
    while page := rt.attention(labels=labels, after=after, limit=PAGE):
        yield from page
        after = page[-1].id


def _take_up(rt: Runtime, item: Attention, by: str) -> str:
    """A request is read again before each prompt, since others may be deciding too."""
    while True:
        try:
            request = item.request and rt.request(item.id)
        except ExAgentError as error:
            note(str(error))
            return "gone"
        discard_typeahead()
        choices = CHOICES.get(item.kind, {})
        if request and (why_not := why_not_for(request, by)):
            note(why_not)
            choices = {"d": "deny"}
        if request:
            render.print_requests([request], advise=False)
        else:
            render.print_attention([item])
        if (choice := _choose(choices | {"s": "skip", "q": "quit"})) == "skip":
            return "left"
        if choice == "quit":
            raise EOFError
        try:
            note(_carry_out(rt, item, request, choice, by))
        except (ExAgentError, ValueError) as error:
            if isinstance(error, StoreError):
                raise
            note(f"{type(error).__name__}: {error}")
        else:
            return "decided"


def _choose(choices: dict[str, str]) -> str:
    prompt = ", ".join(f"[{key}]{word[1:]}" for key, word in choices.items())
    while True:
        typed = read(f"{prompt}? ").lower() or "s"
        if choice := choices.get(typed) or (typed in choices.values() and typed):
            return choice


def _carry_out(rt: Runtime, item: Attention, request: Request | None, choice: str, by: str) -> str:
    if request is None:
        run = rt.retry(item.run_id, by=by)
    elif choice == "approve":
        run = rt.approve(request.id, by=by)
    elif choice == "edit":
        run = rt.approve(request.id, by=by, args=json_object(read("The changes, as JSON: ")))
    elif choice == "deny":
        run = rt.deny(request.id, by=by, reason=read("What is the model to be told? "))
    elif choice == "answer":
        run = rt.answer(request.id, json_or_text(read("Your answer: ")), by=by)
    else:
        outcome = Done(json_or_text(read("Its result: "))) if choice == "done" else NOT_DONE
        run = rt.resolve(request.id, outcome, by=by)
    if any(each.id == item.id for each in run.pending):
        return "Voted: more approvals are needed.\n"
    return f"Recorded. Run {run.id} is {run.status}.\n"


COMMANDS = [review]
