"""All that this process does with accounts, apart from what each owner's purse does."""

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple

from exagent.core import Policy, State
from exagent.core.multi_run import account_rules
from exagent.core.multi_run.account import AccountState, Holding, Settled, fold
from exagent.journal import cas
from exagent.journal.record import Record
from exagent.journal.store import ACCOUNTS, PRUNED, Key, RunQuery
from exagent.runtime.accounts.record import AccountRecord, Books
from exagent.runtime.host.machine import Host
from exagent.runtime.storage.client import StoreClient
from exagent.values.accounts import Account
from exagent.values.errors import CorruptJournal, ExAgentError, NotFound, UnknownPrice

logger = logging.getLogger("exagent")

SWEEP_MS = 1000
"""While runs wait for an account, its open grants are looked into this often."""


class Leftovers(NamedTuple):
    """What has become of the runs that hold an account's grants."""

    stopped: list[State]
    """The runs that have stopped or been taken over, as by a process that then died."""
    lost: list[Holding]
    """The grants whose runs are gone."""
    stuck: set[str]
    """The lifetimes of the runs whose owners are gone, and that nobody has yet taken over."""

    def settlements(self, account: AccountState) -> list[Settled]:
        events = [it for run in self.stopped for it in account_rules.settlements(account, run)]
        return events + [
            account_rules.written_off(it) for it in account.all_holdings() if it in self.lost
        ]


class Treasury:
    """One runtime's way to the accounts of its store."""

    def __init__(self, client: StoreClient, host: Host) -> None:
        self._client, self.host = client, host
        self._records: dict[str, AccountRecord] = {}
        self._sweeps: dict[str, tuple[int, asyncio.Task[set[str]]]] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        """What gives grants back. Closing the runtime waits for it."""

    def record(self, name: str) -> AccountRecord:
        if name not in self._records:
            self._records[name] = AccountRecord(self._client, self.host, name)
        return self._records[name]

    async def check(self, accounts: Iterable[str], policy: Policy) -> None:
        """Raise unless these accounts and those of the models exist, and can price each request."""
        models = [model for defined in policy.values() for model in defined.models]
        for name in dict.fromkeys([*accounts, *filter(None, (each.account for each in models))]):
            drawing = (each for each in models if name in accounts or each.account == name)
            unpriced = next((each for each in drawing if each.rates is None), None)
            account = self.record(name).state
            if not account.lifetime or (unpriced and "usd" in account.limits):
                account = await self._existing(name)
            if unpriced and "usd" in account.limits:
                raise UnknownPrice(
                    f"The account {name!r} limits usd, but the price of {unpriced.name!r} is not "
                    f"known. {unpriced.why_unpriced}"
                )

    async def view(self, name: str) -> Account:
        """The account as it will be once its stopped runs' grants are back. This stores nothing."""
        account = await self._existing(name)
        now = (await self.record(name).clock()).earliest(self.host.time())
        account = fold(account, account_rules.turn_of_period(account, now))
        leftovers = await self._client.ask(partial(self._leftovers, account), is_long=True)
        return account_rules.view_of(fold(account, leftovers.settlements(account)))

    async def names(self, *statuses: str) -> list[str]:
        query = RunQuery(ACCOUNTS, statuses, kind="account")
        heads = await self._client.ask(partial(self._client.store.runs, query))
        return sorted(head.key.id for head in heads)

    def settle(self, run: State, accounts: Iterable[str]) -> Coroutine[Any, Any, None]:
        """Give back what this committed state of a run no longer needs.

        That takes its place among each account's operations at once, and not when this is awaited.
        """

        def give_back(books: Books) -> None:
            books.emit(account_rules.settlements(books.state, run))

        return _until_done(run.id, [self.record(name).ask(give_back) for name in accounts])

    def in_the_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    async def sweep_all(self) -> None:
        """Settle the grants of every run that has stopped, as must be done before one is pruned."""
        for name in await self.names("lent"):
            await self._sweep(name)

    async def stuck_runs(self, name: str) -> set[str]:
        """Settle what stopped runs have left, and say whose grants cannot come back yet."""
        now, (began, task) = self.host.time().steady, self._sweeps.get(name, (0, None))
        if task is None or (task.done() and (now > began + SWEEP_MS or task.cancelled())):
            self._sweeps[name] = now, (task := asyncio.create_task(self._sweep(name)))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    def close(self) -> None:
        servers = (each.server for each in self._records.values())
        for task in (*filter(None, servers), *(task for _, task in self._sweeps.values())):
            task.cancel()

    async def _existing(self, name: str) -> AccountState:
        if not (account := await self.record(name).refresh()).lifetime:
            raise NotFound(f"There is no account {name!r}. Create it with set_account.")
        return account

    async def _sweep(self, name: str) -> set[str]:
        record = self.record(name)
        look = partial(self._leftovers, await record.refresh())
        found = await self._client.insist(partial(self._client.ask, look, is_long=True))
        if found.stopped or found.lost:
            await record.ask(lambda books: books.emit(found.settlements(books.state)))
        return found.stuck

    def _leftovers(self, account: AccountState) -> Leftovers:
        """This blocks. The runs are read after the account, so none is older than its grants."""
        store, found = self._client.store, Leftovers([], [], set())
        runs = [[*of_run.values()] for of_run in account.holdings.values()]
        keys = [Key(grants[0].namespace, grants[0].run) for grants in runs]
        now = store.now() if keys else 0
        for grants, head in zip(runs, store.heads(keys) if keys else (), strict=True):
            lifetime = grants[0].lifetime
            if not head or head.listing.lifetime != lifetime or head.listing.status == PRUNED:
                found.lost.extend(grants)
                continue
            if not cas.is_held(head, now, store.is_dead):
                found.stuck.add(lifetime)
            is_open = partial(
                account_rules.may_still_draw, fence=head.fence, status=head.listing.status
            )
            if lifetime in found.stuck or not all(map(is_open, grants)):
                try:
                    found.stopped.append(self._client.read_now(Record(head.key))[1].state)
                except (CorruptJournal, NotFound):
                    found.lost.extend(grants)
        return found


async def _until_done(run: str, settling: list[asyncio.Future[None]]) -> None:
    """What fails here is done by whoever next finds the account short, or prunes the run."""
    for each in settling:
        try:
            await each
        except ExAgentError as error:
            logger.warning("Could not give back a grant of run %r for now: %s", run, error)
