"""Decisions on requests, which need only the database, and no agent code."""

from collections import defaultdict
from typing import Any, overload

from exagent.core import Answer, Approve, Decide, Deny, Landed, NotLanded, Verdict
from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.definitions.typed_values import keep
from exagent.journal.record import Record
from exagent.runtime.api.authorizer import Authorize, Authorizer
from exagent.runtime.api.edits import checked_changes, edited
from exagent.runtime.api.reader import Reader, request_id
from exagent.runtime.engine import Engine
from exagent.runtime.ownership.guests import decide
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json
from exagent.values.runs import Run
from exagent.values.text import clip, name
from exagent.values.tool_outcomes import NOT_DONE, Done, NotDone
from exagent.values.type_notes import Types

MAX_AT_ONCE = 100_000
Ids = list[str] | tuple[str, ...] | set[str]


class Approver(Reader):
    """The methods of a runtime that decide requests."""

    def __init__(self, engine: Engine, namespace: str | None, authorize: Authorize | None) -> None:
        super().__init__(engine, namespace)
        self._authorizer, self._is_guarded = Authorizer(engine, authorize), authorize is not None

    @overload
    async def approve(
        self, id: str, *, by: str, args: dict[str, Any] | None = None
    ) -> Run[Any]: ...
    @overload
    async def approve(self, id: Ids, *, by: str) -> list[Run[Any]]: ...
    async def approve(self, id: str | Ids, *, by: str, args: dict[str, Any] | None = None) -> Any:
        """Vote for exactly the call that was shown. `args` changes what it names, at any depth.

        A list of ids takes one commit for each run, and gives those runs.
        """
        if isinstance(id, list | tuple | set):
            if args is not None:
                raise InvalidInput("args edits one call, so give one id and not a list.")
            return await self._decide_all(id, Approve(), by, "approve")
        edit, types = (None, None) if args is None else checked_changes(args)
        id, record = await self._open_request(id, by, "approve", edit)
        return await self._decide(record, id, Approve(edit), by, types)

    @overload
    async def deny(self, id: str, *, by: str, reason: str = "", stop: bool = False) -> Run[Any]: ...
    @overload
    async def deny(
        self, id: Ids, *, by: str, reason: str = "", stop: bool = False
    ) -> list[Run[Any]]: ...
    async def deny(self, id: str | Ids, *, by: str, reason: str = "", stop: bool = False) -> Any:
        """The call never runs, and the model is told `reason`. `stop` also cancels the run."""
        verdict = Deny(checked_reason(reason), bool(stop))
        if isinstance(id, list | tuple | set):
            return await self._decide_all(id, verdict, by, "deny")
        id, record = await self._open_request(id, by, "deny")
        return await self._decide(record, id, verdict, by)

    async def answer(self, id: str, value: object, *, by: str) -> Run[Any]:
        """Answer a `NeedsHuman`, or a divergence with "same" or "new"."""
        stored, types = keep(value)
        id, record = await self._open_request(id, by, "answer")
        return await self._decide(record, id, Answer(stored), by, types)

    async def resolve(
        self, id: str, outcome: Done | NotDone, *, by: str, force: bool = False
    ) -> Run[Any]:
        """Say what an uncertain write did. After `NOT_DONE` the call runs again.

        That is refused while the attempt could still land, unless `force` is given.
        """
        if not (outcome is NOT_DONE or isinstance(outcome, Done)):
            raise InvalidInput(f"The outcome is Done(value) or NOT_DONE, not {outcome!r}.")
        id, record = await self._open_request(id, by, "resolve")
        if isinstance(outcome, Done):
            stored, types = keep(outcome.value)
            return await self._decide(record, id, Landed(stored), by, types)
        pending = record.state.pending.get(id)
        if pending and pending.raised.kind == "uncertain" and not (pending.after_end or force):
            record = await self._engine.record_dead_owners(record)
        return await self._decide(record, id, NotLanded(bool(force)), by)

    async def _open_request(
        self, given: str, by: str, action: str, edit: Json = None
    ) -> tuple[str, Record]:
        name("by", by)
        (id, record), request = await self._record_of(given), None
        if pending := record.state.pending.get(id):
            is_edited = edit is not None and pending.raised.kind == "approval"
            request = edited(pending, edit) if is_edited else pending.request
        await self._authorizer.check(by, action, record.key, record.state, request)
        return id, record

    async def _decide(
        self, record: Record, id: str, verdict: Verdict, by: str, types: Types = None
    ) -> Run[Any]:
        decision = Decide(self._engine.host.time(), id, verdict, by=name("by", by), types=types)
        return self._view(await self._engine.commit_as_guest(record, [decision]))

    async def _decide_all(
        self, given: Ids, verdict: Approve | Deny, by: str, action: str
    ) -> list[Run[Any]]:
        """Every decision is tried before any is committed, so that a wrong id changes nothing."""
        engine, by, by_run = self._engine, name("by", by), defaultdict[str, list[str]](list)
        if len(given) > MAX_AT_ONCE:
            raise InvalidInput(f"Decide at most {MAX_AT_ONCE} requests at once, not {len(given)}.")
        for id in dict.fromkeys(map(request_id, given)):
            by_run[id[:24]].append(id)
        planned = []
        for ids in by_run.values():
            _, record = await self._record_of(ids[0])
            pending = [record.state.pending.get(id) for id in ids]
            requests = [each.request if each else None for each in pending]
            await self._authorizer.check_each(by, action, record.key, record.state, requests)
            # A denial that stops the run comes last, since it withdraws the other requests.
            first = Deny(verdict.reason) if isinstance(verdict, Deny) else verdict
            verdicts = [first] * (len(ids) - 1) + [verdict]
            now = engine.host.time()
            decisions = [Decide(now, *each, by=by) for each in zip(ids, verdicts, strict=True)]
            decide(record.state, decisions, {})
            planned.append((record, decisions))
        return [self._view(await engine.commit_as_guest(*each)) for each in planned]


def checked_reason(reason: str) -> str:
    return clip(str(reason or "").strip(), ERROR_TEXT)
