"""Fresh copies of the databases that earlier releases stored."""

import secrets
import shutil
import subprocess

from tests.release.shop import HERE, SCHEMA


def sqlite_copy(format, folder):
    return str(shutil.copy(HERE / f"format-{format}.sqlite3", folder / "runs.db"))


def postgres_copy(format, server):
    """Returns the name of the new schema."""
    schema, dump = f"s{secrets.token_hex(6)}", (HERE / f"format-{format}.sql").read_text()
    for spelling in (f'"{SCHEMA}".', f"{SCHEMA}.", f"SCHEMA {SCHEMA}"):
        dump = dump.replace(spelling, spelling.replace(SCHEMA, schema))
    command = [server.programs / "psql", "-qXv", "ON_ERROR_STOP=1", server.address]
    subprocess.run(command, input=dump.encode(), check=True, capture_output=True)
    return schema
