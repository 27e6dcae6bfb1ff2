"""A store that fails on cue."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from exagent.journal.store import Append, Reply, Store
from exagent.values.errors import StoreError, StoreUnavailable

Fault: TypeAlias = Literal["lost_request", "lost_ack", "crash_before", "crash_after"]


class InjectedFault(StoreError):
    """A failure that was asked for."""


class SimulatedLoss(InjectedFault, StoreUnavailable):
    """A request or its acknowledgement counts as lost."""


class SimulatedCrash(InjectedFault):
    """The process that used this store counts as dead."""


class FaultyStore:
    """One process's view of `store`. `faults` says what befalls its 1st, 2nd, ... commit.

    After a crash nothing more gets through. Once the runtime has closed, and its tools have
    returned, others find the process dead.
    """

    def __init__(self, store: Store, faults: Mapping[int, Fault]) -> None:
        self._store, self._faults = store, dict(faults)
        self._seen: set[bytes] = set()
        self._lock = threading.Lock()
        self.blocking, self.pubsub = store.blocking, store.pubsub
        self.injected: list[Fault] = []
        self.crashed = False
        self.has_left = threading.Event()

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        with self._lock:
            self._check_alive()
            self._seen.update(append.commit[-32:] for append in appends)
            due = min((n for n in self._faults if n <= len(self._seen)), default=None)
            fault = None if due is None else self._faults.pop(due)
            if fault is None:
                return self._store.append(appends)
            self.injected.append(fault)
            if fault in ("lost_ack", "crash_after"):
                self._store.append(appends)
            self.crashed = fault in ("crash_before", "crash_after")
            self._check_alive()
            raise SimulatedLoss(f"Injected fault: {fault}.")

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        self._store.leave(process, cleanly=cleanly and not self.crashed)
        self.has_left.set()

    def close(self) -> None:
        """The inner store stays open, for the next process."""

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._check_alive()
            return method(*args, **kwargs)

        return call

    def _check_alive(self) -> None:
        if self.crashed:
            raise SimulatedCrash("Injected fault: this process has crashed.")
