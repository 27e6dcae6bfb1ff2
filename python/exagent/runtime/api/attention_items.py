"""Makes an item of `attention` from a request, an index entry or a head."""

import json
import math
from collections.abc import Container
from typing import Any, cast

from exagent.core.rules.limits import MAX_CRASHES
from exagent.journal.cas import movable_since
from exagent.journal.indexes import FAILED, index_and_place
from exagent.journal.store import Head, IndexEntry
from exagent.journal.unmoved import note_in
from exagent.values import next_steps
from exagent.values.fleet import Attention, AttentionKind
from exagent.values.runs import FINAL, Request, moment

KINDS: dict[str | None, AttentionKind] = {
    "model_unavailable": "outage",
    "crash_loop": "crash_loop",
    "no_progress": "no_progress",
}


def _item(head: Head, *, next_step: str, **fields: Any) -> Attention:
    listing, namespace = head.listing, head.key.namespace
    options = [] if namespace == "default" else ["--namespace", namespace]
    return Attention(
        **fields,
        next_step=next_steps.with_options(next_step, options),
        namespace=namespace,
        run_id=head.key.id,
        name=listing.name,
        parent=listing.link if listing.kind == "run" else None,
        status=listing.status,
        reason=listing.reason,
        due_at=None if listing.alarm is None else moment(listing.alarm),
    )


def for_request(
    request: Request, head: Head, parent: Head | None, silent: Container[str | None]
) -> Attention:
    step = next_steps.FOR_REQUESTS[request.kind].format(request.id)
    if request.process in silent:
        step = next_steps.FOR_A_SILENT_PROCESS.format(request.process) + step
    if head.listing.status in FINAL:
        step += "   (the run has ended, so this only records what happened)"
    return _item(
        head,
        id=request.id,
        kind=request.kind,
        detail=request.detail or f"{request.tool} waits for approval.",
        next_step=step + _then(head, parent),
        since=request.created_at,
        request=request,
    )


def for_stop(entry: IndexEntry, head: Head, parent: Head | None, now: int) -> Attention | None:
    """`parent` is the conversation or session that the run is a turn of."""
    (index, place), stop = index_and_place(entry), json.loads(entry.value or b"")
    id, listing = head.key.id, head.listing
    if (stop["status"], stop["reason"]) != (listing.status, listing.reason):  # It has just moved.
        return None
    kind = KINDS.get(listing.reason) or cast(AttentionKind, listing.status)
    if index == FAILED:
        kind = "failed"
    elif stop["is_looping"]:  # It may also have a request, which gives it its status.
        kind, stop["detail"] = "crash_loop", f"Its last {MAX_CRASHES} owners died in a row."
    is_open = listing.link is None or (parent is not None and parent.listing.link == id)
    may_retry = stop["may_retry"] and is_open and now < (stop["deadline"] or math.inf)
    if stop["account"]:
        step = next_steps.for_account(id, stop["account"], stop["detail"])
    elif kind == "exhausted":
        step = next_steps.for_budget(id, listing.link, listing.reason, stop["detail"])
    elif kind == "failed" and not may_retry:
        is_chat = parent is not None and parent.listing.kind == "conversation"
        step = next_steps.for_the_end(id, listing.link if is_chat else None)
    else:
        step = next_steps.for_run(kind, id, listing.name)
    return _item(
        head,
        id=place,
        kind=kind,
        detail=stop["detail"],
        next_step=step + _then(head, parent),
        since=moment(stop["since"]),
        account=stop["account"],
        may_retry=may_retry,
    )


def for_note(entry: IndexEntry, head: Head) -> Attention | None:
    note = note_in(entry)
    is_poison = note.deaths >= MAX_CRASHES
    if not (note.holds_for(head) and (note.error or is_poison)):
        return None
    kind: AttentionKind = "crash_loop" if is_poison else "cannot_resume"
    return _item(
        head,
        id=index_and_place(entry)[1],
        kind=kind,
        detail=f"The last {note.deaths} workers to take it up died." if is_poison else note.error,
        next_step=_step_for(kind, head),
        since=moment(note.since),
    )


def for_unserved(head: Head) -> Attention:
    return _item(
        head,
        id=f"unserved-{head.listing.lifetime}",
        kind="no_worker",
        detail=f"It could go on, but no live worker has {head.listing.name} among its agents.",
        next_step=_step_for("no_worker", head),
        since=moment(movable_since(head)),
    )


def _then(head: Head, parent: Head | None) -> str:
    """No worker takes the result of a session's turn."""
    if parent and (parent.listing.kind, parent.listing.link) == ("session", head.key.id):
        return next_steps.AFTER_A_SESSIONS_TURN.format(parent.key.id)
    return ""


def _step_for(kind: AttentionKind, head: Head) -> str:
    step = next_steps.for_run if head.listing.kind == "run" else next_steps.for_conversation
    return step(kind, head.key.id, head.listing.name)
