"""The calls that only read the database."""

import math
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args, overload

from exagent.journal.record import Record, kind_in, request_from
from exagent.journal.store import PRUNED, Head, Key, RequestQuery, RunQuery
from exagent.runtime.api import processes
from exagent.runtime.api.attention import ITEM_ID, AttentionList
from exagent.runtime.api.follow import Cursor
from exagent.runtime.engine import Engine
from exagent.values.errors import InvalidInput, NotFound
from exagent.values.fleet import Attention, ProcessInfo
from exagent.values.runs import Entry, Request, RequestKind, Run, RunInfo, Status, moment
from exagent.values.text import name

T = TypeVar("T")


class Reader:
    """The methods of a runtime that read runs, requests and processes."""

    def __init__(self, engine: Engine, namespace: str) -> None:
        self._engine, self.namespace = engine, name("A namespace", namespace)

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
        return [request_from(row) for row in sorted(rows)[: query.limit]]

    async def attention(
        self,
        run_id: str | None = None,
        *,
        failed_within: timedelta = timedelta(days=7),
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
        if run_id is None:
            return await self._ask(listing.read, after)
        return await self._ask(listing.read_about, await self._with_its_turns(run_id), after)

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
        return _one_by_one(cursor.follow()) if follow else cursor.read()

    async def _with_its_turns(self, id: str) -> list[str]:
        """A record's id, and those of its turns that are open or have left a write unknown."""
        head = await self._head(id)
        if head.listing.kind == "run" or head.listing.status == PRUNED:
            return [head.key.id]
        _, shared = await self._engine.client.read(Record(head.key, kind_in(head).empty))
        return [head.key.id, *shared.state.doubtful, *filter(None, [shared.state.run])]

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


def milliseconds_in(what: str, time: timedelta) -> int:
    if not isinstance(time, timedelta) or time < timedelta(0):
        raise InvalidInput(f"{what} must be a timedelta of at least 0, not {time!r}.")
    return math.ceil(time.total_seconds() * 1000)
