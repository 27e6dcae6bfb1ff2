"""One owner's dealings with accounts: it takes grants, and reports on those that are closed."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from exagent.core import EMPTY, Draw, Event, State, Time
from exagent.core.multi_run.account import Reserved, Settled
from exagent.core.multi_run.account_rules import Share, Shortage, Want, share_for
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.rules.grants import held_by_waiting_tools
from exagent.core.types.events import Declined, Granted
from exagent.core.types.ledger import Limits, shared_part
from exagent.runtime.accounts.record import Books
from exagent.runtime.accounts.treasury import Treasury
from exagent.values.errors import ExAgentError
from exagent.values.text import clip

FIRST_PAUSE, LONGEST_PAUSE = 0.01, 0.5
PATIENCE_MS = 600_000
"""A run stops waiting for others' grants if the account has spent nothing for this long."""


class Reply(NamedTuple):
    """What one account says."""

    answer: Share | Shortage
    ends_at: int | None
    """When its period ends, on our wall clock."""
    spent: Limits


class Purse:
    """Takes each grant from all of its accounts, or gives back the shares that it has got."""

    def __init__(self, treasury: Treasury, namespace: str, owner: str) -> None:
        self._treasury, self._namespace, self._owner = treasury, namespace, owner
        self._run, self._serial = EMPTY, 0
        self._reported: dict[str, object] = {}
        """For each grant that is not over: its uses, as they were when they were last reported."""
        self.accounts: set[str] = set()
        """Those that may have a grant of this run."""
        self.giving_back: asyncio.Task[None] | None = None
        """What settles those grants after the owner has left."""

    def committed(self, before: State, _: Sequence[Event], after: State) -> None:
        self._run = after
        if after.fence > before.fence > 0:  # An earlier owner may have left grants behind.
            self.accounts |= accounts_drawn_on(after)
            if before.status == "running" and self.accounts:
                self._report()
        elif after.status == "running" and self._reported and self._has_news():
            self._report()

    async def draw(self, work: Draw) -> Granted | Declined:
        want = Want(shared_part(work.wanted), shared_part(work.least), bool(work.wanted.unpriced))
        names, stuck, began = sorted(work.accounts), set[str](), self._treasury.host.time()
        self.accounts.update(names)
        try:
            while True:
                self._serial += 1
                id, replies = f"{self._owner[-12:]}.{self._serial}", dict[str, Reply]()
                for name in names:
                    replies[name] = await self._ask(name, partial(self._take, id, want, stuck))
                    if isinstance(replies[name].answer, Shortage):
                        break
                else:
                    return self._granted(id, replies)
                await self._undo(id, [*replies][:-1])
                if isinstance(outcome := await self._wait_for(name, want, work, began), Declined):
                    return outcome
                stuck = outcome
        except ExAgentError as error:
            detail = clip(f"The account {name!r} cannot be used: {error}", DETAIL_TEXT)
            return Declined(work.node, name, work.least, detail, resets_at=None)

    async def _wait_for(
        self, name: str, want: Want, work: Draw, began: Time
    ) -> Declined | set[str]:
        """Wait, with nothing reserved, until the account has enough or plainly will not have.

        In the first case, this gives the runs whose grants are not worth waiting for.
        """
        host, pause = self._treasury.host, FIRST_PAUSE
        spent, since = None, host.time()
        while True:
            stuck = await self._treasury.stuck_runs(name) - {self._run.lifetime}
            reply = await self._ask(name, partial(self._look, want, stuck))
            if isinstance(reply.answer, Share):
                return stuck
            if reply.spent != spent:
                spent, since = reply.spent, host.time()
            is_late = host.since(began) >= work.within_ms
            if is_late or not reply.answer.will_pass or host.since(since) > PATIENCE_MS:
                detail = f"The account {name!r} cannot cover the run. {reply.answer.detail}"
                return Declined(
                    work.node, name, work.least, clip(detail, DETAIL_TEXT), reply.ends_at
                )
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _ask(self, name: str, operation: Callable[[Books], Reply]) -> asyncio.Future[Reply]:
        return self._treasury.record(name).ask(operation)

    def _look(self, want: Want, stuck: set[str], books: Books) -> Reply:
        account = books.state
        ends_at = books.clock.first_wall_at(account.ends_at)
        if ends_at is not None and ends_at <= books.now.wall:
            return Reply(Shortage("Its period is ending.", will_pass=True), None, account.spent)
        kept = partial(held_by_waiting_tools, self._run)
        return Reply(share_for(account, want, stuck, kept), ends_at, account.spent)

    def _take(self, id: str, want: Want, stuck: set[str], books: Books) -> Reply:
        reply, run = self._look(want, stuck, books), self._run
        if isinstance(reply.answer, Share):
            share = reply.answer.amounts
            books.emit([Reserved(id, self._namespace, run.id, run.lifetime, run.fence, share)])
        return reply

    def _granted(self, id: str, replies: dict[str, Reply]) -> Granted:
        shares = {name: it.answer for name, it in replies.items() if isinstance(it.answer, Share)}
        self._reported[id] = None
        return Granted(
            id=id,
            shares={name: share.amounts for name, share in shares.items()},
            until=min(filter(None, (each.ends_at for each in replies.values())), default=None),
            is_scarce=any(share.is_scarce for share in shares.values()),
        )

    async def _undo(self, id: str, names: list[str]) -> None:
        """The run has never been told of these shares, so it cannot have drawn on them."""

        def give_back(books: Books) -> None:
            if id in books.state.holdings.get(self._run.lifetime, ()):
                books.emit([Settled(id, self._run.lifetime, {}, {})])

        for name in names:
            await self._treasury.record(name).ask(give_back)

    def _has_news(self) -> bool:
        """Whether a grant has been closed, or an attempt on a closed one has ended."""
        run, has_news = self._run, False
        for id, reported in list(self._reported.items()):
            uses = None if run.grant and run.grant.id == id else run.grants.get(id)
            if uses is not None and uses is not reported:
                has_news, self._reported[id] = True, uses
                if not any(use.held.slots for use in uses.values()):
                    del self._reported[id]
        return has_news

    def _report(self) -> None:
        self._treasury.in_the_background(self._treasury.settle(self._run, sorted(self.accounts)))


def accounts_drawn_on(run: State) -> set[str]:
    return {*run.accounts, *(name for uses in run.grants.values() for name in uses)}
