"""Keeps a run's requests: those that are open, when they expire, and who has decided what."""

from typing import Any

from attrs import evolve

from exagent.core.rules.authority import approvers_of, is_edit
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.rules.reentry import question_about
from exagent.core.types.events import Decided, Raised, Voted
from exagent.core.types.job import Job, ParentJob, ToolJob
from exagent.core.types.results import Asked, Diverged
from exagent.core.types.state import Pending, State
from exagent.core.types.verdicts import Answer, Approve, Deny
from exagent.values.normalise import as_text
from exagent.values.runs import DecisionInfo, Request, moment, process_of
from exagent.values.text import clip


def add(state: State, job: Job, event: Raised) -> None:
    question = job.last.question if event.kind == "question" and type(job.last) is Asked else None
    if event.kind == "diverged" and isinstance(job, ParentJob) and type(job.last) is Diverged:
        question = question_about(state, job, job.last)
    request = Request(
        id=event.request,
        kind=event.kind,
        run_id=state.id,
        path=state.path(state.nodes[job.node]),
        tool=job.call.name if isinstance(job, ToolJob) else None,
        args=job.args if isinstance(job, ToolJob) else None,
        context=state.context,
        created_ms=state.now,
        detail=event.detail,
        question=question,
        idempotency_key=state.key(job),
        process=event.owner and process_of(event.owner),
        expires_ms=event.expires_at,
        **(_for_approvers(state, job, event) if isinstance(job, ToolJob) else {}),
    )
    pending = Pending(raised=event, request=request, after_end=job.unknown_ended_at is not None)
    state.pending = state.pending.insert(event.request, pending)
    if (at := event.expires_at) is not None:
        state.expiries = state.expiries.insert(at, state.expiries.get(at, 0) + 1)
        state.next_expiry = min(at, state.next_expiry or at)


def add_vote(state: State, asked: Pending, event: Voted) -> None:
    request = evolve(asked.request, votes=(*asked.request.votes, event.by))
    state.pending = state.pending.insert(event.request, evolve(asked, request=request))
    _log(state, asked, "approved", event.by)


def end(state: State, request: str, decided: Decided | None) -> None:
    """A request that has no decision is withdrawn."""
    asked = state.pending[request]
    state.pending = state.pending.remove(request)
    state.decided = state.decided.insert(request, decided)
    if (at := asked.raised.expires_at) is not None:
        left = state.expiries[at] - 1
        state.expiries = state.expiries.insert(at, left) if left else state.expiries.remove(at)
        if at == state.next_expiry and not left:
            state.next_expiry = min(state.expiries, default=None)
    if decided:
        _log_decision(state, asked, decided)


def _for_approvers(state: State, job: ToolJob, event: Raised) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if told := event.briefing:
        fields |= {
            "description": told.description,
            "effect": told.effect,
            "max_picodollars": told.max_picodollars,
            "said": told.said,
            "earlier_call": told.earlier_call,
        }
    if terms := event.terms:
        fields |= {
            "summary": terms.summary,
            "approvers": terms.approvers,
            "excluded": tuple(terms.excluded),
            "votes": approvers_of(state, job),
        }
    return fields


def _log_decision(state: State, asked: Pending, event: Decided) -> None:
    match event.verdict:
        case Approve(changes) if is_edit(asked, changes):
            _log(state, asked, "edited", event.by, as_text(changes))
        case Approve():
            _log(state, asked, "approved", event.by)
        case Deny() if event.expired:
            _log(state, asked, "expired", None)
        case Deny(reason):
            _log(state, asked, "denied", event.by, reason)
        case Answer():
            _log(state, asked, "answered", event.by)
        case _:
            _log(state, asked, "resolved", event.by)


def _log(state: State, asked: Pending, verdict: Any, by: str | None, detail: str = "") -> None:
    info = DecisionInfo(
        request=asked.request.id,
        tool=asked.request.tool,
        verdict=verdict,
        by=by,
        at=moment(state.now),
        detail=clip(detail, DETAIL_TEXT),
    )
    state.verdicts = state.verdicts.plus(info)
