"""Four workers under kills, freezes, stalls, failovers, poison runs, retries and two versions.

Then two storms on an account, each with a quarter of the kills.

Usage: python -m tests.chaos.storm KILLS [SEED [sqlite|postgres]]
"""

import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import product
from pathlib import Path

from exagent import AlreadyDecided, Runtime, StoreUnavailable
from exagent.journal.audit import audit_store
from exagent.runtime.storage.open import open_store
from tests.chaos import bank, spending
from tests.chaos.fleet import DATABASES, Fleet, wreck
from tests.support import until

BACKLOG = 40


class Operator:
    """Submits runs, approves calls and retries failures. It resolves and resumes nothing."""

    def __init__(self, rt, fleet, counts):
        self.rt, self.fleet, self.counts, self.ids = rt, fleet, counts, []
        self.is_unsent = False
        """Whether the store failed while the last id was being submitted."""

    def step(self, *, submits):
        """Gives whether all that is left is meant to wait."""
        rt = self.rt
        with suppress(StoreUnavailable):
            self.counts["declared dead"] += self.fleet.bury(rt)
            moving = rt.runs(status=["ready", "running"], limit=None)
            for _ in range(BACKLOG - len(moving) if submits else 0):
                self.ids += [] if self.is_unsent else [f"{len(self.ids):05}"]
                self.is_unsent = True
                rt.submit(bank.agent(0), "Pay", id=self.ids[-1])
                self.is_unsent = False
            items = [each for each in rt.attention(limit=None) if not self._is_left(each)]
            for item in items:
                self._attend(item)
            time.sleep(0.1)
            return not (items or moving or rt.runs(status=["ready", "running"]))
        return False

    def _is_left(self, item):
        if item.kind == "crash_loop":
            assert bank.is_poison(item.run_id), f"an innocent run was stopped: {item}"
            return True
        return bank.is_left_waiting(item.run_id)

    def _attend(self, item):
        moves_by_itself = item.due_at or item.status in ("ready", "running")
        assert item.kind in ("approval", "failed") or moves_by_itself, f"it needs a person: {item}"
        if item.kind == "approval":
            with suppress(AlreadyDecided):
                self.rt.approve(item.id, by="ops")
        elif item.kind == "failed":
            assert bank.fails_until_mended(item.run_id), item
            (self.fleet.folder / "mended" / item.run_id).touch()
            self.rt.retry(item.run_id, by="ops")


def storm(store, kills, seed):
    counts, stop = Counter(), threading.Event()
    with (
        tempfile.TemporaryDirectory() as name,
        closing(database := DATABASES[store](folder := Path(name))),
        Runtime(database.location) as rt,
    ):
        (folder / "ledger").touch()
        (folder / "mended").mkdir()
        with closing(fleet := Fleet(folder, database.location)), ThreadPoolExecutor() as pool:
            operator = Operator(rt, fleet, counts)
            wrecker = pool.submit(wreck, fleet, database, kills, random.Random(seed), counts, stop)
            try:
                while not wrecker.done():
                    operator.step(submits=True)
            finally:
                stop.set()
            wrecker.result()
            calm = time.monotonic()
            until(lambda: fleet.tend() or operator.step(submits=operator.is_unsent), seconds=180)
            counts["seconds to settle"] = round(time.monotonic() - calm)
        counts["workers that ended by themselves"] = fleet.ended
        judge(database.location, folder, operator.ids, counts)
    return counts


def judge(location, folder, ids, counts):
    written = Counter(bank.ledger(folder))
    assert [line for line, count in written.items() if count > 1] == [], "a write landed twice"
    poisoned, waiting = {*filter(bank.is_poison, ids)}, {*filter(bank.is_left_waiting, ids)}
    expected = {f"{id}/{leg}" for id in {*ids} - waiting for leg in ("in", "out")}
    assert written.keys() == expected - {f"{id}/in" for id in poisoned}
    with closing(open_store(location)) as store, Runtime(store) as rt:
        left = {each.run_id: each.kind for each in rt.attention(limit=None)}
        assert left == dict.fromkeys(poisoned, "crash_loop") | dict.fromkeys(waiting, "approval")
        assert {run.id for run in rt.runs(status="succeeded", limit=None)} == {*ids} - {*left}
        assert [found for found in audit_store(store) if found[1]] == []
        for id in ids:
            events = rt.events(id)
            kinds = Counter(each.type for each in events)
            assert kinds["decide"] <= 2, "a version was approved twice"
            counts["takeovers"] += kinds["recover"]
            counts["retries"] += kinds["retry"]
            counts["reconciled writes"] += kinds["reconcile"] > 0
            counts["runs approved for both versions"] += kinds["decide"] == 2
    counts.update({"runs": len(ids), "poison runs": len(poisoned), "writes": len(written)})


def main(kills, seed=None, *stores):
    logging.disable(logging.WARNING)
    seed = random.randrange(10**6) if seed is None else int(seed)
    trials = (
        (storm, 1, "No write landed twice, nothing hung, and no innocent run needed a person."),
        (spending.spend, 4, "The provider never billed more than the account had."),
        (spending.ration, 4, "The provider never got more requests in a minute than were allowed."),
    )
    for store, (trial, part, verdict) in product(stores or DATABASES, trials):
        began, counts = time.monotonic(), trial(store, int(kills) // part, seed)
        print(f"\n{store}, seed {seed}, {time.monotonic() - began:.0f} s")
        for what, count in sorted(counts.items()):
            print(f"{count:>7,}  {what}")
        print(verdict, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
