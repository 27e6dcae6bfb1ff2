"""The calls that need only the database, and no agent code."""

import math
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args, overload

from exagent.core import (
    Answer,
    Approve,
    Cancel,
    Decide,
    Deny,
    Extend,
    Landed,
    NotLanded,
    Verdict,
    view,
)
from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.journal.record import Record, kind_in, request_from
from exagent.journal.store import Head, Key, RequestQuery, RunQuery
from exagent.runtime.api.edits import checked_changes
from exagent.runtime.api.follow import Cursor
from exagent.runtime.api.inputs import checked_limits
from exagent.runtime.api.prune import Pruner
from exagent.runtime.engine import Engine
from exagent.runtime.host.machine import invoke
from exagent.values.budget import Budget
from exagent.values.errors import InvalidInput, NotAuthorized, NotFound
from exagent.values.normalise import normalise
from exagent.values.runs import FINAL, Entry, Request, RequestKind, Run, RunInfo, Status, moment
from exagent.values.text import clip, name
from exagent.values.tool_outcomes import NOT_DONE, Done, NotDone

Authorize: TypeAlias = Callable[[str, str, Run[Any]], bool | Awaitable[bool]]

T = TypeVar("T")


class Operator:
    """The methods of a runtime that read runs and decide about them."""

    def __init__(self, engine: Engine, namespace: str, authorize: Authorize | None) -> None:
        self._engine, self._authorize = engine, authorize
        self.namespace = name("A namespace", namespace)

    async def get(self, run_id: str) -> Run[Any]:
        """The run as it is stored, with its chain verified."""
        return self._engine.registry.view((await self._engine.load(self._key(run_id))).state)

    async def runs(
        self,
        *,
        status: Status | list[Status] | tuple[Status, ...] = (),
        agent: str | None = None,
        after: str | None = None,
        limit: int | None = 100,
    ) -> list[RunInfo]:
        """Newest first. For the next page, give the id of the last run as `after`."""
        wanted = status if isinstance(status, list | tuple | set) else [status] if status else ()
        statuses = tuple(_choice("status", each, Status) for each in wanted)
        agent, after = _optional_name("agent", agent), _optional_name("after", after)
        query = RunQuery(self.namespace, statuses, name=agent, after=after, limit=_limit(limit))
        return [_info(head) for head in await self._ask(self._engine.store.runs, query)]

    async def pending(
        self,
        run_id: str | None = None,
        *,
        kind: RequestKind | None = None,
        tool: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Request]:
        """What waits for a decision, oldest run first. `after` is the last id of a page.

        The id of a conversation or a session stands for its open run.
        """
        query = RequestQuery(
            self.namespace,
            run=_optional_name("A run id", run_id),
            kind=None if kind is None else _choice("kind", kind, RequestKind),
            tool=_optional_name("tool", tool),
            after=(_optional_name("after", after) or "").lower(),
            limit=_limit(limit),
        )
        rows = await self._ask(self._engine.store.requests, query)
        if run_id is not None and not rows:
            listing = (await self._head(run_id)).listing  # A mistyped id raises.
            if listing.kind != "run" and listing.link:
                rows = await self._ask(
                    self._engine.store.requests, query._replace(run=listing.link)
                )
        return [request_from(row) for row in rows]

    @overload
    def events(
        self, id: str, *, after: int | str | None = 0, follow: Literal[False] = False
    ) -> Coroutine[Any, Any, list[Entry]]: ...
    @overload
    def events(
        self, id: str, *, after: int | str | None = 0, follow: Literal[True]
    ) -> AsyncGenerator[Entry]: ...
    def events(self, id: str, *, after: int | str | None = 0, follow: bool = False) -> Any:
        """The events of a run, a conversation or a session, numbered from 1 without gaps.

        With `follow`, an iterator that also waits for new ones, until there can be no more.
        """
        cursor = Cursor(self._engine, self._key(id), after)
        return _one_by_one(cursor.follow()) if follow else cursor.read()

    async def approve(self, id: str, *, by: str, args: dict[str, Any] | None = None) -> Run[Any]:
        """Let exactly the call that was shown run. `args` replaces the arguments that it names."""
        id, record = await self._open_request(id, by, "approve")
        edit = None if args is None else checked_changes(record.state, id, args)
        return await self._decide(record, id, Approve(edit), by)

    async def deny(self, id: str, *, by: str, reason: str = "", stop: bool = False) -> Run[Any]:
        """The call never runs, and the model is told `reason`. `stop` also cancels the run."""
        id, record = await self._open_request(id, by, "deny")
        return await self._decide(record, id, Deny(_reason(reason), bool(stop)), by)

    async def answer(self, id: str, value: object, *, by: str) -> Run[Any]:
        """Answer a `NeedsHuman`."""
        id, record = await self._open_request(id, by, "answer")
        return await self._decide(record, id, Answer(normalise(value)), by)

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
            return await self._decide(record, id, Landed(normalise(outcome.value)), by)
        pending = record.state.pending.get(id)
        if pending and pending.raised.kind == "uncertain" and not (pending.after_end or force):
            record = await self._engine.record_dead_owners(record)
        return await self._decide(record, id, NotLanded(bool(force)), by)

    async def cancel(self, run_id: str, *, by: str, reason: str = "") -> Run[Any]:
        """Start nothing more. A live owner first waits for what is in flight, and records it."""
        record = await self._open_run(self._key(run_id), by, "cancel")
        cancel = Cancel(self._engine.host.time(), name("by", by), _reason(reason))
        return self._engine.registry.view(await self._engine.commit_as_guest(record, [cancel]))

    async def extend(
        self, run_id: str, budget: Budget, *, by: str, node: str | None = None
    ) -> Run[Any]:
        """Raise limits to new totals: the root's, or those of the child that stopped the run.

        `node` chooses by path instead, and may have `*` in it.
        """
        limits = checked_limits(budget)
        record = await self._open_run(self._key(run_id), by, "extend")
        if (parent := record.state.parent) and record.state.status not in FINAL:
            kind = kind_in(head := await self._head(parent))
            _, shared = await self._engine.client.read(Record(head.key, kind.empty))
            shared.state.budget.check_share(parent, limits)
        extend = Extend(
            at=self._engine.host.time(),
            limits=limits,
            by=name("by", by),
            path=node and node.strip(),
        )
        return self._engine.registry.view(await self._engine.commit_as_guest(record, [extend]))

    async def prune(
        self,
        run_id: str | None = None,
        *,
        older_than: timedelta = timedelta(0),
        forget: bool = False,
        by: str = "",
        progress: Callable[[int], object] | None = None,
    ) -> list[str]:
        """Remove the final runs that have nothing pending, and closed sessions. Gives their ids.

        A run stays while a conversation's history has it. An idle conversation goes only by its id.
        A tombstone keeps each id from being run again, and `forget` removes those too. `by` is
        needed only for `authorize`.
        """
        if not isinstance(older_than, timedelta):
            raise InvalidInput(f"older_than must be a timedelta, not {older_than!r}.")
        client = self._engine.client
        head = None if run_id is None else await self._head(run_id)
        newest = await self._ask(client.store.now) - math.ceil(older_than.total_seconds() * 1000)
        check = partial(self._open_run, by=by, action="prune") if self._authorize else None
        pruner = Pruner(client, newest, forget, check)
        if head:
            return await pruner.one(head)
        pruned: list[str] = []
        async for ids in pruner.all(self.namespace):
            pruned += ids
            if progress:
                progress(len(pruned))
        return pruned

    def _key(self, run_id: str) -> Key:
        return Key(self.namespace, name("A run id", run_id))

    async def _ask(self, method: Callable[..., T], *args: object) -> T:
        self._engine.check_open()
        return await self._engine.client.ask(partial(method, *args))

    async def _head(self, run_id: str) -> Head:
        (head,) = await self._ask(self._engine.store.heads, [self._key(run_id)])
        if head is None:
            raise NotFound(f"There is no run {run_id!r}.")
        return head

    async def _open_run(self, key: Key, by: str, action: str) -> Record:
        actor = name("by", by)
        record = await self._engine.load(key, to_decide=True)
        if self._authorize and not await invoke(self._authorize, actor, action, view(record.state)):
            raise NotAuthorized(f"{actor} may not {action} in run {key.id!r}.")
        return record

    async def _open_request(self, given: str, by: str, action: str) -> tuple[str, Record]:
        id = given.strip().lower() if isinstance(given, str) else ""
        match = re.fullmatch(r"([0-9a-f]{24})-[0-9]+-[0-9a-f]+", id)
        key = await self._ask(self._engine.store.find, self.namespace, match[1]) if match else None
        if not key:
            hint = "" if match else " Give the id of one of those that `pending` lists."
            raise NotFound(f"There is no request {clip(repr(given), 80)}.{hint}")
        return id, await self._open_run(key, by, action)

    async def _decide(self, record: Record, id: str, verdict: Verdict, by: str) -> Run[Any]:
        decide = Decide(at=self._engine.host.time(), request=id, verdict=verdict, by=name("by", by))
        return self._engine.registry.view(await self._engine.commit_as_guest(record, [decide]))


async def _one_by_one(batches: AsyncGenerator[list[Entry]]) -> AsyncGenerator[Entry]:
    async with aclosing(batches):
        async for batch in batches:
            for entry in batch:
                yield entry


def _info(head: Head) -> RunInfo:
    listing = head.listing
    return RunInfo(
        id=head.key.id,
        name=listing.name,
        status=cast(Status, listing.status),
        reason=listing.reason,
        pending=listing.pending,
        created_at=moment(head.created_at),
        updated_at=moment(head.updated_at),
    )


def _choice(what: str, value: object, choices: object) -> str:
    if (cleaned := str(value).strip().lower()) not in get_args(choices):
        raise InvalidInput(f"The {what} is one of {', '.join(get_args(choices))}, not {value!r}.")
    return cleaned


def _optional_name(what: str, text: str | None) -> str | None:
    return None if text is None else name(what, text)


def _limit(limit: int | None) -> int | None:
    if limit is not None and not (type(limit) is int and 0 < limit < 2**62):
        raise InvalidInput(f"limit must be a whole number above 0, or None, not {limit!r}.")
    return limit


def _reason(reason: str) -> str:
    return clip(str(reason or "").strip(), ERROR_TEXT)
