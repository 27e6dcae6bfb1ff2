"""Opens the store that a path or a URL names."""

import os
import re
from pathlib import Path
from typing import TypeAlias
from urllib.parse import parse_qsl, unquote

from exagent.journal import MemoryStore, SQLiteStore, Store
from exagent.journal.sqlite.connection import checked_path
from exagent.values.errors import InvalidInput

Location: TypeAlias = str | os.PathLike[str]

IN_MEMORY = ":memory:"

POSTGRES = re.compile(r"(jdbc:)?(postgres(ql)?|postgis|pgsql|psql)(\+\w+)?:", re.I)
SQLITE = re.compile(
    r"(?:(?:jdbc:)?sqlite3?(?:\+\w+)?:(?:///?)?|(file):(?://(?=/))?)(.*)", re.I | re.S
)
PASTED = re.compile(r"""(?:(?:export +)?[A-Z_]+ *= *|psql +)?(["']?)(.*)\1""", re.S)
"""A URL may come with the quotes, the variable or the command that it was copied with."""
HARMLESS = ("check_same_thread", "timeout", "uri", "cache", "connection_limit", "foreign_keys")
"""Options of other SQLite clients, which do not change what is opened or how safely."""


def open_store(location: Location, *, create: bool = True) -> Store:
    if not isinstance(location, str):
        return SQLiteStore(location, create=create)
    place = path_or_url(location)
    if isinstance(place, Path):
        return SQLiteStore(place, create=create)
    if place == IN_MEMORY:
        return MemoryStore()
    from exagent.journal.postgres import PostgresStore

    return PostgresStore(place, create=create)


def path_or_url(location: str) -> Path | str:
    """The path of a SQLite file, or else `IN_MEMORY` or a URL for PostgreSQL.

    `sqlite:runs.db` and `sqlite:///runs.db` are relative paths, and `sqlite:////srv/runs.db` is
    absolute.
    """
    if os.path.isfile(location):
        return checked_path(location)
    path = location.removeprefix("\ufeff").strip()
    url = pasted[2] if (pasted := PASTED.fullmatch(path)) else path
    if POSTGRES.match(url):
        return url
    if found := SQLITE.fullmatch(url):
        path = _without_options(unquote(found[2]) if found[1] else found[2])
    elif scheme := re.match(r"([a-z][\w+:]*)://", url, re.I):
        raise InvalidInput(
            f"There is no store for {scheme[1]}: URLs. Give a path, sqlite: or postgresql:."
        )
    elif pasted and pasted[1]:
        path = url
    if not path:
        raise InvalidInput("The path of the database is empty.")
    return path if path == IN_MEMORY else checked_path(path)


def _without_options(rest: str) -> str:
    if os.path.isfile(os.path.expanduser(rest)):  # A file's own name may have a question mark.
        return rest
    path, _, query = rest.removeprefix("file:").partition("?")
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in HARMLESS and (name, value) not in (("mode", "rw"), ("mode", "rwc")):
            raise InvalidInput(f"The SQLite URL has the option {name!r}, which exagent lacks.")
    return path.strip()
