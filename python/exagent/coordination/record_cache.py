"""Keeps this process's copies of conversations and sessions."""

import threading
from collections import OrderedDict
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from exagent.coordination.turn_runs import TurnRecord
from exagent.journal.store import Key
from exagent.runtime.engine import Engine

H = TypeVar("H", bound=TurnRecord[Any])

KEPT = 1000
"""How many records stay in the cache while nothing uses them."""


class RecordCache:
    """Keeps one handle for each record that is in use, or was lately."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._handles: WeakValueDictionary[tuple[type, Key], Any] = WeakValueDictionary()
        self._recent: OrderedDict[tuple[type, Key], object] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, cls: type[H], key: Key) -> H:
        with self._lock:
            handle: H = self._handles.get((cls, key)) or cls(self._engine, key)
            self._handles[cls, key] = self._recent[cls, key] = handle
            self._recent.move_to_end((cls, key))
            if len(self._recent) > KEPT:
                self._recent.popitem(last=False)
            return handle
