"""Real servers on loopback, each in a folder of its own."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support import free_port, is_listening, require, until

PASSWORD = "hunter2-of-postgres"
# Neither PostgreSQL nor PgBouncer will run as root.
OWNER = {"user": "nobody"} if os.geteuid() == 0 else {}


class Server:
    def __init__(self):
        self.folder, self.port, self.process = (
            Path(tempfile.mkdtemp(prefix="exagent-")),
            free_port(),
            None,
        )
        if OWNER:
            shutil.chown(self.folder, **OWNER)

    def spawn(self, *command, **options):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, **options
            )

        def is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return self.answers()

        until(is_up)

    def answers(self):
        return is_listening(self.port)

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    def __init__(self, standby_of=None):
        self.programs = Path(require("initdb")).resolve().parent
        super().__init__()
        self.address = f"postgresql://exagent:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(PASSWORD)
        options = ["-U", "exagent", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-sync"]
        command = [self.programs / "initdb", "-D", "data", *options]
        if standby_of:
            options = ["-R", "-N", "-c", "fast", "-d", standby_of.address]
            command = [self.programs / "pg_basebackup", "-D", "data", *options]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **OWNER)

    def start(self):
        options = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-N", "200"]
        self.spawn(self.programs / "postgres", "-D", "data", *options, **OWNER)

    def crash(self):
        """With no checkpoint, so that it starts again with recovery."""
        self.stop(signal.SIGQUIT)

    def promote(self):
        self.sql("SELECT pg_promote()")

    def answers(self):
        try:
            return self.sql("SELECT 1")
        except psycopg.OperationalError:
            return False

    def url(self, port=None):
        """Of a schema that does not exist yet."""
        address = self.address.replace(f":{self.port}/", f":{port or self.port}/")
        return f"{address}?schema=s{secrets.token_hex(6)}"

    def sql(self, statement, values=None):
        with psycopg.connect(self.address, autocommit=True) as db:
            cursor = db.execute(statement, values)
            return cursor.fetchall() if cursor.description else None


class PgBouncer(Server):
    """In transaction mode, with far fewer connections than it has clients."""

    def __init__(self, postgres):
        self.program = require("pgbouncer")
        super().__init__()
        (self.folder / "users").write_text(f'"exagent" "{PASSWORD}"\n')
        (self.folder / "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )

    def start(self):
        self.spawn(self.program, "ini", **OWNER)

    def stop(self):
        super().stop(signal.SIGKILL)


class Temporal(Server):
    def __init__(self):
        self.program = require("temporal")
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.environment = os.environ | {"HOME": str(self.folder)}

    def start(self):
        options = [
            "--headless",
            "--ip",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--log-level",
            "error",
        ]
        self.spawn(self.program, "server", "start-dev", *options, env=self.environment)

    def answers(self):
        """It listens for a moment at first, only to see whether the port is free."""
        command = [self.program, "operator", "cluster", "health", "--address", self.address]
        return super().answers() and not (
            subprocess.run(command, capture_output=True, env=self.environment).returncode
        )
