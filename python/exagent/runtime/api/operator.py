"""An operator's decisions, which need only the database, and no agent code."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from exagent.core import (
    Cancel,
)
from exagent.core.types.observations import Limit, Retry
from exagent.journal.record import Record, kind_in
from exagent.journal.store import PRUNED, Head, Key
from exagent.runtime.api import accounts, processes
from exagent.runtime.api.approver import Approver, checked_reason
from exagent.runtime.api.erase import Eraser
from exagent.runtime.api.inputs import checked_limits, checked_signal
from exagent.runtime.api.prune import Pruner
from exagent.runtime.api.reader import milliseconds_in
from exagent.values import text
from exagent.values.accounts import Account, Period
from exagent.values.budget import Budget
from exagent.values.errors import InvalidInput, NotFound
from exagent.values.fleet import Erasure, ProcessInfo
from exagent.values.runs import Run
from exagent.values.text import name

NOT_GIVEN: Any = object()


class Operator(Approver):
    """The methods of a runtime that decide about runs, accounts and processes."""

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

    async def cancel(self, run_id: str, *, by: str, reason: str = "") -> Run[Any]:
        """Start nothing more, and interrupt reads. A live owner first waits for writes in flight.

        A run that has failed stays so, and can no longer be retried.
        """
        record = await self._open_run(self._key(run_id), by, "cancel")
        cancel = Cancel(self._engine.host.time(), name("by", by), checked_reason(reason))
        return self._view(await self._engine.commit_as_guest(record, [cancel]))

    async def signal(
        self, run_id: str, name: str, value: object = None, *, id: str | None = None, by: str = ""
    ) -> Run[Any]:
        """Give a value to a `ctx.wait_for(name)` of the run. It is kept until one asks for it.

        Under one name, a known `id` is not taken again. `by` is needed only for `authorize`.
        """
        if self._is_guarded and not by:
            raise InvalidInput("Say who signals with by=, since this runtime has `authorize`.")
        signal, key = checked_signal(self._engine.host, name, value, id, by), self._key(run_id)
        record = await self._engine.load(key, to_decide=True)
        await self._authorizer.check(by, "signal", key, record.state)
        return self._view(await self._engine.commit_as_guest(record, [signal]))

    async def retry(self, run_id: str, *, by: str) -> Run[Any]:
        """Make a failed run `ready` again, for today's code. Nothing that it did is repeated."""
        record = await self._open_run(self._key(run_id), by, "retry")
        if (parent := record.state.parent) and record.state.status == "failed":
            head = await self._engine.head(self._key(parent))
            if not record.state.owes_outcome and (not head or head.listing.link != record.state.id):
                is_session = head is not None and head.listing.kind == "session"
                advice = "call its run_agents" if is_session else "send it a message"
                raise InvalidInput(
                    f"Run {run_id!r} cannot be retried, since {parent!r} has gone on from that "
                    f"turn: {advice} instead."
                )
        retry = Retry(self._engine.host.time(), name("by", by))
        return self._view(await self._engine.commit_as_guest(record, [retry]))

    async def limit(self, id: str, budget: Budget, *, by: str) -> Run[Any]:
        """Lower a run's limits, or add ones that it lacks. What is in flight is not taken back."""
        limits = checked_limits(budget)
        record = await self._open_run(self._key(id), by, "limit")
        limit = Limit(self._engine.host.time(), limits, by=name("by", by))
        return self._view(await self._engine.commit_as_guest(record, [limit]))

    async def set_account(
        self, name: str, limit: Budget, *, per: Period | None = NOT_GIVEN, by: str
    ) -> Account:
        """Create a budget that runs can share, or replace its limits. What is spent stays spent.

        `per` is a calendar period in UTC, or None. If it is left out, an account keeps its own.
        """
        id, by = text.name("An account's name", name), text.name("by", by)
        limits = accounts.checked_account_limits(limit)
        period = per if per is NOT_GIVEN else accounts.checked_period(per)
        await self._authorizer.check(by, "set_account", self._key(id), None, status="account")
        self._engine.check_open()
        await accounts.set_account(
            self._engine, id, limits, period, keeps_period=per is NOT_GIVEN, by=by
        )
        return await self.account(id)

    async def erase(self, id: str, *, by: str) -> Erasure:
        """Remove a run, or a conversation or a session with all its turns and queued messages.

        Tombstones stay, and usage loses only its labels. If something is in the way, such as an
        open run or an unknown write, this raises `InvalidInput` and says what.
        """
        head, by = await self._head(id), name("by", by)
        await self._check_removal(by, "erase", head)
        return await Eraser(self._engine).erase(head, by)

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
        age = 0 if older_than is NOT_GIVEN else milliseconds_in("older_than", older_than)
        if self._is_guarded and not by:
            raise InvalidInput("Say who prunes with by=, since this runtime has `authorize`.")
        client = self._engine.client
        newest = await self._ask(client.store.now) - age
        check = partial(self._check_removal, by, "prune") if self._is_guarded else None
        if not dry_run:  # Whatever is old enough has stopped before this.
            await self._engine.treasury.sweep_all()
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

    async def _check_removal(self, by: str, action: str, head: Head) -> None:
        state = None
        if self._is_guarded and head.listing.status != PRUNED:
            state = (await self._engine.client.read(Record(head.key, kind_in(head).empty)))[1].state
        await self._authorizer.check(by, action, head.key, state)

    async def _open_run(self, key: Key, by: str, action: str) -> Record:
        name("by", by)
        record = await self._engine.load(key, to_decide=True)
        await self._authorizer.check(by, action, key, record.state)
        return record
