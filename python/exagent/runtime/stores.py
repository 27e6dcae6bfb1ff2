"""Opens the store that a path or a URL names."""

import os
import re
from typing import TypeAlias

from exagent.journal import MemoryStore, SQLiteStore, Store
from exagent.values.errors import InvalidInput

Location: TypeAlias = str | os.PathLike[str] | None


def open_store(location: Location, *, create: bool = True) -> Store:
    """`sqlite:runs.db` and `sqlite:///runs.db` are relative; `sqlite:////srv/runs.db` is not."""
    if location is None:
        return MemoryStore()
    if isinstance(location, str):
        if re.match(r"\s*postgres(ql)?(\+\w+)?:", location, re.I):
            from exagent.journal.postgres import PostgresStore

            return PostgresStore(location, create=create)
        if re.search(r"\b(dbname|password)\s*=", location):
            raise InvalidInput(
                "Give PostgreSQL as a URL: postgresql://user:password@host/database."
            )
        if url := re.fullmatch(r"sqlite:(?:///?)?(.*)", location.strip(), re.I | re.S):
            location = url[1]
        elif url := re.match(r"([a-z][a-z0-9+]*)://", location.strip(), re.I):
            raise InvalidInput(
                f"There is no store for {url[1]}: URLs. Give a path, sqlite: or postgresql:."
            )
        location = location.strip()
        if location == ":memory:":
            return MemoryStore()
        if not location:
            raise InvalidInput("The path of the database is empty.")
    return SQLiteStore(location, create=create)
