"""What the migrations of all stores have in common.

A store of an earlier format is read as it is. Its first write, or `exagent migrate`, brings it to
the present format in one transaction, so a migration that is killed changes nothing. No commit is
ever rewritten.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

from exagent._native import FORMAT
from exagent.core import EMPTY, State
from exagent.journal import cas
from exagent.journal.indexes import entries_of
from exagent.journal.record import whole_state
from exagent.journal.store import PRUNED, Head, IndexEntry, Store, Tally, all_heads, usage_book_of
from exagent.journal.tallies import tally_of
from exagent.values.errors import CorruptJournal, MigrationNeeded, NewerFormat

logger = logging.getLogger("exagent")


def refuse_if_newer(where: object, format: int) -> None:
    if format > FORMAT:
        raise NewerFormat(f"{where} has format {format}; this exagent reads {FORMAT}. Upgrade it.")


def refuse_if_unindexed(where: object, format: int) -> None:
    if format < FORMAT:
        raise MigrationNeeded(f"{where} has format {format}, and no index. Run `exagent migrate`.")


def refuse_if_held(
    where: object, running: Iterable[Head], now: int, is_dead: Callable[[str], bool]
) -> None:
    """Raise if an older process drives a run, since it could not record what it has in flight."""
    if held := [head for head in running if cas.is_held(head, now, is_dead)]:
        seconds = math.ceil((max(head.lease_until for head in held) - now) / 1000)
        raise MigrationNeeded(
            f"{where} has an earlier format, and cannot be migrated while an older exagent is "
            f"driving runs, such as {held[0].key.id!r}. Stop the older processes and try again. If "
            f"they were killed, their leases end in {seconds} s."
        )


def derived(head: Head, commits: Sequence[bytes]) -> tuple[list[IndexEntry], Tally | None]:
    """A stored record's entries and its tally. A damaged one has none, and stops nothing."""
    try:
        state = whole_state(head, commits)
    except (CorruptJournal, NewerFormat) as error:  # Damage can look like a later format.
        logger.warning("This record is left out of the indexes: %s", error)
        return [], None
    tally = tally_of(head.key.namespace, EMPTY, state) if isinstance(state, State) else None
    return entries_of(head.key, state), tally


def fill_indexes(store: Store) -> None:
    """Give every record its entries and its tally. This migrates a store of your own."""
    for listed in all_heads(store, None):
        while (found := store.read(listed.key)) and found[0].listing.status != PRUNED:
            entries, tally = derived(*found)
            if tally and (book := usage_book_of(store)):
                book.retally([(None, tally)])
            if not entries or all(store.put_entries([(found[0], entries)])):
                break  # Otherwise the record has just changed, and is read again.
