"""The audit's books of what a run has been granted by accounts, and has drawn."""

from collections.abc import Mapping
from copy import copy
from operator import add, sub
from typing import Self

from exagent.core.audit.violations import require
from exagent.core.types.events import Granted, Intent
from exagent.core.types.ledger import Amount, Use


class Grants:
    """What is spent or held under each grant, by account."""

    def __init__(self) -> None:
        self.accounts: frozenset[str] = frozenset()
        self.present: Granted | None = None
        self._taken: dict[tuple[str, str], Amount] = {}
        self._flying: dict[int, tuple[str, frozenset[str], Amount]] = {}

    def copy(self) -> Self:
        other = copy(self)
        other._taken, other._flying = dict(self._taken), dict(self._flying)
        return other

    def admit(self, intent: Intent, now: int) -> None:
        hold, grant = intent.hold, self.present
        accounts = self.accounts | {*filter(None, [getattr(intent, "account", None)])}
        if not (accounts and any(hold[1:])):
            return
        if grant is None or not accounts <= grant.shares.keys():
            require(False, "funded", f"job {intent.job} began with no grant")
            return
        require(now < (grant.until or now + 1), "funded", "a grant was used after its period")
        self._flying[intent.job] = grant.id, accounts, hold
        for account in accounts:
            total = Amount._make(map(add, self._taken.get((grant.id, account), Amount()), hold))
            self._taken[grant.id, account], wanted, used = total, _counts(hold), _counts(total)
            for name, share in grant.shares[account].items():
                fits = not wanted[name] or used[name] <= share
                require(fits, "funded", f"{name} of {account} came to {used[name]} of {share}")
                require(name != "usd" or not hold.unpriced, "funded", "a model had no price")

    def end(self, job: int, cost: Amount, folded: Mapping[str, dict[str, Use]]) -> None:
        id, accounts, hold = self._flying.pop(job, ("", frozenset(), cost))
        for account in accounts:
            total = Amount._make(map(add, map(sub, self._taken[id, account], hold), cost))
            self._taken[id, account] = total
            is_same = tuple(map(add, *folded[id][account])) == total
            require(is_same, "counted-once", f"grant {id} of {account} is folded wrongly")


def _counts(amount: Amount) -> dict[str, int]:
    return {
        "usd": amount.picodollars,
        "tokens": amount.input_tokens + amount.output_tokens,
        "steps": amount.steps,
        "tool_calls": amount.tool_calls,
        "effects": amount.effects,
    }
