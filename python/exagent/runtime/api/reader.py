"""The calls that only read the database."""

import math
import re
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from datetime import date, timedelta
from functools import partial
from typing import Any, Literal, TypeVar, get_args, overload

from attrs import evolve

from exagent.core import State
from exagent.journal.record import Record, kind_in, request_from
from exagent.journal.store import (
    PRUNED,
    Head,
    Key,
    RequestQuery,
    RequestRow,
    RunQuery,
    tenants_of,
)
from exagent.runtime.api import processes, usage
from exagent.runtime.api.attention import FAILED_WITHIN, ITEM_ID, AttentionList
from exagent.runtime.api.follow import Cursor
from exagent.runtime.api.inputs import checked_labels, checked_names
from exagent.runtime.api.requests import with_messages
from exagent.runtime.api.run_list import ages_between, list_runs
from exagent.runtime.api.streams import one_by_one, watch_run
from exagent.runtime.engine import Engine
from exagent.values import text
from exagent.values.accounts import Account, UsageRow
from exagent.values.errors import AlreadyDecided, InvalidInput, NotFound
from exagent.values.fleet import Attention, ProcessInfo
from exagent.values.normalise import copy_json
from exagent.values.runs import Entry, Request, RequestKind, Run, RunInfo, Status
from exagent.values.stream import Progress, RunSeen
from exagent.values.text import clip, name

T = TypeVar("T")


class Reader:
    """The methods of a runtime that read runs, requests and processes."""

    def __init__(self, engine: Engine, namespace: str | None) -> None:
        self._engine, self._is_scoped = engine, namespace is not None
        self.namespace = "default" if namespace is None else namespace

    async def get(self, run_id: str) -> Run[Any]:
        """The run as it is stored, with its chain verified."""
        return self._view((await self._engine.load(self._key(run_id))).state)

    async def runs(
        self,
        *,
        status: Status | list[Status] | tuple[Status, ...] = (),
        agent: str | None = None,
        labels: Mapping[str, str | int] | None = None,
        since: date | timedelta | None = None,
        until: date | timedelta | None = None,
        after: str | None = None,
        limit: int | None = 100,
    ) -> list[RunInfo]:
        """Newest first. For the next page, give the id of the last run as `after`.

        `since` and `until` select by when a run was created. A timedelta is that long ago.
        """
        wanted = status if isinstance(status, list | tuple | set) else [status] if status else ()
        statuses = tuple(_choice("status", each, Status) for each in wanted)
        agent, after = _optional_name("agent", agent), _optional_name("after", after)
        query = RunQuery(self.namespace, statuses, name=agent, after=after, limit=_limit(limit))
        ages = ages_between(since, until, self._engine.host.time().wall)
        store = self._engine.store
        return await self._ask(list_runs, store, query, checked_labels(labels), ages)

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

        The id of a conversation or a session stands for its open run, and for any earlier ones that
        have left a write unknown.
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
            for turn in (await self._with_its_turns(run_id))[1:]:  # A mistyped id raises.
                rows += await self._ask(self._engine.store.requests, query._replace(run=turn))
        return await self._ask(self._requests, sorted(rows)[: query.limit])

    async def request(self, id: str) -> Request:
        """One open request, with the schema that an edit must fit."""
        id, record = await self._record_of(id)
        if (pending := record.state.pending.get(id)) is None:
            raise no_longer_open(record, id)
        request = evolve(pending.request, schema=copy_json(pending.raised.schema))
        heads = await self._ask(self._engine.store.heads, [record.key])
        return (await self._ask(with_messages, self._engine.store, [request], heads))[0]

    async def attention(
        self,
        run_id: str | None = None,
        *,
        labels: Mapping[str, str | int] | None = None,
        failed_within: timedelta = FAILED_WITHIN,
        after: str | None = None,
        limit: int | None = 100,
    ) -> list[Attention]:
        """Everything that will not move by itself, with why and what to do.

        For the next page, give the id of the last item as `after`. `run_id` is as for `pending`.
        """
        now, after = self._engine.host.time().wall, (_optional_name("after", after) or "").lower()
        if after and not ITEM_ID.fullmatch(after):
            raise InvalidInput(f"after is the id of an item of this list, not {after!r}.")
        since = now - milliseconds_in("failed_within", failed_within)
        listing = AttentionList(self._engine.store, self.namespace, now, since, _limit(limit))
        if wanted := checked_labels(labels):
            if run_id is not None:
                raise InvalidInput("Give a run's id or labels, and not both.")
            return await self._ask(listing.read_labelled, wanted, after)
        if run_id is None:
            return await self._ask(listing.read, after)
        return await self._ask(listing.read_about, await self._with_its_turns(run_id), after)

    async def namespaces(self) -> list[str]:
        """All those of the database that have records, in order."""
        return await self._ask(tenants_of, self._engine.store)

    async def account(self, name: str) -> Account:
        """An account's limit, and what it has spent and has reserved in its present period."""
        self._engine.check_open()
        return await self._engine.treasury.view(text.name("An account's name", name))

    async def accounts(self) -> list[Account]:
        """All those of the database, in order of name."""
        self._engine.check_open()
        return [await self.account(each) for each in await self._engine.treasury.names()]

    async def usage(
        self,
        *,
        by: Iterable[str] = (),
        since: date | timedelta | None = None,
        until: date | timedelta | None = None,
        labels: Mapping[str, str | int] | None = None,
        namespaces: Iterable[str] | None = None,
    ) -> list[UsageRow]:
        """What runs had used when they last stopped, including those that have been pruned.

        `by` has any of "namespace", "agent", "day", "model" and "label:NAME". Times count in whole
        days of UTC. A runtime that was given no namespace adds up those of the whole database,
        unless `namespaces` names some.
        """
        if namespaces is None and self._is_scoped:
            namespaces = [self.namespace]
        among = (
            None if namespaces is None else checked_names("namespaces", "A namespace", namespaces)
        )
        now = self._engine.host.time()
        query = usage.query_for(by, since, until, checked_labels(labels), among, now.wall)
        return await self._ask(usage.usage_rows, self._engine.store, query)

    async def processes(self) -> list[ProcessInfo]:
        """The processes that use this database to drive runs, oldest first."""
        return await self._ask(processes.list_processes, self._engine.store, self.namespace)

    @overload
    def events(
        self,
        id: str,
        *,
        after: int | str | None = 0,
        follow: Literal[False] = False,
        raw: bool = False,
    ) -> Coroutine[Any, Any, list[Entry]]: ...
    @overload
    def events(
        self, id: str, *, after: int | str | None = 0, follow: Literal[True], raw: bool = False
    ) -> AsyncGenerator[Entry]: ...
    def events(
        self, id: str, *, after: int | str | None = 0, follow: bool = False, raw: bool = False
    ) -> Any:
        """The events of a run, a conversation or a session, numbered from 1 without gaps.

        With `follow`, an iterator that also waits for new ones, until there can be no more. What
        an agent's hooks may have replaced is withheld, unless `raw` is true.
        """
        cursor = Cursor(self._engine, self._key(id), after, raw)
        return one_by_one(cursor.follow()) if follow else cursor.read()

    def watch(self, run_id: str) -> AsyncGenerator[Progress | RunSeen]:
        """Where a run stands, and then its events as a stream has them, until it is final.

        This drives nothing and needs no agent code. It goes on through waits and owners.
        """
        return one_by_one(watch_run(self._engine, self._key(run_id)))

    def _requests(self, rows: list[RequestRow]) -> list[Request]:
        store, requests = self._engine.store, [*map(request_from, rows)]
        keys = [Key(self.namespace, id) for id in {each.run_id for each in requests}]
        return with_messages(store, requests, store.heads(keys) if keys else [])

    async def _record_of(self, given: object) -> tuple[str, Record]:
        """A request's id as it is stored, and its run."""
        id = request_id(given)
        if (key := await self._ask(self._engine.store.find, self.namespace, id[:24])) is None:
            raise NotFound(f"There is no request {id!r}.")
        return id, await self._engine.load(key, to_decide=True)

    async def _with_its_turns(self, id: str) -> list[str]:
        """A record's id, and those of its turns that are open or have left a write unknown."""
        head = await self._head(id)
        if head.listing.kind == "run" or head.listing.status == PRUNED:
            return [head.key.id]
        _, shared = await self._engine.client.read(Record(head.key, kind_in(head).empty))
        return [head.key.id, *shared.state.doubtful, *filter(None, [shared.state.run])]

    def _view(self, state: State) -> Run[Any]:
        return self._engine.view(self.namespace, state)

    def _key(self, run_id: str) -> Key:
        return Key(self.namespace, name("A run id", run_id))

    async def _ask(self, method: Callable[..., T], *args: object) -> T:
        self._engine.check_open()
        client = self._engine.client
        return await client.insist(partial(client.ask, partial(method, *args)))

    async def _head(self, run_id: str) -> Head:
        (head,) = await self._ask(self._engine.store.heads, [self._key(run_id)])
        if head is None:
            raise NotFound(f"There is no run {run_id!r}.")
        return head


def request_id(given: object) -> str:
    id = given.strip().lower() if isinstance(given, str) else ""
    if not re.fullmatch(r"[0-9a-f]{24}-[0-9]+-[0-9a-f]+", id):
        raise NotFound(
            f"There is no request {clip(repr(given), 80)}. "
            "Give the id of one of those that `pending` lists."
        )
    return id


def no_longer_open(record: Record, id: str) -> Exception:
    if id not in record.state.decided:
        return NotFound(f"There is no request {id}.")
    last = [each for each in record.state.verdicts if each.request == id][-1:]
    if not (last and record.state.decided[id]):
        return AlreadyDecided(
            f"Request {id} no longer applies: run {record.key.id!r} has moved on."
        )
    by = f" by {last[0].by}" if last[0].by else ""
    return AlreadyDecided(f"Request {id} is over: it was {last[0].verdict}{by}.")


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


def milliseconds_in(what: str, time: timedelta) -> int:
    if not isinstance(time, timedelta) or time < timedelta(0):
        raise InvalidInput(f"{what} must be a timedelta of at least 0, not {time!r}.")
    return math.ceil(time.total_seconds() * 1000)
