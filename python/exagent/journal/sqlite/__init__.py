"""The SQLite store."""

from exagent.journal.sqlite.store import SQLiteStore

__all__ = ["SQLiteStore"]
