"""A database's URL works as other clients write it, or the error names the part that is wrong."""

import os
import traceback
from pathlib import Path

import pytest

from exagent import InvalidInput, Runtime
from exagent.journal.postgres.url import read_url


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "location",
    [
        "sqlite+aiosqlite:///./runs.db",
        "sqlite:///runs.db?check_same_thread=False&timeout=20",
        "sqlite:///file:runs.db?mode=rwc&uri=true",
        "sqlite3:runs.db",
        "jdbc:sqlite:runs.db",
        "file:./runs.db?connection_limit=1",
        "file://{cwd}/runs.db",
        '\ufeffDATABASE_URL="sqlite:///runs.db"\r\n',
        "'runs.db'",
    ],
)
def test_sqlite(location):
    Runtime(location.format(cwd=os.getcwd())).close()
    assert os.listdir() == ["runs.db"]


@pytest.mark.parametrize(("scheme", "name"), [("sqlite:///", "a.db?timeout=9"), ("", "file:a.db")])
def test_a_database_that_has_such_a_name_is_still_the_one_that_is_opened(scheme, name):
    with Runtime(Path(name)) as rt:
        rt.call(os.getcwd, id="r")
    with Runtime(scheme + name) as rt:
        assert rt.get("r").status == "succeeded"


@pytest.mark.parametrize(
    "spelling",
    [
        "jdbc:{}",
        "{}&pgbouncer=true&connection_limit=1&prepared_statement_cache_size=0&ssl=false",
        "{}&ApplicationName=shop&options=-c%20search_path=other",
        "psql '{}'",
        'export DATABASE_URL="{}"',
    ],
)
def test_postgres(postgres, spelling):
    url = postgres.url()
    with Runtime(spelling.format(url)) as writer, Runtime(url) as reader:
        writer.call(os.getcwd, id="r")
        assert reader.get("r").status == "succeeded"


def test_other_clients_options_keep_their_meaning():
    url = "postgresql+asyncpg://h/db?user=me@corp&password=p%26w&ssl=require&currentSchema=app"
    options = {"host": "h", "dbname": "db", "user": "me@corp", "password": "p&w"}
    assert read_url(url) == (options | {"sslmode": "require"}, "app")
    assert read_url("postgres://h?application_name=me@web")[0]["application_name"] == "me@web"
    assert read_url("postgres://h?sslmode=verify-full&ssl=true")[0]["sslmode"] == "verify-full"


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("postgresql://u:hunter2@127.0.0.1:1/db?sslmod=require", "option 'sslmod'"),
        ("postgresql://u:hunter2@127.0.0.1:port/db", "its port"),
        ("postgresql://u:hunter2@[::1/db", "its host"),
        ("postgresql://u:hunter2%@127.0.0.1:1/db", "its password"),
        ("postgresql://u:a@hunter2@127.0.0.1:1/db", "user or password"),
        ("postgresql://u:1/hunter2@127.0.0.1:1/db", "user or password"),
        ("postgresql://u:1?hunter2=x@127.0.0.1:1/db", "its password"),
        ("postgresql://127.0.0.1:1/db?password=a&hunter2", "its options"),
        ("postgresql:/u:hunter2@127.0.0.1:1/db", "its start"),
        ("postgresql//u:hunter2@127.0.0.1:1/db", "server's address"),
        (Path("postgresql://u:hunter2@127.0.0.1:1/db"), "in a str"),
        ("u:hunter2@127.0.0.1", "server's address"),
        ("Host=127.0.0.1;Username=u;Password=hunter2", "as a URL"),
        ("mysql+py_mysql://u:hunter2@127.0.0.1:1/db", "no store for mysql"),
        ("sqlite+pysqlcipher://:hunter2@/runs.db", "server's address"),
        ("sqlite:///runs.db?mode=ro", "option 'mode'"),
        ("sqlite:///runs.db?key=hunter2", "option 'key'"),
        ("jdbc:postgresql://127.0.0.1:1/db;user=u;password=hunter2", "joined by &"),
        ("postgresql://127.0.0.1:1/db?sslmode=require;password=hunter2", "joined by &"),
        ("postgresql://127.0.0.1:1/db?schema=a?password=hunter2", "joined by &"),
        ("PGPASSWORD=hunter2 psql -h 127.0.0.1 db", "server's address"),
        ("127.0.0.1:5432:db:u:hunter2", "server's address"),
        ('{"user": "u", "password": "hunter2"}', "server's address"),
        ("${DATABASE_URL}", "not its value"),
    ],
)
def test_an_error_names_the_part_and_never_the_password(location, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        Runtime(location)
    shown = "".join(traceback.format_exception(raised.value))
    assert ("hunter2" in shown, os.listdir()) == (False, [])
