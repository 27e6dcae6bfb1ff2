"""A run's summary, and what it adds to the totals of usage.

A summary is written in the commit with which its run stops, and the totals change by the difference
from the one before. So nothing is counted twice, and nobody need fold a journal to add usage up.
"""

import json
from typing import NamedTuple

from exagent.core import Amount, State
from exagent.core.types.state import Charges
from exagent.journal.store import Tally, UsageKey

MICRO = 10**6
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Summary(NamedTuple):
    """What is kept of a run beside its journal, and after that has been pruned."""

    agent: str
    labels: dict[str, str]
    charges: Charges
    milliseconds: int
    bytes: int

    @property
    def spent(self) -> Amount:
        return Amount._make(map(sum, zip(Amount(), *self.charges.values(), strict=True)))


def tally_of(namespace: str, before: State, after: State) -> Tally | None:
    """What changes between two states of a run. A new run's labels are stored at once."""
    if after.tallied == before.tallied and (before.lifetime or not after.labels):
        return None
    summary = Summary(after.root.name, after.labels, after.tallied, after.active_ms, after.bytes)
    changes = _changes(namespace, summary, before.tallied, {"": "", **summary.labels}, sign=1)
    return Tally(namespace, after.lifetime, packed(summary), changes)


def whole_tally(namespace: str, lifetime: str, summary: Summary) -> Tally:
    changes = _changes(namespace, summary, {}, {"": "", **summary.labels}, sign=1)
    return Tally(namespace, lifetime, packed(summary), changes)


def without_labels(namespace: str, lifetime: str, summary: Summary) -> Tally:
    changes = _changes(namespace, summary, {}, summary.labels, sign=-1)
    return Tally(namespace, lifetime, packed(summary._replace(labels={})), changes)


def packed(summary: Summary) -> bytes:
    charges = [[*key, *amount] for key, amount in summary.charges.items()]
    return _encode([summary.agent, summary.labels, charges, *summary[3:]]).encode()


def unpacked(stored: bytes) -> Summary:
    agent, labels, rows, milliseconds, size = json.loads(stored)
    charges = {(day, model): Amount(*amount) for day, model, *amount in rows}
    return Summary(agent, labels, charges, milliseconds, size)


def amount_of(counts: tuple[int, ...]) -> Amount:
    """The amount in a row of the totals, without its count of runs."""
    _, *used, estimated, unknown, unpriced, micro, pico = counts
    return Amount._make([0, *used, micro * MICRO + pico, estimated, unknown, unpriced])


def _changes(
    namespace: str, summary: Summary, earlier: Charges, labels: dict[str, str], sign: int
) -> tuple[tuple[UsageKey, tuple[int, ...]], ...]:
    """A run is counted in the row of its first cost."""
    changes, runs = [], int(not earlier)
    for (day, model), amount in summary.charges.items():
        if (old := earlier.get((day, model))) == amount:
            continue
        _, *used, money, estimated, unknown, unpriced = amount.minus(old) if old else amount
        counts = (runs, *used, estimated, unknown, unpriced, *divmod(money, MICRO))
        counts, runs = counts if sign == 1 else tuple(-each for each in counts), 0
        for label, value in labels.items():
            changes.append((UsageKey(label, day, namespace, summary.agent, model, value), counts))
    return tuple(changes)
