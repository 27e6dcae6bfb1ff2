"""The audit's books of the tree: what each node may use, and what it has used."""

from collections.abc import Iterator
from copy import copy
from fnmatch import fnmatchcase
from itertools import pairwise
from math import inf
from operator import add
from typing import NamedTuple, Self

from exagent.core.audit.violations import require
from exagent.core.types.events import Created, Extended, Limited, Opened
from exagent.core.types.ledger import Amount
from exagent.core.types.node import Node

NOTHING = Amount()


class Account(NamedTuple):
    """One node. Its amounts and its time include those of the nodes below it."""

    opened: Opened
    scope: str
    limits: dict[str, int]
    max_steps: int | None
    width: int
    is_open: bool = True
    spent: Amount = NOTHING
    held: Amount = NOTHING
    own_steps: int = 0
    busy_children: int = 0
    idle_ms: int = 0
    """How much of the run's time had passed with nothing in flight here, at the last change."""
    busy_ms: int = 0
    """The rest of that time."""

    @property
    def name(self) -> str:
        return self.scope + self.opened.name


class Accounts:
    """The account of every node of a run."""

    def __init__(self) -> None:
        self._accounts: dict[int, Account] = {}
        self.active_ms = 0
        """How long the run has had an owner."""
        self.open_nodes = self.open_waits = 0
        self._granted_steps = 0
        """An `extend` of the root's steps lifts `max_steps` to this."""
        self._lowered: frozenset[str] = frozenset()
        """The agents whose `max_steps` a deploy has lowered since."""
        self._max_steps: dict[str, int | None] = {}

    def copy(self) -> Self:
        other = copy(self)
        other._accounts = dict(self._accounts)
        return other

    def lineage(self, id: int | None) -> Iterator[Account]:
        while id is not None:
            yield (account := self._accounts[id])
            id = account.opened.parent

    def create(self, event: Created) -> None:
        self._max_steps = event.max_steps or {}

    def open(self, event: Opened) -> None:
        scope = event.scope or ("" if event.parent is None else self._accounts[event.parent].scope)
        account = Account(event, scope, event.limits, event.max_steps, event.width)
        self._accounts[event.node], self.open_nodes = account, self.open_nodes + 1
        self.open_waits += event.kind == "wait"
        if event.max_steps and event.max_steps < (self._max_steps.get(account.name, 1) or inf):
            self._lower_max_steps(account.name, event.max_steps)

    def set_open(self, id: int, is_open: bool) -> None:
        self.open_nodes += (change := is_open - self._accounts[id].is_open)
        self.open_waits += change * (self._accounts[id].opened.kind == "wait")
        self._accounts[id] = self._accounts[id]._replace(is_open=is_open)

    def pass_time(self, milliseconds: int) -> None:
        """A run that only waits is not charged for it."""
        if not self.open_waits or self._accounts[0].held.slots:
            self.active_ms += milliseconds

    def extend(self, event: Extended) -> None:
        account = self._accounts[event.node]
        raised = {name: event.limits.get(name, limit) for name, limit in account.limits.items()}
        self._accounts[event.node] = account._replace(limits=raised)
        if event.node == 0 and "steps" in event.limits:
            self._granted_steps, self._lowered = event.limits["steps"], frozenset()

    def lower(self, event: Limited) -> None:
        account = self._accounts[event.node]
        limits = dict(account.limits)
        for name in event.limits.keys() - {"bytes"}:
            limits[name] = min(event.limits[name], limits.get(name, event.limits[name]))
        for new, old in ((event.max_steps, account.max_steps), (event.width, account.width)):
            require(not (new and old and new > old), "narrowing", f"{event} raises a limit")
        self._accounts[event.node] = account._replace(
            limits=limits,
            max_steps=event.max_steps or account.max_steps,
            width=event.width or account.width,
        )
        if event.max_steps:
            self._lower_max_steps(account.name, event.max_steps)

    def admit(self, id: int, hold: Amount) -> None:
        """Reserve for an effect, which must fit the node and all its ancestors."""
        own = self._accounts[id]
        if hold.steps and own.max_steps is not None:
            granted = 0 if own.name in self._lowered else self._granted_steps
            has_steps = own.own_steps < max(own.max_steps, granted)
            require(has_steps, "ceiling", f"node {id} went past max_steps")
        self.book(id, hold, NOTHING)
        for account in self.lineage(id):
            require(account.is_open, "final", f"node {account.opened.node} has ended")
            used = self._used(account)
            for name, limit in account.limits.items():
                require(used[name] <= limit, "ceiling", f"{name} came to {used[name]} of {limit}")
        for child, parent in pairwise(self.lineage(id)):
            # A width that was lowered takes nothing from the children that are at work.
            is_too_wide = child.held.slots == 1 and 0 < parent.width < parent.busy_children
            require(not is_too_wide, "ceiling", f"node {parent.opened.node} is too wide")

    def book(self, id: int, held: Amount, cost: Amount) -> None:
        """Add to what the node and its ancestors hold, and to what they have spent."""
        woken, steps = 0, cost.steps
        for was in self.lineage(id):
            busy_ms = self._busy_ms(was)
            now = self._accounts[was.opened.node] = was._replace(
                spent=Amount._make(map(add, was.spent, cost)),
                held=Amount._make(map(add, was.held, held)),
                own_steps=was.own_steps + steps,
                busy_children=was.busy_children + woken,
                idle_ms=self.active_ms - busy_ms,
                busy_ms=busy_ms,
            )
            woken, steps = bool(now.held.slots) - bool(was.held.slots), 0

    def rulings(self, id: int, tool: str) -> set[str]:
        """What the permissions of the node, and those of each ancestor, say of a tool."""
        found: set[str] = set()
        if self._accounts[id].opened.kind == "workflow":
            return found
        for account in self.lineage(id):
            rules = account.opened.rules
            found.update([what for glob, what in rules if fnmatchcase(tool.lower(), glob)][-1:])
        return found

    def compare(self, node: Node) -> None:
        """Require that the folded state says of a node what these books do."""
        account, about = self._accounts[node.id], f"node {node.id} is folded wrongly"
        authority = account.limits, account.max_steps, account.width, account.opened.rules
        require(
            authority == (node.limits, node.max_steps, node.width, node.rules), "narrowing", about
        )
        require(account.is_open == (node.status == "open"), "final", about)
        totals = account.spent, account.held, account.busy_children
        require(totals == (node.spent, node.reserved, node.busy_children), "counted-once", about)

    def _lower_max_steps(self, name: str, steps: int) -> None:
        self._max_steps, self._lowered = self._max_steps | {name: steps}, self._lowered | {name}

    def _busy_ms(self, account: Account) -> int:
        return self.active_ms - account.idle_ms if account.held.slots else account.busy_ms

    def _used(self, account: Account) -> dict[str, int]:
        total, is_root = (
            Amount._make(map(add, account.spent, account.held)),
            not account.opened.node,
        )
        return {
            "steps": total.steps,
            "tool_calls": total.tool_calls,
            "effects": total.effects,
            "tokens": total.input_tokens + total.output_tokens,
            "usd": total.picodollars,
            "concurrency": total.slots,
            "seconds": self.active_ms if is_root else self._busy_ms(account),
        }
