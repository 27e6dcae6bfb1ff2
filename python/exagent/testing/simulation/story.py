"""Tells what has happened in a simulation, in a few lines that a person can follow."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from exagent.core import ToolJob
from exagent.core.encoding import codec
from exagent.core.encoding.names import NAMES
from exagent.core.types.events import Intent, Late, Outcome, Stopped
from exagent.core.types.results import error_of
from exagent.journal.kinds import KINDS
from exagent.journal.store import Append
from exagent.values.text import clip

if TYPE_CHECKING:
    from exagent.testing.simulation.process import Process

DOINGS = {
    "frozen": "freezes",
    "asleep": "falls asleep, with its machine",
    "thawed": "goes on",
    "jammed": "will find the store locked",
    "closing": "closes its runtime",
    "interrupted": "stops waiting for the run",
    "lost_request": "sends a commit that is lost",
    "lost_ack": "loses the acknowledgement",
}


class Note(NamedTuple):
    """One thing that has happened."""

    ms: int
    what: str
    process: "Process | None"
    facts: dict[str, Any]


def events_of(append: Append) -> list[Any]:
    kind = KINDS[append.listing.kind if append.listing else "run"]
    return codec.decode(append.commit[37:-32], kind.events)


def tell(notes: Sequence[Note]) -> str:
    """The faults, the calls and the commits, each with its time in seconds."""
    intents = (each.facts for each in notes if isinstance(each.facts.get("event"), Intent))
    jobs = (each["after"].jobs[each["event"].job] for each in intents)
    tools = {job.id: job.call.name for job in jobs if isinstance(job, ToolJob)}
    told = ((note, doing) for note in notes if note.process and (doing := _doing(note, tools)))
    lines = []
    for text, same in groupby(told, lambda each: f"process {each[0].process.number} {each[1]}"):  # type: ignore[union-attr]
        (first, _), *others = same
        times = f", {len(others) + 1} times" if others else ""
        lines.append(f"{first.ms / 1000:9.3f}  {text}{times}")
    return "\n".join(["What happened:", *lines])


def _name(event: Any, tools: dict[int, str]) -> str:
    match event:
        case Intent() if event.job in tools:
            about = tools[event.job]
        case Outcome() | Late():
            about = clip(repr(error), 80) if (error := error_of(event.result)) else ""
            about = f"{NAMES[type(event.result)]} {about}".strip()
        case Stopped():
            about = event.status
        case _:
            return NAMES[type(event)]
    return f"{NAMES[type(event)]} ({about})"


def _doing(note: Note, tools: dict[int, str]) -> str | None:
    facts = note.facts
    match note.what:
        case "stored" if facts["reply"] == "committed":
            names = (_name(each, tools) for each in events_of(facts["append"]))
            return "commits " + ", ".join(name for name in names if name != "tick")
        case "stored":
            return f"sends commit {facts['append'].revision}, and is told {facts['reply']!r}"
        case "crashed":
            proof = "" if facts["with_proof"] else ", and leaves no proof"
            return f"is killed{facts.get('where', '')}{proof}"
        case "called":
            return f"calls {facts['name']}"
        case _:
            return DOINGS.get(note.what)
