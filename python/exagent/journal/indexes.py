"""The indexes that are derived from journals. They all share the store's one table of entries.

A key begins with the name of its index and the namespace, so each index of each namespace is one
range of keys. The rest is its place there, which `attention` gives as an item's id. To add an
index, give it entries here and have the format's migration fill it. No store need change.
"""

from exagent._native import canonical
from exagent.core import State, WaitReason
from exagent.core.rules.limits import MAX_CRASHES
from exagent.journal.kinds import AnyState
from exagent.journal.store import EntryQuery, IndexEntry, Key

STOPPED = "stopped"
"""The runs that wait for something other than a request, oldest first."""
FAILED = "failed"
"""The runs that have failed and were not cancelled since, in the order in which they failed."""
UNMOVED = "unmoved"
"""Workers' notes on records that they have taken in vain. These alone follow from no journal."""

INDEXED_STATUSES = ("uncertain", "needs_human", "exhausted", "failed")
"""Only records with these statuses have entries, so a migration folds no others."""
_WITH_A_REQUEST = {each.reason for each in WaitReason if each.request}


def entries_of(key: Key, state: AnyState) -> list[IndexEntry]:
    """All the entries that a record has in this state, in order."""
    if not (isinstance(state, State) and state.status in INDEXED_STATUSES):
        return []
    is_looping = state.crashes >= MAX_CRASHES
    if state.status != "failed":
        if state.reason in _WITH_A_REQUEST and state.pending and not is_looping:
            return []
        entry_key = key_in(STOPPED, key.namespace, f"{state.lifetime}-{STOPPED}")
    elif state.sealed and state.sealed.by:
        return []
    else:
        entry_key = key_in(
            FAILED, key.namespace, f"{FAILED}-{state.stopped_ms:012x}-{state.lifetime}"
        )
    value = {
        "id": key.id,
        "status": state.status,
        "reason": state.reason,
        "detail": state.detail,
        "is_looping": is_looping,
        "since": state.stopped_ms,
        "may_retry": state.may_retry,
        "deadline": state.deadline,
    }
    return [IndexEntry(entry_key, canonical(value))]


def changed_entries(key: Key, before: AnyState, after: AnyState) -> tuple[IndexEntry, ...]:
    if before.status not in INDEXED_STATUSES and after.status not in INDEXED_STATUSES:
        return ()
    old, new = dict(entries_of(key, before)), dict(entries_of(key, after))
    changed = (each for each in sorted(old | new) if old.get(each) != new.get(each))
    return tuple(IndexEntry(each, new.get(each)) for each in changed)


def range_of(index: str, namespace: str, after: str = "") -> EntryQuery:
    """The query for the entries of one index in one namespace."""
    return EntryQuery(
        key_in(index, namespace, after), key_in(index, namespace, EntryQuery().before)
    )


def key_in(index: str, namespace: str, place: str) -> str:
    return f"{index}\n{namespace}\n{place}"  # No namespace has a line break in it.


def index_and_place(entry: IndexEntry) -> tuple[str, str]:
    index, _, place = entry.key.split("\n", 2)
    return index, place
