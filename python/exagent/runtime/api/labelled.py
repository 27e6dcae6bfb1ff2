"""Finds runs by their labels, from the index alone. All of this blocks."""

import json
from collections.abc import Iterator
from heapq import merge
from itertools import groupby, islice, takewhile

from exagent.journal.indexes import (
    ALL,
    LABELLED,
    UNSETTLED,
    backwards,
    group_of,
    key_in,
    label_place,
)
from exagent.journal.store import AgeQuery, EntryQuery, Head, IndexEntry, Key, Store

PAGE = 200
END = EntryQuery().before


def runs_with(store: Store, query: AgeQuery, labels: dict[str, str]) -> list[Head]:
    """What `runs_by_age` would give, of the runs that have all these labels."""
    namespace = query.namespace
    groups = {group_of(each) for each in query.statuses}
    label = _rarest(store, namespace, labels)
    ranges = (
        _entries(
            store,
            namespace,
            label_place(label, labels[label], group, query.before),
            label_place(label, labels[label], group),
        )
        for group in ([ALL] if ALL in groups else groups)
    )
    # A run that is changing its status may be in two of the groups.
    entries: Iterator[IndexEntry]
    entries = (next(same) for _, same in groupby(merge(*ranges, key=_age), key=_age))
    oldest = backwards(query.first)
    entries = takewhile(lambda entry: _age(entry) <= oldest, entries)
    ids, found = _ids(entries, labels, query.name), list[Head]()
    while len(found) < (query.limit or 2**62):
        if not (page := [Key(namespace, id) for id in islice(ids, min(query.limit or PAGE, PAGE))]):
            break
        heads = filter(None, store.heads(page))
        found += (it for it in heads if it.listing.status in query.statuses)
    return found[: query.limit]


def unsettled_with(store: Store, namespace: str, labels: dict[str, str]) -> set[str]:
    """The ids of the runs with these labels that may need a person."""
    label = _rarest(store, namespace, labels)
    start = label_place(label, labels[label], UNSETTLED).removesuffix("\t")
    return {*_ids(_entries(store, namespace, start, start), labels, None)}


def _rarest(store: Store, namespace: str, labels: dict[str, str]) -> str:
    """The label whose first page of runs goes back furthest."""

    def reach(label: str) -> str:
        start = label_place(label, labels[label], ALL)
        page = [*islice(_entries(store, namespace, start, start), PAGE)]
        return _age(page[-1]) if len(page) == PAGE else END

    return max(labels, key=reach) if len(labels) > 1 else next(iter(labels))


def _entries(store: Store, namespace: str, after: str, prefix: str) -> Iterator[IndexEntry]:
    first, last = key_in(LABELLED, namespace, after), key_in(LABELLED, namespace, prefix + END)
    while page := store.entries(EntryQuery(first, last, limit=PAGE)):
        yield from page
        if len(page) < PAGE:
            return
        first = page[-1].key


def _ids(entries: Iterator[IndexEntry], labels: dict[str, str], agent: str | None) -> Iterator[str]:
    for entry in entries:
        run = json.loads(entry.value or b"")
        if labels.items() <= run["labels"].items() and agent in (None, run["agent"]):
            yield run["id"]


def _age(entry: IndexEntry) -> str:
    return entry.key.rpartition("\t")[2]
