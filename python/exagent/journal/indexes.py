"""The indexes that are derived from journals. They all share the store's one table of entries.

A key begins with the name of its index and the namespace, so each index of each namespace is one
range of keys. To add an index, give it entries here and have the format's migration fill it. No
store need change.
"""

from exagent._native import canonical
from exagent.core import State, WaitReason
from exagent.journal.kinds import AnyState
from exagent.journal.store import EntryQuery, IndexEntry, Key

STOPPED = "stopped"
"""The runs that wait for somebody or have failed, oldest first, each with its id and the cause."""

INDEXED_STATUSES = (*dict.fromkeys(each.status for each in WaitReason), "failed")
"""Only records with these statuses have entries, so a migration folds no others."""


def entries_of(key: Key, state: AnyState) -> list[IndexEntry]:
    """All the entries that a record has in this state, in order."""
    if not (isinstance(state, State) and state.status in INDEXED_STATUSES):
        return []
    value = {"id": key.id, "status": state.status, "reason": state.reason, "detail": state.detail}
    return [IndexEntry(_prefix(STOPPED, key.namespace) + state.lifetime, canonical(value))]


def changed_entries(key: Key, before: AnyState, after: AnyState) -> tuple[IndexEntry, ...]:
    if before.status not in INDEXED_STATUSES and after.status not in INDEXED_STATUSES:
        return ()
    old, new = dict(entries_of(key, before)), dict(entries_of(key, after))
    changed = (each for each in sorted(old | new) if old.get(each) != new.get(each))
    return tuple(IndexEntry(each, new.get(each)) for each in changed)


def range_of(index: str, namespace: str) -> EntryQuery:
    """The query for all the entries of one index in one namespace."""
    prefix = _prefix(index, namespace)
    return EntryQuery(after=prefix, before=prefix + EntryQuery().before)


def _prefix(index: str, namespace: str) -> str:
    return f"{index}\n{namespace}\n"  # No namespace has a line break in it.
