"""Commits, the `Store` protocol, and the memory and SQLite stores."""

from exagent.journal.memory import MemoryStore
from exagent.journal.sqlite import SQLiteStore
from exagent.journal.store import Store

__all__ = ["MemoryStore", "SQLiteStore", "Store"]
