"""Commits, the `Store` protocol, and the memory and SQLite stores."""

from exagent.journal.memory import MemoryStore
from exagent.journal.migration import fill_indexes
from exagent.journal.pubsub import MemoryPubSub, PubSub
from exagent.journal.sqlite import SQLiteStore
from exagent.journal.store import Store

__all__ = ["MemoryPubSub", "MemoryStore", "PubSub", "SQLiteStore", "Store", "fill_indexes"]
