"""Shares a worker's free places among the namespaces that have work."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable

from exagent.journal.store import Head, Key, Store, WorkQuery, searches_of
from exagent.values.errors import StoreUnavailable


class Rota:
    """Each place goes to the namespace that has fewest, or else to the one that waited longest."""

    def __init__(
        self, store: Store, query: WorkQuery, namespaces: tuple[str, ...] | None, most: int
    ) -> None:
        """None stands for all namespaces. One of them may have `most` places at once."""
        self._store, self.query, self.namespaces, self._most = store, query, namespaces, most
        self.only = namespaces[0] if namespaces and len(namespaces) == 1 else None
        self._searches = None if self.only else searches_of(store)
        self._served: dict[str, int] = {}
        """For each namespace: the number of the round in which it was last given a place."""
        self._round = 0

    def take(
        self, free: int, driven: list[Key], paused: Iterable[Key], *, ignores_holds: bool
    ) -> list[Head]:
        """This blocks. While nothing is due, it asks the store one question."""
        query, skip = self.query._replace(ignores_holds=ignores_holds), defaultdict(list)
        for key in (*driven, *paused):
            skip[key.namespace].append(key.id)
        busy, due, heads = Counter(key.namespace for key in driven), self._due(query), list[Head]()
        self._round += 1
        while shares := self._shares(due, busy, free - len(heads)):
            for namespace, share in shares.items():
                asked = query._replace(namespace=namespace, limit=share, skip=(*skip[namespace],))
                try:
                    found = self._store.take(asked)
                except StoreUnavailable:
                    if heads:  # They are held for this worker, which must not drop them.
                        return heads
                    raise
                heads += found
                skip[namespace] += (head.key.id for head in found)
                busy[namespace], self._served[namespace] = busy[namespace] + len(found), self._round
                if len(found) < share:
                    due.remove(namespace)
        return heads

    def _due(self, query: WorkQuery) -> set[str]:
        if self._searches is None:
            return {*(self.namespaces or ())}
        due = {*self._searches.due_namespaces(query)}
        return due if self.namespaces is None else due.intersection(self.namespaces)

    def _shares(self, due: set[str], busy: Counter[str], free: int) -> Counter[str]:
        line = sorted((busy[each], self._served.get(each, 0), each) for each in due)
        shares = Counter[str]()
        while free and line and line[0][0] < self._most:
            count, served, namespace = line[0]
            heapq.heapreplace(line, (count + 1, served, namespace))
            shares[namespace], free = shares[namespace] + 1, free - 1
        return shares
