"""Reads a PostgreSQL URL as libpq, JDBC, Prisma, SQLAlchemy and others write it.

Any part of a malformed URL may be its password, so an error names a part and never quotes one.
"""

import re
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from exagent.values.errors import InvalidInput

SCHEMA_OPTIONS = ("schema", "currentschema")
OTHER_CLIENTS_OPTIONS = re.compile(
    r"pgbouncer|supa|connection_limit|pool_\w+|\w*statement_cache_\w+|prepare_?threshold|async_fallback"
)
"""These tune another client's pool or its prepared statements, and mean nothing here."""
RENAMED = {"applicationname": "application_name", "connecttimeout": "connect_timeout"}
SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
"""For `ssl=`. As in libpq, `true` requires TLS. Any other value is taken for an `sslmode`."""
MISPLACED_PASSWORD = re.compile(r"(password|pwd)\s*=", re.I)
MALFORMED = (
    "The PostgreSQL URL is malformed in {}. It is postgresql://user:password@host:port/database, "
    "with any of @ / ? : % & in the password written as %40 %2F %3F %3A %25 %26."
)


def read_url(url: str) -> tuple[dict[str, Any], str | None]:
    """Options for libpq, and the schema if the URL names one."""
    address, _, query = re.sub(r"^[\w+:]*?:(?=//)", "postgresql:", url.strip()).partition("?")
    values = (part.partition("=")[2] for part in query.split("&") if part[:9] != "password=")
    if any(map(MISPLACED_PASSWORD.search, [address.rpartition("@")[2], *values])):
        raise InvalidInput(MALFORMED.format("its options, which follow one ? and are joined by &"))
    options, schema = _address(address), None
    pairs = [part.partition("=") for part in query.split("&") if part]
    names = [name.lower() for name, _, _ in pairs]
    for name, equals, value in pairs:
        if name.lower() in SCHEMA_OPTIONS:
            schema = unquote(value)
        elif name == "ssl":
            mode = SSL_MODES.get(value.lower(), unquote(value))
            options |= {} if "sslmode" in names else {"sslmode": mode}
        elif not OTHER_CLIENTS_OPTIONS.fullmatch(name.lower()):
            known = RENAMED.get(name.lower(), name.lower())
            if option := _parsed(f"postgresql:///?{known}={value.replace('=', '%3D')}"):
                options |= option
            elif _parsed(f"postgresql:///?{known}=1"):
                raise InvalidInput(MALFORMED.format(f"the value of {name!r}"))
            elif not equals or "@" in query or "password" in names[: names.index(name.lower())]:
                raise InvalidInput(MALFORMED.format("its password, or else its options"))
            else:
                raise InvalidInput(f"The PostgreSQL URL has an option {name!r}, which libpq lacks.")
    return options, schema


def _address(address: str) -> dict[str, Any]:
    options, (credentials, _, place) = _parsed(address), address.rpartition("@")
    if not address.startswith("postgresql://"):
        raise InvalidInput(MALFORMED.format("its start"))
    if re.search("[@/]", credentials.removeprefix("postgresql://")):
        raise InvalidInput(MALFORMED.format("its user or password"))
    if options is None:
        is_place = _parsed(f"postgresql://{place}") is None
        raise InvalidInput(MALFORMED.format("its host or database" if is_place else "its password"))
    if not re.fullmatch(r"[\d,]*", options.get("port", "")):
        raise InvalidInput(MALFORMED.format("its port, which is no number"))
    return options


def _parsed(url: str) -> dict[str, Any] | None:
    try:
        return conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        return None
