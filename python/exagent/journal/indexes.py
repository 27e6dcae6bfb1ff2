"""The indexes that are derived from journals. They all share the store's one table of entries.

A key begins with the name of its index and the namespace, so each index of each namespace is one
range of keys. The rest is its place there, which `attention` gives as an item's id. To add an
index, give it entries here and have the format's migration fill it. No store need change.
"""

from collections.abc import Iterable, Iterator

from exagent._native import canonical
from exagent.core import State, WaitReason
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.rules.limits import MAX_CRASHES
from exagent.journal.kinds import AnyState
from exagent.journal.store import EntryQuery, IndexEntry, Key
from exagent.values.normalise import text_of
from exagent.values.text import clip

STOPPED = "stopped"
"""The runs that wait for something other than a request, oldest first."""
FAILED = "failed"
"""The runs that have failed and were not cancelled since, in the order in which they failed."""
STARVED = "starved"
"""The runs that an account has stopped. The account's name stands in the namespace's place."""
LABELLED = "labelled"
"""The runs that have each label, newest first: all of them, and those of each status."""
QUEUED = "queued"
"""For a conversation that has an open turn: the latest messages that wait behind it."""
UNTOLD = "untold"
"""The requests and stops that `on_attention` has yet to hear of. Whoever tells it removes them."""
UNMOVED = "unmoved"
"""Workers' notes on records that they have taken in vain."""
SNAPSHOT = "snapshot"
NOT_DERIVED = (UNTOLD, UNMOVED, SNAPSHOT)
"""The indexes that do not follow from a record's present state."""

ALL, UNSETTLED = "all", "unsettled "
"""Among the runs of a label, the group of them all, and how the groups begin that may need a
person."""
MOST_QUEUED, QUEUED_BYTES = 20, 1000

_STOPS = ("uncertain", "needs_human", "exhausted", "failed")
_WITH_A_REQUEST = {each.reason for each in WaitReason if each.request}
_BACKWARDS = str.maketrans("0123456789abcdef", "fedcba9876543210")


def entries_of(key: Key, state: AnyState) -> list[IndexEntry]:
    """All the entries that follow from this state of a record, in order."""
    if isinstance(state, State):
        return sorted([*_of_stop(key, state), *_of_labels(key, state)])
    return [*_of_queue(key, state)] if isinstance(state, ConversationState) else []


def changed_entries(key: Key, before: AnyState, after: AnyState) -> tuple[IndexEntry, ...]:
    if isinstance(before, State) and isinstance(after, State):
        if not (after.labels or _may_be_listed(before) or _may_be_listed(after)):
            return ()
        old = dict([*entries_of(key, before), *_of_untold_stop(key, before)])
        new = dict([*entries_of(key, after), *_of_untold_stop(key, after)])
    else:
        old, new = dict(entries_of(key, before)), dict(entries_of(key, after))
    changed = (each for each in sorted(old | new) if old.get(each) != new.get(each))
    return tuple(IndexEntry(each, new.get(each)) for each in changed)


def untold(key: Key, new: Iterable[str], over: Iterable[str] = ()) -> tuple[IndexEntry, ...]:
    """The changes for these items of `attention`, which have just begun or ended."""
    value = canonical({"id": key.id})
    changes = (*((place, value) for place in new), *((place, None) for place in over))
    return tuple(IndexEntry(key_in(UNTOLD, key.namespace, at), value) for at, value in changes)


def label_place(label: str, value: str, group: str, lifetime: str = "") -> str:
    return f"{label}\t{value}\t{group}\t{backwards(lifetime)}"  # No name has a tab.


def backwards(lifetime: str) -> str:
    """Text that puts the newest first."""
    return lifetime.translate(_BACKWARDS)


def group_of(status: str) -> str:
    """Most runs succeed, so those need no group of their own."""
    return {"succeeded": ALL, "cancelled": status}.get(status, UNSETTLED + status)


def _may_be_listed(state: State) -> bool:
    return state.last_stop is not None and state.last_stop[1].status in _STOPS


def _of_stop(key: Key, state: State) -> Iterator[IndexEntry]:
    if state.status not in _STOPS or (state.sealed and state.sealed.by):
        return
    is_looping, account = state.crashes >= MAX_CRASHES, None
    if state.reason == WaitReason.ACCOUNT.reason:
        accounts = sorted({declined.account for declined, _ in state.declined.values()})
        account = next((each for each in accounts if repr(each) in state.detail), None)
        for each in accounts:
            yield IndexEntry(key_in(STARVED, each, state.lifetime), canonical([*key]))
    if state.status == "failed":
        index, place = FAILED, f"{FAILED}-{state.stopped_ms:012x}-{state.lifetime}"
    elif state.reason in _WITH_A_REQUEST and state.pending and not is_looping:
        return
    else:
        index, place = STOPPED, f"{state.lifetime}-{STOPPED}"
    value = {
        "id": key.id,
        "status": state.status,
        "reason": state.reason,
        "detail": state.detail,
        "account": account,
        "is_looping": is_looping,
        "since": state.stopped_ms,
        "may_retry": state.may_retry,
        "deadline": state.deadline,
    }
    yield IndexEntry(key_in(index, key.namespace, place), canonical(value))


def _of_untold_stop(key: Key, state: State) -> tuple[IndexEntry, ...]:
    """The entry stays while a worker tries the run again, and comes back to the same stop."""
    if state.last_stop is None or (state.sealed and state.sealed.by):
        return ()
    decision, stop = state.last_stop
    if stop.status not in _STOPS or (stop.reason in _WITH_A_REQUEST and not stop.is_looping):
        return ()
    return untold(key, [f"{state.lifetime}-{STOPPED}-{decision}"])


def _of_labels(key: Key, state: State) -> Iterator[IndexEntry]:
    if not state.labels:
        return
    groups = {ALL, group_of(state.status)}
    if state.pending and state.status in ("succeeded", "cancelled"):
        groups.add(UNSETTLED)
    about = canonical({"id": key.id, "agent": state.root.name, "labels": state.labels})
    for label, value in state.labels.items():
        for group in groups:
            place = label_place(label, value, group, state.lifetime)
            yield IndexEntry(key_in(LABELLED, key.namespace, place), about)


def _of_queue(key: Key, state: ConversationState) -> Iterator[IndexEntry]:
    if state.run and state.queue:
        latest = state.queue[-MOST_QUEUED:]
        shown = [[it.id, clip(text_of(it.content), QUEUED_BYTES), it.steers] for it in latest]
        yield IndexEntry(key_in(QUEUED, key.namespace, state.lifetime), canonical(shown))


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
