"""The calls that need only the database, and no agent code."""

import math
import re
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args, overload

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
)
from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.core.types.observations import Limit, Retry
from exagent.definitions.typed_values import keep
from exagent.journal.record import Record, kind_in, request_from
from exagent.journal.store import PRUNED, Head, Key, RequestQuery, RunQuery
from exagent.runtime.api import processes
from exagent.runtime.api.attention import ITEM_ID, AttentionList
from exagent.runtime.api.authorizer import Authorize, Authorizer
from exagent.runtime.api.edits import checked_changes, edited
from exagent.runtime.api.follow import Cursor
from exagent.runtime.api.inputs import checked_limits
from exagent.runtime.api.prune import Pruner
from exagent.runtime.engine import Engine
from exagent.values.budget import Budget
from exagent.values.errors import InvalidInput, NotFound
from exagent.values.fleet import Attention, ProcessInfo
from exagent.values.normalise import Json
from exagent.values.runs import Entry, Request, RequestKind, Run, RunInfo, Status, moment
from exagent.values.text import clip, name
from exagent.values.tool_outcomes import NOT_DONE, Done, NotDone
from exagent.values.type_notes import Types

T = TypeVar("T")

NOT_GIVEN: Any = object()


class Operator:
    """The methods of a runtime that read runs and decide about them."""

    def __init__(self, engine: Engine, namespace: str, authorize: Authorize | None) -> None:
        self._engine, self._authorizer = engine, Authorizer(engine, authorize)
        self._is_guarded = authorize is not None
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
        since = now - _milliseconds("failed_within", failed_within)
        listing = AttentionList(self._engine.store, self.namespace, now, since, _limit(limit))
        if run_id is None:
            return await self._ask(listing.read, after)
        return await self._ask(listing.read_about, await self._with_its_turns(run_id), after)

    async def processes(self) -> list[ProcessInfo]:
        """The processes that use this database to drive runs, oldest first."""
        return await self._ask(processes.list_processes, self._engine.store, self.namespace)

    async def declare_dead(self, process: str | ProcessInfo, *, by: str) -> ProcessInfo:
        """Vouch that a process has ended, so that none of its writes can still be running.

        Its runs are taken over, and reconcilers settle them. One that was seen within its lease
        raises `StillAlive`. If it does wake up, it starts nothing.
        """
        id = name("A process", process.id if isinstance(process, ProcessInfo) else process).lower()
        await self._authorizer.check(
            name("by", by), "declare_dead", self._key(id), None, status="process"
        )
        self._engine.check_open()
        await processes.declare_dead(self._engine, id, name("by", by))
        for info in await self._ask(
            processes.list_processes, self._engine.store, self.namespace, id
        ):
            return info
        raise NotFound(f"Process {id} has just left by itself.")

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

    async def approve(self, id: str, *, by: str, args: dict[str, Any] | None = None) -> Run[Any]:
        """Let exactly the call that was shown run. `args` changes what it names, at any depth."""
        edit, types = (None, None) if args is None else checked_changes(args)
        id, record = await self._open_request(id, by, "approve", edit)
        return await self._decide(record, id, Approve(edit), by, types)

    async def deny(self, id: str, *, by: str, reason: str = "", stop: bool = False) -> Run[Any]:
        """The call never runs, and the model is told `reason`. `stop` also cancels the run."""
        id, record = await self._open_request(id, by, "deny")
        return await self._decide(record, id, Deny(_reason(reason), bool(stop)), by)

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

    async def cancel(self, run_id: str, *, by: str, reason: str = "") -> Run[Any]:
        """Start nothing more, and interrupt reads. A live owner first waits for writes in flight.

        A run that has failed stays so, and can no longer be retried.
        """
        record = await self._open_run(self._key(run_id), by, "cancel")
        cancel = Cancel(self._engine.host.time(), name("by", by), _reason(reason))
        return self._engine.registry.view(await self._engine.commit_as_guest(record, [cancel]))

    async def retry(self, run_id: str, *, by: str) -> Run[Any]:
        """Make a failed run `ready` again, for today's code. Nothing that it did is repeated."""
        record = await self._open_run(self._key(run_id), by, "retry")
        if (parent := record.state.parent) and record.state.status == "failed":
            head = await self._engine.head(self._key(parent))
            if head is None or head.listing.link != record.state.id:
                is_session = head is not None and head.listing.kind == "session"
                advice = "call its run_agents" if is_session else "send it a message"
                raise InvalidInput(
                    f"Run {run_id!r} cannot be retried, since {parent!r} has gone on from that "
                    f"turn: {advice} instead."
                )
        retry = Retry(self._engine.host.time(), name("by", by))
        return self._engine.registry.view(await self._engine.commit_as_guest(record, [retry]))

    async def extend(
        self, run_id: str, budget: Budget, *, by: str, node: str | None = None
    ) -> Run[Any]:
        """Raise limits to new totals, or add them: the root's, or the child's that stopped the run.

        `node` chooses by path instead, and may have `*` in it.
        """
        limits = checked_limits(budget)
        record = await self._open_run(self._key(run_id), by, "extend")
        if (parent := record.state.parent) and not record.state.is_over:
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

    async def limit(self, id: str, budget: Budget, *, by: str) -> Run[Any]:
        """Lower a run's limits, or add ones that it lacks. What is in flight is not taken back."""
        limits = checked_limits(budget)
        record = await self._open_run(self._key(id), by, "limit")
        limit = Limit(self._engine.host.time(), limits, by=name("by", by))
        return self._engine.registry.view(await self._engine.commit_as_guest(record, [limit]))

    async def prune(
        self,
        run_id: str = NOT_GIVEN,
        *,
        older_than: timedelta = NOT_GIVEN,
        forget: bool = False,
        dry_run: bool = False,
        by: str = "",
        progress: Callable[[int], object] | None = None,
    ) -> list[str]:
        """Remove one record, or all that are `older_than` a time. Gives their ids.

        Only final runs that have nothing pending go, and closed sessions. A run stays while a
        conversation's history has it, and an idle conversation goes only by its id. A tombstone
        keeps each id from being run again, and `forget` removes those too. `dry_run` removes
        nothing. `by` is needed only for `authorize`.
        """
        if run_id is NOT_GIVEN and older_than is NOT_GIVEN:
            raise InvalidInput("Give an id, or older_than. For all, give older_than=timedelta(0).")
        age = 0 if older_than is NOT_GIVEN else _milliseconds("older_than", older_than)
        if self._is_guarded and not by:
            raise InvalidInput("Say who prunes with by=, since this runtime has `authorize`.")
        client = self._engine.client
        newest = await self._ask(client.store.now) - age
        check = partial(self._check_prune, by) if self._is_guarded else None
        pruner = Pruner(client, newest, forget, check, dry_run)
        pruned: list[str] = []
        if run_id is NOT_GIVEN:
            async for ids in pruner.all(self.namespace):
                pruned += ids
                if progress:
                    progress(len(pruned))
        elif head := await self._engine.head(self._key(run_id)):
            pruned = await pruner.one(head)
        else:  # An earlier call may have removed it, and then have met a reader.
            await pruner.finish()
            raise NotFound(f"There is no run {run_id!r}.")
        await pruner.finish()
        return pruned

    async def _check_prune(self, by: str, head: Head) -> None:
        state = None
        if head.listing.status != PRUNED:
            state = (await self._engine.client.read(Record(head.key, kind_in(head).empty)))[1].state
        await self._authorizer.check(by, "prune", head.key, state)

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
        return await self._engine.client.ask(partial(method, *args))

    async def _head(self, run_id: str) -> Head:
        (head,) = await self._ask(self._engine.store.heads, [self._key(run_id)])
        if head is None:
            raise NotFound(f"There is no run {run_id!r}.")
        return head

    async def _open_run(self, key: Key, by: str, action: str) -> Record:
        name("by", by)
        record = await self._engine.load(key, to_decide=True)
        await self._authorizer.check(by, action, key, record.state)
        return record

    async def _open_request(
        self, given: str, by: str, action: str, edit: Json = None
    ) -> tuple[str, Record]:
        name("by", by)
        id = given.strip().lower() if isinstance(given, str) else ""
        match = re.fullmatch(r"([0-9a-f]{24})-[0-9]+-[0-9a-f]+", id)
        key = await self._ask(self._engine.store.find, self.namespace, match[1]) if match else None
        if not key:
            hint = "" if match else " Give the id of one of those that `pending` lists."
            raise NotFound(f"There is no request {clip(repr(given), 80)}.{hint}")
        record, request = await self._engine.load(key, to_decide=True), None
        if pending := record.state.pending.get(id):
            is_edited = edit is not None and pending.raised.kind == "approval"
            request = edited(pending, edit) if is_edited else pending.request
        await self._authorizer.check(by, action, key, record.state, request)
        return id, record

    async def _decide(
        self, record: Record, id: str, verdict: Verdict, by: str, types: Types = None
    ) -> Run[Any]:
        decide = Decide(self._engine.host.time(), id, verdict, by=name("by", by), types=types)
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


def _milliseconds(what: str, time: timedelta) -> int:
    if not isinstance(time, timedelta) or time < timedelta(0):
        raise InvalidInput(f"{what} must be a timedelta of at least 0, not {time!r}.")
    return math.ceil(time.total_seconds() * 1000)


def _reason(reason: str) -> str:
    return clip(str(reason or "").strip(), ERROR_TEXT)
