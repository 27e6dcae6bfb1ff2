"""A PubSub between processes, on LISTEN and NOTIFY. What cannot be delivered is dropped."""

import time
from contextlib import suppress

import psycopg

from exagent.journal.batching import BatchingPubSub
from exagent.journal.postgres.pool import Pool
from exagent.values.errors import ExAgentError

PROBE_SECONDS = 30
"""LISTEN is sent again this often, which finds out a connection that has fallen silent."""
CHANNEL = "SELECT channel::text FROM $.exagent_format ORDER BY format DESC LIMIT 1"
"""Any role may listen on a channel that it can name, so the name is as private as the tables."""
NOTIFY = f"""
SELECT count(pg_notify(({CHANNEL}), payload)), set_config('synchronous_commit', 'off', true)
FROM unnest(%s::text[]) AS payload
"""


class PostgresPubSub(BatchingPubSub):
    """Reaches every process that uses the schema, unless that connects through a pooler."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    def _transmit(self, payloads: list[str]) -> None:
        with suppress(ExAgentError):
            self._pool.rows(NOTIFY, (payloads,))

    def _listen(self) -> None:
        while not self._closed.is_set():
            with suppress(psycopg.Error), self._pool.connect() as db:
                # A pooler makes up the process id that it reports. A LISTEN would stay behind in
                # its connection to the server, and other clients would get the notifications.
                if db.execute("SELECT pg_backend_pid()").fetchall() != [(db.info.backend_pid,)]:
                    return
                ((channel,),) = db.execute(self._pool.in_schema(CHANNEL))
                while not self._closed.is_set():
                    db.execute(f'LISTEN "{channel}"'.encode())
                    probe_at = time.monotonic() + PROBE_SECONDS
                    while not self._closed.is_set() and time.monotonic() < probe_at:
                        for notification in db.notifies(timeout=0.2):
                            self._hear(notification.payload)
            self._closed.wait(1)
