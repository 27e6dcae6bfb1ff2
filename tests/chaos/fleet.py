"""The workers of the chaos tests, the databases that they use, and what befalls them."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress

import apsw

from exagent import StillAlive
from tests.chaos import bank
from tests.support import until
from tests.support.proxy import wire_to
from tests.support.servers import Postgres

WORKERS = 4
KILLS_FOR_EACH_FAULT = 8
forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    [
        "tests.chaos.bank",
        "tests.chaos.spending",
        "openai.resources.chat",
        "exagent.journal.postgres",
    ]
)


class Fleet:
    """Two workers run each version of the code. One of each is on a machine of its own."""

    def __init__(self, folder, location, work=bank.work):
        self._work = work
        self.folder, self.location, self.frozen, self.ended = folder, location, {}, 0
        self.workers, self._lock = [None] * WORKERS, threading.Lock()
        for number in range(WORKERS):
            self._start(number)

    def kill(self, number):
        self.workers[number].kill()
        self.workers[number].join()
        self.frozen.pop(self.workers[number], None)
        self._start(number)

    def freeze(self, number, seconds):
        with suppress(ProcessLookupError):
            os.kill(self.workers[number].pid, signal.SIGSTOP)
            self.frozen[self.workers[number]] = time.monotonic() + seconds

    def tend(self):
        """Restart the workers that a poison run has killed, or that found the server down."""
        for number, worker in enumerate(self.workers):
            if not worker.is_alive():
                self.ended += 1
                self.kill(number)
            elif time.monotonic() > self.frozen.get(worker, float("inf")):
                os.kill(worker.pid, signal.SIGCONT)
                del self.frozen[worker]

    def bury(self, rt):
        """Declare dead the silent processes that the supervisor has ended. Gives how many."""
        silent, count = [each for each in rt.processes() if each.status == "silent"], 0
        with self._lock:
            living = [worker.pid for worker in self.workers]
        for process in silent:
            with suppress(StillAlive):
                count += process.pid not in living and bool(rt.declare_dead(process, by="init"))
        return count

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()

    def _start(self, number):
        temporary = tempfile.mkdtemp(dir=self.folder) if number > 1 else str(self.folder)
        worker = forks.Process(
            target=self._work, args=(self.folder, self.location, number % 2, temporary)
        )
        with self._lock:
            worker.start()
            self.workers[number] = worker


class SQLiteFile:
    faults = ("stall",)

    def __init__(self, folder):
        self.location = str(folder / "runs.db")

    def stall(self, dice):
        """Another program keeps the write lock for a while."""

        def hold(seconds):
            with closing(apsw.Connection(self.location)) as db, suppress(apsw.BusyError):
                db.set_busy_timeout(5000)
                db.execute("BEGIN IMMEDIATE")
                time.sleep(seconds)

        threading.Thread(target=hold, args=[dice.uniform(0.2, 1.5) * bank.LEASE]).start()

    def close(self):
        """The folder is the storm's."""


class Cluster:
    """A primary and a synchronous standby, behind one address."""

    faults = ("stall", "stall", "stall", "restart", "failover")

    def __init__(self, folder):
        self._stack = ExitStack()
        self.primary = self._stack.enter_context(Postgres())
        self.standby = self._stack.enter_context(Postgres(standby_of=self.primary))
        for server in (self.primary, self.standby):
            server.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
            server.sql("SELECT pg_reload_conf()")
        self.wire = self._stack.enter_context(wire_to(self.primary))
        self.location = self.primary.url(self.wire.port)

    def stall(self, dice):
        relays = list(self.wire.relays)
        for relay in dice.sample(relays, min(2, len(relays))):
            relay.is_stalled = True

    def restart(self, dice):
        dice.choice([self.primary.crash, self.primary.stop])()
        self.primary.start()

    def failover(self, dice):
        """The address leads to the standby for a while before that is promoted."""
        until(
            lambda: self.primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
        )
        self.primary.crash()
        self.wire.target = self.standby.port
        time.sleep(dice.uniform(0.2, 1))
        self.standby.promote()
        self.primary = self.standby
        self.standby = self._stack.enter_context(Postgres(standby_of=self.primary))

    def close(self):
        self._stack.close()


DATABASES = {"sqlite": SQLiteFile, "postgres": Cluster}


def wreck(fleet, database, kills, dice, counts, stop):
    faults = []
    while counts["SIGKILL"] < kills and not stop.is_set():
        time.sleep(dice.uniform(0.1, 0.6))
        fleet.tend()
        fleet.kill(dice.randrange(WORKERS))
        counts["SIGKILL"] += 1
        if counts["SIGKILL"] % KILLS_FOR_EACH_FAULT == 0:
            faults = faults or dice.sample(["SIGSTOP", *database.faults], len(database.faults) + 1)
            if (fault := faults.pop()) == "SIGSTOP":
                fleet.freeze(dice.randrange(WORKERS), dice.uniform(0.5, 3) * bank.LEASE)
            else:
                getattr(database, fault)(dice)
            counts[fault] += 1
