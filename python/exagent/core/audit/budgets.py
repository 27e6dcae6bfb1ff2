"""The audit's books of the tree: what each node may use, and what it has used."""

from collections.abc import Iterator
from copy import copy
from fnmatch import fnmatchcase
from itertools import pairwise
from math import inf
from operator import add
from typing import NamedTuple, Self

from exagent.core.audit.violations import require
from exagent.core.types.events import Created, Extended, HandedOff, Limited, Opened, Rules
from exagent.core.types.ledger import Amount
from exagent.core.types.node import Node

NOTHING = Amount()


class NodeBook(NamedTuple):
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
    later_rules: Rules | None = None
    """Those of the agent that it was last handed to."""

    @property
    def name(self) -> str:
        return self.scope + self.opened.name


class Budgets:
    """The book of every node of a run."""

    def __init__(self) -> None:
        self._books: dict[int, NodeBook] = {}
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
        other._books = dict(self._books)
        return other

    def lineage(self, id: int | None) -> Iterator[NodeBook]:
        while id is not None:
            yield (book := self._books[id])
            id = book.opened.parent

    def create(self, event: Created) -> None:
        self._max_steps = event.max_steps or {}

    def open(self, event: Opened) -> None:
        scope = event.scope or ("" if event.parent is None else self._books[event.parent].scope)
        book = NodeBook(event, scope, event.limits, event.max_steps, event.width)
        self._books[event.node], self.open_nodes = book, self.open_nodes + 1
        self.open_waits += event.kind == "wait"
        if event.max_steps and event.max_steps < (self._max_steps.get(book.name, 1) or inf):
            self._lower_max_steps(book.name, event.max_steps)

    def hand_off(self, event: HandedOff) -> None:
        self._books[event.node] = self._books[event.node]._replace(later_rules=event.rules)

    def set_open(self, id: int, is_open: bool) -> None:
        self.open_nodes += (change := is_open - self._books[id].is_open)
        self.open_waits += change * (self._books[id].opened.kind == "wait")
        self._books[id] = self._books[id]._replace(is_open=is_open)

    def pass_time(self, milliseconds: int) -> None:
        """A run that only waits is not charged for it."""
        if not self.open_waits or self._books[0].held.slots:
            self.active_ms += milliseconds

    def extend(self, event: Extended) -> None:
        book = self._books[event.node]
        raised = {name: event.limits.get(name, limit) for name, limit in book.limits.items()}
        self._books[event.node] = book._replace(limits=raised)
        if event.node == 0 and "steps" in event.limits:
            self._granted_steps, self._lowered = event.limits["steps"], frozenset()

    def lower(self, event: Limited) -> None:
        book = self._books[event.node]
        limits = dict(book.limits)
        for name in event.limits.keys() - {"bytes"}:
            limits[name] = min(event.limits[name], limits.get(name, event.limits[name]))
        for new, old in ((event.max_steps, book.max_steps), (event.width, book.width)):
            require(not (new and old and new > old), "narrowing", f"{event} raises a limit")
        self._books[event.node] = book._replace(
            limits=limits,
            max_steps=event.max_steps or book.max_steps,
            width=event.width or book.width,
        )
        if event.max_steps:
            self._lower_max_steps(book.name, event.max_steps)

    def admit(self, id: int, hold: Amount) -> None:
        """Reserve for an effect, which must fit the node and all its ancestors."""
        own = self._books[id]
        if hold.steps and own.max_steps is not None:
            granted = 0 if own.name in self._lowered else self._granted_steps
            has_steps = own.own_steps < max(own.max_steps, granted)
            require(has_steps, "ceiling", f"node {id} went past max_steps")
        self.book(id, hold, NOTHING)
        for book in self.lineage(id):
            require(book.is_open, "final", f"node {book.opened.node} has ended")
            used = self._used(book)
            for name, limit in book.limits.items():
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
            now = self._books[was.opened.node] = was._replace(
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
        if self._books[id].opened.kind == "workflow":
            return found
        for book in self.lineage(id):
            for rules in (book.opened.rules, book.later_rules or []):
                found.update([what for glob, what in rules if fnmatchcase(tool.lower(), glob)][-1:])
        return found

    def compare(self, node: Node) -> None:
        """Require that the folded state says of a node what these books do."""
        book, about = self._books[node.id], f"node {node.id} is folded wrongly"
        authority = book.limits, book.max_steps, book.width, book.opened.rules
        require(
            authority == (node.limits, node.max_steps, node.width, node.rules), "narrowing", about
        )
        require(book.later_rules == node.later_rules, "narrowing", about)
        require(book.is_open == (node.status == "open"), "final", about)
        totals = book.spent, book.held, book.busy_children
        require(totals == (node.spent, node.reserved, node.busy_children), "counted-once", about)

    def _lower_max_steps(self, name: str, steps: int) -> None:
        self._max_steps, self._lowered = self._max_steps | {name: steps}, self._lowered | {name}

    def _busy_ms(self, book: NodeBook) -> int:
        return self.active_ms - book.idle_ms if book.held.slots else book.busy_ms

    def _used(self, book: NodeBook) -> dict[str, int]:
        total, is_root = (
            Amount._make(map(add, book.spent, book.held)),
            not book.opened.node,
        )
        return {
            "steps": total.steps,
            "tool_calls": total.tool_calls,
            "effects": total.effects,
            "tokens": total.input_tokens + total.output_tokens,
            "usd": total.picodollars,
            "concurrency": total.slots,
            "seconds": self.active_ms if is_root else self._busy_ms(book),
        }
