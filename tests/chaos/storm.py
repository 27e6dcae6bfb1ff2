"""Four workers on PostgreSQL, under SIGKILL, SIGSTOP and restarts of the server.

Usage: python -m tests.chaos.storm RUNS [SEED]
"""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from exagent import NOT_DONE, AlreadyDecided, Done, MayStillLand, Runtime, StoreUnavailable
from tests.chaos import bank
from tests.support import ROOT, until
from tests.support.servers import Postgres

WORKERS = 4
LEASE = 2


class Fleet:
    def __init__(self, folder, url):
        self.folder, self.url, self.started, self.frozen = folder, url, {}, {}
        self.workers = [self._start() for _ in range(WORKERS)]

    def exagent(self, *arguments, **options):
        environment = os.environ | {"EXAGENT_DB": self.url, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "exagent", *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=environment, **options)

    def kill(self, number):
        worker = self.workers[number]
        worker.kill()
        worker.wait()
        self.frozen.pop(worker, None)
        self.workers[number] = self._start()
        del self.started[worker]

    def freeze(self, number, seconds):
        self.workers[number].send_signal(signal.SIGSTOP)
        self.frozen[self.workers[number]] = time.monotonic() + seconds

    def tend(self):
        """As a supervisor would. A worker that starts while the server is down exits."""
        for worker, until_then in list(self.frozen.items()):
            if time.monotonic() > until_then:
                worker.send_signal(signal.SIGCONT)
                del self.frozen[worker]
        for number, worker in enumerate(self.workers):
            if worker.poll() is not None:
                self.kill(number)

    def outlived(self, request):
        """Whether every process that could have made the attempt is dead."""
        return min(self.started.copy().values()) > request.created_at.timestamp()

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()

    def _start(self):
        started = time.time()
        with open(self.folder / "workers.log", "a") as log:
            options = ["--lease", str(LEASE), "--concurrency", "10"]
            worker = self.exagent("worker", "tests.chaos.bank:agent", *options, stderr=log)
        self.started[worker] = started
        return worker


def is_left_waiting(run_id):
    return run_id.endswith("07")


def operate(rt, fleet, counts):
    """An honest operator, who forces nothing that could still land."""
    for request in rt.pending():
        with suppress(AlreadyDecided, MayStillLand):
            if request.kind == "approval":
                if not is_left_waiting(request.run_id):
                    rt.approve(request.id, by="ops")
                continue
            force = fleet.outlived(request)
            has_landed = f"{request.run_id}/{request.args['leg']}" in bank.ledger(fleet.folder)
            rt.resolve(request.id, Done("sent") if has_landed else NOT_DONE, by="ops", force=force)
            counts["resolved as done" if has_landed else "resolved as not done"] += 1


def wreck(fleet, postgres, dice, calm, counts):
    faults = ["SIGKILL"] * 3 + ["SIGSTOP"] * 2 + ["restart"]
    while not calm.is_set():
        for fault in dice.sample(faults, len(faults)):
            time.sleep(dice.uniform(0.5, 2))
            fleet.tend()
            if fault == "SIGKILL":
                fleet.kill(dice.randrange(WORKERS))
            elif fault == "SIGSTOP":
                fleet.freeze(dice.randrange(WORKERS), dice.uniform(0.5, 3) * LEASE)
            else:
                dice.choice([postgres.crash, postgres.stop])()
                postgres.start()
            counts[fault] += 1


def storm(runs, seed):
    ids, counts, calm = [f"run{n:05}" for n in range(runs)], Counter(), threading.Event()
    finishing = {id for id in ids if not is_left_waiting(id)}
    with (
        Postgres() as postgres,
        tempfile.TemporaryDirectory() as name,
        Runtime(url := postgres.url()) as rt,
    ):
        Path(name, "ledger").touch()
        fleet, unsent = Fleet(Path(name), url), ids[::-1]

        def step():
            """Gives how many runs could still move."""
            with suppress(StoreUnavailable):
                for _ in range(min(len(unsent), max(2, runs // 100))):
                    rt.submit(bank.agent, "Pay", id=unsent[-1])
                    unsent.pop()
                operate(rt, fleet, counts)
                time.sleep(0.2)
                return len(finishing - {run.id for run in rt.runs(status="succeeded", limit=None)})
            return runs

        try:
            with ThreadPoolExecutor() as pool:
                wrecker = pool.submit(wreck, fleet, postgres, random.Random(seed), calm, counts)
                try:
                    until(lambda: wrecker.done() or step() <= runs // 10, seconds=120 + runs)
                finally:
                    calm.set()
                wrecker.result()
            while step():  # A write that may still land waits until its process is known dead.
                counts["calm rounds"] += 1
                assert counts["calm rounds"] < 20, "the runs do not settle"
                for number in range(WORKERS):
                    fleet.kill(number)
                with suppress(AssertionError):
                    until(lambda: not step(), seconds=5 * LEASE)
            fleet.frozen = dict.fromkeys(fleet.frozen, 0)
            until(
                lambda: (
                    fleet.tend()
                    or len(rt.runs(status="needs_human", limit=None)) == runs - len(finishing)
                )
            )
        finally:
            fleet.close()
        judge(rt, fleet, ids, finishing)
        counts["takeovers"] = sum(e.type == "recover" for id in ids for e in rt.events(id))
    return counts


def judge(rt, fleet, ids, finishing):
    written = Counter(bank.ledger(fleet.folder))
    assert [line for line, count in written.items() if count > 1] == [], "a write landed twice"
    assert written.keys() == {f"{id}/{leg}" for id in finishing for leg in ("in", "out")}
    statuses = {run.id: run.status for run in rt.runs(limit=None)}
    assert statuses == {id: "succeeded" if id in finishing else "needs_human" for id in ids}
    assert sorted(request.run_id for request in rt.pending()) == sorted({*ids} - finishing)
    assert fleet.exagent("verify").wait() == 0


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    runs, began = int(sys.argv[1]), time.monotonic()
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(10**6)
    print(f"Seed {seed}")
    for what, count in sorted(storm(runs, seed).items()):
        print(f"{count:>7,}  {what}")
    print(
        f"No write landed twice and none of {runs:,} was lost ({time.monotonic() - began:.0f} s)."
    )
