"""Prints runs and requests. Stored text is never treated as markup or terminal escapes."""

import json
import shlex
import time
from collections.abc import Generator, Iterable, Sequence, Sized
from datetime import datetime
from textwrap import indent
from typing import Any, TypeAlias, TypeVar

import attrs
import click
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from exagent.cli.steps import lines_of
from exagent.values.budget import Usage
from exagent.values.fleet import Attention, ProcessInfo
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.next_steps import FOR_REQUESTS, for_run
from exagent.values.normalise import Json, as_text, normalise, text_of
from exagent.values.rendering import rendered
from exagent.values.runs import DecisionInfo, Entry, Request, Run, RunInfo
from exagent.values.sessions import ConversationInfo, SessionInfo
from exagent.values.text import clip, safe

COLOURS = {"succeeded": "green", "failed": "red", "cancelled": "red", "running": "cyan"}
RUN_HEADERS = ["run", "agent", "status", "reason", "pending", "cost", "updated"]
TREE_HEADERS = ["node", "status", "time", "tokens", "cost", ""]
PREVIEW_BYTES = 400
PROGRESS_SECONDS = 5
LINE = 72
"""Arguments that are nested, or longer than this, are laid out over several lines."""


T = TypeVar("T")

Rows: TypeAlias = Sequence[Sequence[str | Text]]


def progress(items: Iterable[T], doing: str) -> Generator[T]:
    """Yield the items, and show progress on standard error.

    A terminal gets a progress bar. Anything else gets a line every few seconds.
    """
    console, due = Console(stderr=True), time.monotonic() + PROGRESS_SECONDS
    if console.is_terminal:
        yield from track(items, doing, console=console, transient=True)
        return
    for count, item in enumerate(items):
        if time.monotonic() > due:
            click.echo(
                f"{doing}: {count:,}" + (f" of {len(items):,}" if isinstance(items, Sized) else ""),
                err=True,
            )
            due = time.monotonic() + PROGRESS_SECONDS
        yield item


def print_json(value: object) -> None:
    click.echo(json.dumps(rendered(value), indent=2))


def print_runs(runs: Sequence[RunInfo]) -> None:
    print_table(RUN_HEADERS, run_rows(runs))


def run_rows(runs: Sequence[RunInfo]) -> Rows:
    return [
        [
            r.id,
            r.name,
            status_text(r.status),
            r.reason or "",
            str(r.pending or ""),
            cost_text(r.usage),
            _when(r.updated_at),
        ]
        for r in runs
    ]


def print_requests(
    requests: Iterable[Request], *, advise: bool = True, next_step: str = ""
) -> None:
    """Print the requests in full, because an approver must see the whole call."""
    for request in requests:
        question = attrs.asdict(request.question) if request.question else {}
        cost = f", up to ${request.max_usd}" if request.max_usd else ""
        step = next_step or FOR_REQUESTS[request.kind].format(request.id)
        expiry = request.expires_at and _when(request.expires_at)
        if request.expires_at and request.expires_at.timestamp() <= time.time():
            expiry = f"{expiry}, which has passed, so the call is denied"
            step = ""
        fields: dict[str, Any] = {
            "summary": request.summary,
            "run": f"{request.run_id}  ({request.path}, since {_when(request.created_at)})",
            "tool": request.tool,
            "which": request.description,
            "effect": request.effect and request.effect + cost,
            "args": None if request.args is None else _laid_out(request.args),
            "context": request.context and _laid_out(request.context),
            "model said": request.said,
            "same call": request.earlier_call and f"was made before ({request.earlier_call})",
            "user since": lines_text(request.messages_since),
            "question" if question else "note": question.pop("text", request.detail),
            **{name: _json(value) for name, value in question.items() if value not in (None, [])},
            "key": request.idempotency_key if request.kind == "uncertain" else None,
            "votes": _votes(request),
            "not by": ", ".join(request.excluded),
            "expires": expiry,
            "next": advise and step and lines_text(lines_of(step, has_namespace=bool(next_step))),
        }
        rows = [[name, value] for name, value in fields.items() if value]
        print_table([], [[Text(request.kind, "bold yellow"), Text(request.id, "bold")], *rows])
        click.echo()


def print_attention(items: Iterable[Attention]) -> None:
    for item in items:
        if item.request:
            print_requests([item.request], next_step=item.next_step)
            continue
        why = f" ({item.reason})" if item.reason else ""
        fields: dict[str, Any] = {
            "run": f"{item.run_id}  ({item.name}, since {_when(item.since)})",
            "turn of": item.parent,
            "status": item.status + why,
            "why": item.detail,
            "due": item.due_at and _when(item.due_at),
            "next": lines_text(lines_of(item.next_step, has_namespace=True)),
        }
        rows = [[name, value] for name, value in fields.items() if value]
        print_table([], [[Text(item.kind, "bold yellow"), Text(item.id, "bold")], *rows])
        click.echo()


def print_processes(processes: Iterable[ProcessInfo]) -> None:
    rows = [
        [
            each.id,
            each.host,
            str(each.pid),
            each.status + (f" (says {each.declared_dead_by})" if each.declared_dead_by else ""),
            _when(each.last_seen),
            ", ".join(each.serves),
            clip(", ".join(each.runs), PREVIEW_BYTES),
        ]
        for each in processes
    ]
    print_table(["process", "host", "pid", "status", "last seen", "serves", "runs"], rows)


def print_run(run: Run[Any], tree: Rows, *, messages: bool = False) -> None:
    status = status_text(run.status) + (f" ({safe(run.reason)})" if run.reason else "")
    rows: list[list[str | Text]] = [
        ["run", run.id],
        [run.nodes[0].kind, run.name],
        ["status", status],
    ]
    rows += [["detail", run.nodes[0].error or run.detail]] if run.detail else []
    rows.append(["usage", _usage(run.usage)])
    rows += [["accounts", ", ".join(run.accounts)]] if run.accounts else []
    rows += [["labels", " ".join(map("=".join, run.labels.items()))]] if run.labels else []
    if run.may_retry:
        rows.append(["next", lines_text(lines_of(for_run("failed", run.id, run.name)))])
    if run.status == "succeeded":
        rows.append(["output", Text(safe(text_of(normalise(run.output)), keep="\n"))])
    print_table([], rows)
    if len(tree) > 1:
        click.echo()
        print_table(TREE_HEADERS, tree)
    if messages and run.messages:
        click.echo()
        print_table([], [row for message in run.messages for row in _message(message)])
    if messages and run.decisions:
        click.echo()
        print_table(
            ["decided", "by", "verdict", "tool", "request", ""], [*map(_decision, run.decisions)]
        )
    if run.pending:
        click.echo()
        print_requests(run.pending[:10])
    if len(run.pending) > 10:
        (listing,) = lines_of(f"exagent pending {shlex.quote(run.id)}")
        click.echo(safe(f"{len(run.pending) - 10} more: {listing}"))


def print_talk(talk: ConversationInfo | SessionInfo[Json], history: Sequence[Message]) -> None:
    rows: list[list[str | Text]]
    transcript = [row for message in history for row in _message(message)]
    if isinstance(talk, ConversationInfo):
        rows = [["conversation", talk.id], ["queued", ", ".join(talk.queued)]]
    else:
        names = ", ".join(each.name for each in talk.participants)
        rows = [["session", talk.id], ["participants", names], ["turn of", talk.current or ""]]
        rows.append(["state", clip(_json(normalise(talk.state)), PREVIEW_BYTES)])
        transcript = [
            [each.by, clip(text_of(each.content), PREVIEW_BYTES)] for each in talk.remarks
        ]
    rows += [["status", talk.status], ["usage", _usage(talk.usage)]]
    print_table([], [row for row in rows if row[1]])
    if transcript:
        click.echo()
        print_table([], transcript)


def print_events(entries: Sequence[Entry]) -> None:
    rows = [
        [str(e.number), str(e.revision), e.type, clip(_fields(e.data), PREVIEW_BYTES)]
        for e in entries
    ]
    print_table(["#", "commit", "event", ""], rows)


def print_change(run: RunInfo, *, as_json: bool) -> None:
    (row,) = run_rows([run])
    click.echo(
        json.dumps(rendered(run)) if as_json else "  ".join(_text(c).plain for c in row if c)
    )


def print_event(entry: Entry, *, as_json: bool) -> None:
    line = f"{entry.number:>4}  {_when(entry.at)}  {entry.type:<9}  {_fields(entry.data)}"
    click.echo(json.dumps(rendered(entry)) if as_json else safe(clip(line, PREVIEW_BYTES)))


def print_table(headers: Sequence[str], rows: Rows) -> None:
    console = Console(emoji=False, highlight=False, markup=False)
    if (
        console.is_terminal and not headers and rows[-1][0] == "next"
    ):  # A command that was wrapped would not paste.
        *others, (label, step) = rows
        console.print(as_table(headers, others))
        click.echo(f"{label}\n{indent(_text(step).plain, '  ')}")
        return
    if console.is_terminal:
        console.print(as_table(headers, rows))
        return
    # Outside a terminal, never wrap a row, so that the output suits grep and logs.
    lines = [[_text(cell).plain for cell in row] for row in (headers, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    for *first, last in lines:
        lead = "".join(f"{cell:{width}}  " for cell, width in zip(first, widths, strict=True))
        click.echo((lead + last.replace("\n", "\n" + " " * len(lead))).rstrip())


def as_table(headers: Sequence[str], rows: Rows) -> Table:
    """Build a table whose long values wrap within their column, so none can pass for a new row."""
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or [""] * len(rows[0]):
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(safe(cell))


def _message(message: Message) -> list[list[str | Text]]:
    if isinstance(message, ToolResult):
        text = f"{message.name} {message.status}: {message.text}"
        return [["result", clip(text, PREVIEW_BYTES)]]
    rows: list[list[str | Text]] = []
    if message.content:
        rows.append([message.role, clip(message.text, PREVIEW_BYTES)])
    for call in message.calls if isinstance(message, ModelResponse) else ():
        rows.append(["call", clip(f"{call.name} {_json(call.args)}", PREVIEW_BYTES)])
    return rows


def _usage(usage: Usage) -> str:
    accuracy = "" if usage.accuracy == "reported" else f" ({usage.accuracy})"
    cost = "cost unknown" if usage.usd is None else cost_text(usage)
    return (
        f"{usage.steps} steps, {usage.tool_calls} tool calls, {usage.tokens} tokens{accuracy}, "
        f"{cost}, {usage.seconds:.1f} s"
    )


def cost_text(usage: Usage) -> str:
    return "unknown" if usage.usd is None else f"${usage.usd:f}"


def lines_text(lines: Iterable[str]) -> Text:
    """One cell of several lines. A line break within one of them is escaped."""
    return Text("\n".join(map(safe, lines)))


def _laid_out(value: Json) -> Text:
    parts = value.values() if isinstance(value, dict) else ()
    is_flat = not any(part and isinstance(part, dict | list) for part in parts)
    if is_flat and len(line := _json(value)) <= LINE:
        return lines_text([line])
    return lines_text(json.dumps(value, ensure_ascii=False, indent=2).split("\n"))


def _votes(request: Request) -> str:
    if request.approvers == 1:
        return ""
    names = f": {', '.join(request.votes)}" if request.votes else ""
    return f"{len(request.votes)} of {request.approvers}{names}"


def _decision(it: DecisionInfo) -> list[str]:
    return [_when(it.at), it.by or "", it.verdict, it.tool or "", it.request, it.detail]


def status_text(status: str) -> Text:
    return Text(safe(status), COLOURS.get(status, "yellow"))


def _when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fields(data: dict[str, Json]) -> str:
    shown = {name: value for name, value in data.items() if value not in ("", {}, [])}
    return " ".join(f"{name}={as_text(value)}" for name, value in shown.items())
