"""What to do about each kind of thing that needs attention, with the command that does it."""

import re
import shlex

from exagent.values.fleet import AttentionKind

FOR_REQUESTS = {
    "approval": "exagent approve {0}   or   exagent deny {0}",
    "question": "exagent answer {0} VALUE",
    "diverged": "exagent answer {0} same   or   exagent answer {0} new   "
    "(or mend the code, and resume)",
    "uncertain": "exagent resolve {0} --done VALUE   or   exagent resolve {0} --not-done",
}
_RESUME = "exagent resume MODULE:OBJECT {run}"
_OR_CANCEL = "   or   exagent cancel {run}"
_FOR_RUNS = {
    "outage": f"Mend what the provider reports, if anything. To try again at once: {_RESUME}",
    "crash_loop": f"Find out how it kills its process. Then: {_RESUME}{_OR_CANCEL}",
    "no_progress": f"Mend the tool or the instructions. Then: {_RESUME}{_OR_CANCEL}",
    "failed": f"Fix the cause. Then: exagent retry {{run}}{_OR_CANCEL}",
    "cannot_resume": f"Give the workers what it needs, and they will go on with it{_OR_CANCEL}",
    "no_worker": f"Start a worker for {{name}}: exagent worker MODULE:OBJECT{_OR_CANCEL}",
}
FOR_A_SILENT_PROCESS = "If its process has ended: exagent declare-dead {}   Then, if need be: "
AFTER_A_SESSIONS_TURN = "   Then call run_agents on the session {!r}."
_LIMIT = re.compile(r" has (\w+)=")
COMMAND = re.compile(r"""exagent(?: (?:'[^']*'|"'"|[^\s'])+)+""")
"""In a step, a command goes on to the next two spaces that are not quoted."""


def with_options(step: str, options: list[str]) -> str:
    """The step with these options after each of its commands."""
    return COMMAND.sub(lambda it: f"{it[0]} {shlex.join(options)}", step) if options else step


def for_run(kind: AttentionKind, run: str, name: str) -> str:
    return _FOR_RUNS.get(kind, _RESUME + _OR_CANCEL).format(run=shlex.quote(run), name=name)


def for_conversation(kind: AttentionKind, id: str, name: str) -> str:
    """No command resumes or cancels a conversation."""
    if kind == "crash_loop":
        return (
            "Find out how it kills its process. Then call the conversation's resume() or reset()."
        )
    return for_run(kind, id, name).partition("   or   ")[0]


def limit_in(reason: str | None, detail: str) -> str:
    """The field of `Budget` that has stopped an exhausted run."""
    named = _LIMIT.search(detail)
    return named[1] if named else "bytes" if reason == "byte_budget" else "steps"


def for_budget(run: str, parent: str | None, reason: str | None, detail: str) -> str:
    """A turn can have no more than its conversation or session has left."""
    command = f"--{limit_in(reason, detail).replace('_', '-')} NEW_TOTAL"
    own = f"exagent extend {shlex.quote(run)} {command}"
    if parent:
        return f"{own}   or, for all turns,   exagent extend {shlex.quote(parent)} {command}"
    return own + _OR_CANCEL.format(run=shlex.quote(run))


def for_account(run: str, account: str, detail: str) -> str:
    named = _LIMIT.search(detail)
    limit = f"--{named[1].replace('_', '-')}" if named else "--usd"
    command = f"exagent account {shlex.quote(account)} {limit} NEW_TOTAL"
    return (
        f"It goes on when the limit is raised: {command}{_OR_CANCEL.format(run=shlex.quote(run))}"
    )


def for_the_end(run: str, conversation: str | None) -> str:
    step = f"It cannot be retried. To see what it has done: exagent show {shlex.quote(run)}"
    if conversation:
        step = f"Send a message to the conversation {conversation!r}, which has gone on"
    return f"{step}   To take this off the list: exagent cancel {shlex.quote(run)}"
