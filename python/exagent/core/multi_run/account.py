"""An account: a budget that runs share, for one calendar period at a time.

    reserved (here) -> granted, drawn on and relinquished (in the run's journal) -> settled (here)

No commit spans the account and a run. What is reserved counts against the limit until it is
settled, and it is settled only from what the run has committed. So a crash between any two steps
leaves too much reserved, and never too little. This file has the events and their fold, and
`account_rules.py` decides which to commit.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from attrs import Factory, frozen
from rpds import HashTrieMap

from exagent.core.types.copy_on_write import Editable, editable
from exagent.core.types.events import Tick
from exagent.core.types.ledger import Limits
from exagent.values.accounts import Period
from exagent.values.errors import IllegalEvent


@frozen
class AccountSet:
    """The account begins, or has these limits from here on. What it has spent stays spent."""

    id: str
    lifetime: str
    limits: Limits
    per: Period | None
    ends_at: int | None
    """When the present period ends, on the store's clock."""
    by: str


@frozen
class PeriodBegan:
    """Nothing is spent or reserved. Open grants belong to the period before, and are forgotten."""

    ends_at: int


@frozen
class Reserved:
    """A share is set aside for the owner that has this fence."""

    grant: str
    namespace: str
    run: str
    lifetime: str
    fence: int
    share: Limits


@frozen
class Settled:
    """A grant has come to these totals. If it holds nothing more, it is over."""

    grant: str
    lifetime: str
    spent: Limits
    held: Limits


AccountEvent: TypeAlias = Tick | AccountSet | PeriodBegan | Reserved | Settled


class Holding(NamedTuple):
    """An open grant, as its account sees it."""

    grant: str
    namespace: str
    run: str
    lifetime: str
    fence: int
    held: Limits
    spent: Limits


@editable
class AccountState(Editable):
    """The fold of the journal of an account. Its size does not depend on the account's past."""

    id: str = ""
    lifetime: str = ""
    limits: Limits = Factory(dict)
    per: Period | None = None
    ends_at: int | None = None
    set_by: str = ""
    spent: Limits = Factory(dict)
    reserved: Limits = Factory(dict)
    holdings: "HashTrieMap[str, dict[str, Holding]]" = HashTrieMap()
    """The open grants, by the lifetime of their run and then by their id."""

    @property
    def status(self) -> str:
        return "lent" if self.holdings else "idle"

    def all_holdings(self) -> Iterator[Holding]:
        return (each for of_run in self.holdings.values() for each in of_run.values())


def fold(state: AccountState, events: Iterable[AccountEvent]) -> AccountState:
    state = state.thaw()
    for event in events:
        apply(state, event)
    state.__class__ = state.Frozen
    return state


def apply(state: AccountState, event: AccountEvent) -> None:
    """Fold one event into a thawed state."""
    if type(event) is Reserved and state.lifetime:
        grant, lifetime = event.grant, event.lifetime
        new = Holding(grant, event.namespace, event.run, lifetime, event.fence, event.share, {})
        _put(state, state.holdings.get(lifetime, {}) | {grant: new}, lifetime)
        state.reserved = _moved(state.reserved, {}, event.share)
    elif type(event) is Settled and event.grant in state.holdings.get(event.lifetime, ()):
        others = {**state.holdings[event.lifetime]}
        old = others.pop(event.grant)
        if event.held:
            others[event.grant] = old._replace(held=event.held, spent=event.spent)
        _put(state, others, event.lifetime)
        state.reserved = _moved(state.reserved, old.held, event.held)
        state.spent = _moved(state.spent, old.spent, event.spent)
    elif type(event) is AccountSet and state.lifetime in ("", event.lifetime):
        state.id, state.lifetime, state.set_by = event.id, event.lifetime, event.by
        state.limits, state.per, state.ends_at = event.limits, event.per, event.ends_at
    elif type(event) is PeriodBegan and event.ends_at > (state.ends_at or event.ends_at):
        state.ends_at, state.holdings = event.ends_at, HashTrieMap()
        state.spent, state.reserved = {}, {}
    elif type(event) is not Tick:
        raise IllegalEvent(f"account {state.id!r} cannot accept {event}")


def _put(state: AccountState, of_run: dict[str, Holding], lifetime: str) -> None:
    holdings = state.holdings
    state.holdings = holdings.insert(lifetime, of_run) if of_run else holdings.remove(lifetime)


def _moved(total: Limits, old: Limits, new: Limits) -> Limits:
    total = {**total}
    for name, count in old.items():
        total[name] -= count
    for name, count in new.items():
        total[name] = total.get(name, 0) + count
    return total
