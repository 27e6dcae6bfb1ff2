"""The PostgreSQL store."""

from exagent.values.errors import DefinitionError

try:
    from exagent.journal.postgres.store import PostgresStore
except ImportError:
    raise DefinitionError(
        "PostgreSQL needs psycopg: install exagent with its extra `postgres`."
    ) from None

__all__ = ["PostgresStore"]
