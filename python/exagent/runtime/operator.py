"""The calls that need only the database, and no agent code."""

import math
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, get_args

from attrs import evolve

from exagent.core import State, view
from exagent.core.events import Tick
from exagent.core.ledger import limits_of
from exagent.core.observations import Cancel, Decide, Extend
from exagent.core.results import Answer, Approve, Deny, Landed, NotLanded, Verdict
from exagent.core.room import ERROR_TEXT
from exagent.journal import codec
from exagent.journal.record import Record, read, request_from
from exagent.journal.store import PRUNED, Head, Key, RequestQuery, RunQuery
from exagent.runtime.edits import checked_changes
from exagent.runtime.engine import Engine
from exagent.runtime.host import invoke
from exagent.values.budget import Budget
from exagent.values.errors import InvalidInput, NotAuthorized, NotFound
from exagent.values.normalise import clip, name, normalise
from exagent.values.runs import FINAL, Entry, Request, RequestKind, Run, RunInfo, Status, moment
from exagent.values.signals import NOT_DONE, Done, NotDone

if TYPE_CHECKING:
    from exagent.definitions.outputs import Output

Authorize: TypeAlias = Callable[[str, str, Run[Any]], bool | Awaitable[bool]]

T = TypeVar("T")

PRUNE_PAGE = 200


class Operator:
    def __init__(self, engine: Engine, namespace: str, authorize: Authorize | None) -> None:
        self._engine, self._authorize = engine, authorize
        self.namespace = name("A namespace", namespace)
        self._outputs: dict[tuple[str, str], Output] = {}

    async def get(self, run_id: str) -> Run[Any]:
        """The run as it is stored, with its chain verified."""
        return self._view((await self._engine.load(self._key(run_id))).state)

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
        query = RunQuery(self.namespace, statuses, agent, after, _limit(limit))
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
        """What waits for a decision, oldest run first. `after` is the last id of a page."""
        query = RequestQuery(
            self.namespace,
            _optional_name("A run id", run_id),
            None if kind is None else _choice("kind", kind, RequestKind),
            _optional_name("tool", tool),
            (_optional_name("after", after) or "").lower(),
            _limit(limit),
        )
        rows = await self._ask(self._engine.store.requests, query)
        if run_id is not None and not rows:
            await self._head(run_id)  # A mistyped id is not a run with nothing pending.
        return [request_from(row) for row in rows]

    async def events(self, run_id: str, *, after: int = 0) -> list[Entry]:
        """The journal's events, numbered from 1 without gaps."""
        found = await self._ask(self._engine.store.read, self._key(run_id))
        if found is None:
            raise NotFound(f"There is no run {run_id!r}.")
        head, commits = found
        entries, number, at = [], 0, 0
        for revision, events in read(Record(head.key), head, commits):
            for event in events:
                if isinstance(event, Tick):
                    at = event.wall
                elif (number := number + 1) > (after or 0):
                    data = codec.describe(event)
                    entries.append(Entry(number, revision, moment(at), data.pop("type"), data))
        return entries

    async def approve(
        self, request_id: str, *, by: str, args: dict[str, Any] | None = None
    ) -> Run[Any]:
        """Let exactly the call that was shown run. `args` replaces the arguments that it names."""
        id, record = await self._open_request(request_id, by, "approve")
        edit = None if args is None else checked_changes(record.state, id, args)
        return await self._decide(record, id, Approve(edit), by)

    async def deny(
        self, request_id: str, *, by: str, reason: str = "", stop: bool = False
    ) -> Run[Any]:
        """The call never runs, and the model is told `reason`. `stop` also cancels the run."""
        id, record = await self._open_request(request_id, by, "deny")
        return await self._decide(record, id, Deny(_reason(reason), bool(stop)), by)

    async def answer(self, request_id: str, value: object, *, by: str) -> Run[Any]:
        """Answer a `NeedsHuman`."""
        id, record = await self._open_request(request_id, by, "answer")
        return await self._decide(record, id, Answer(normalise(value)), by)

    async def resolve(
        self, request_id: str, outcome: Done | NotDone, *, by: str, force: bool = False
    ) -> Run[Any]:
        """Say what an uncertain write did. After `NOT_DONE` the call runs again.

        That is refused while the attempt could still land, unless `force` is given.
        """
        if not (outcome is NOT_DONE or isinstance(outcome, Done)):
            raise InvalidInput(f"The outcome is Done(value) or NOT_DONE, not {outcome!r}.")
        id, record = await self._open_request(request_id, by, "resolve")
        if isinstance(outcome, Done):
            return await self._decide(record, id, Landed(normalise(outcome.value)), by)
        pending = record.state.pending.get(id)
        if pending and pending.raised.kind == "uncertain" and not (pending.after_end or force):
            record = await self._engine.bury(record)
        return await self._decide(record, id, NotLanded(bool(force)), by)

    async def cancel(self, run_id: str, *, by: str, reason: str = "") -> Run[Any]:
        """Start nothing more. A live owner first waits for what is in flight, and records it."""
        record = await self._open_run(self._key(run_id), by, "cancel")
        cancel = Cancel(self._engine.host.time(), name("by", by), _reason(reason))
        return self._view(await self._engine.visit(record, [cancel]))

    async def extend(
        self, run_id: str, budget: Budget, *, by: str, node: str | None = None
    ) -> Run[Any]:
        """Raise limits to new totals: the root's, or those of the child that stopped the run.

        `node` chooses by path instead, and may have `*` in it.
        """
        if not isinstance(budget, Budget):
            raise InvalidInput(f"The budget must be a Budget, not {budget!r}.")
        record = await self._open_run(self._key(run_id), by, "extend")
        extend = Extend(
            self._engine.host.time(), limits_of(budget), name("by", by), node and node.strip()
        )
        return self._view(await self._engine.visit(record, [extend]))

    async def prune(
        self,
        run_id: str | None = None,
        *,
        older_than: timedelta = timedelta(0),
        forget: bool = False,
        by: str = "",
    ) -> list[str]:
        """Remove the final runs that have nothing pending, or just one. Gives their ids.

        A tombstone keeps each id from being run again. `forget` removes tombstones too. `by` is
        needed only for `authorize`.
        """
        if not isinstance(older_than, timedelta):
            raise InvalidInput(f"older_than must be a timedelta, not {older_than!r}.")
        store = self._engine.store
        statuses = (*sorted(FINAL), *([PRUNED] if forget else []))
        if run_id is None:
            heads = await self._ask(store.runs, RunQuery(self.namespace, statuses))
        else:
            heads = [await self._head(run_id)]
        newest = await self._ask(store.now) - math.ceil(older_than.total_seconds() * 1000)
        heads = [
            head
            for head in heads
            if head.listing.status in statuses
            and not head.listing.pending
            and head.updated_at <= newest
        ]
        for head in heads if self._authorize else ():
            if head.listing.status != PRUNED:
                await self._open_run(head.key, by, "prune")
        pruned = []
        for start in range(0, len(heads), PRUNE_PAGE):
            page = heads[start : start + PRUNE_PAGE]
            removed = await self._ask(partial(store.remove, forget=forget), page)
            pruned += [head.key.id for head, gone in zip(page, removed, strict=True) if gone]
        return pruned

    def _view(self, state: State) -> Run[Any]:
        """With a typed output rebuilt, if its agent is at hand."""
        run, root = view(state), state.root
        output = self._outputs.get((root.name, root.output_contract))
        if output is None or run.status != "succeeded":
            return run
        return evolve(run, output=output.load(root.output))

    def _key(self, run_id: str) -> Key:
        return Key(self.namespace, name("A run id", run_id))

    async def _ask(self, method: Callable[..., T], *args: object) -> T:
        self._engine.check_open()
        return await self._engine.journal.ask(partial(method, *args))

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

    async def _open_request(self, request_id: str, by: str, action: str) -> tuple[str, Record]:
        id = request_id.strip().lower() if isinstance(request_id, str) else ""
        match = re.fullmatch(r"([0-9a-f]{24})-[0-9]+-[0-9a-f]+", id)
        key = await self._ask(self._engine.store.find, self.namespace, match[1]) if match else None
        if not key:
            raise NotFound(f"There is no request {clip(repr(request_id), 80)}.")
        return id, await self._open_run(key, by, action)

    async def _decide(self, record: Record, id: str, verdict: Verdict, by: str) -> Run[Any]:
        decide = Decide(self._engine.host.time(), id, verdict, name("by", by))
        return self._view(await self._engine.visit(record, [decide]))


def _info(head: Head) -> RunInfo:
    _, agent, status, reason, pending, *_ = head.listing
    times = moment(head.created_at), moment(head.updated_at)
    return RunInfo(head.key.id, agent, cast(Status, status), reason, pending, *times)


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
