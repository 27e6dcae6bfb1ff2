"""Four workers on one account, under the storm's faults. The provider keeps the bill."""

import logging
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path

from exagent import Agent, Budget, Price, Runtime, StoreUnavailable, tool
from exagent.models import OpenAIChat
from tests.chaos import bank
from tests.chaos.fleet import DATABASES, Fleet, wreck
from tests.support import until
from tests.support.provider import KEY, Provider
from tests.support.wire import Say

OPEN_RUNS = 40
SETTINGS = {"max_tokens": 1000}
TOP_UP = Decimal("0.3")
"""The dollars that are added whenever all runs have stopped. They buy about 300 requests."""
PER_MINUTE = 200


class Meter:
    """Stands for the provider's replies, and bills each request when it arrives."""

    def __init__(self, seed):
        self.microdollars, self.by_minute = 0, Counter()
        self._dice, self._lock = random.Random(seed), threading.Lock()

    def pop(self, _):
        return self._reply

    def _reply(self, request):
        with self._lock:
            output = self._dice.randint(1, request["max_tokens"])
            self.microdollars += 10 + 2 * output
            self.by_minute[time.time() // 60] += 1
        time.sleep(0.05)
        turn = len(request["messages"])
        calls = ((f"c{turn}", "look", "{}"),) if turn < 8 else ()
        return Say("Done.", calls, usage=(10, output))


@tool(effect="read")
def look():
    return "nothing"


def agent(url):
    model = OpenAIChat("small", base_url=url, api_key=KEY, price=Price(1, 2), settings=SETTINGS)
    return Agent("spender", model, tools=[look])


def work(url, folder, location, version, temporary):
    os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    logging.disable()
    with suppress(StoreUnavailable), Runtime(location, agents=[agent(url)], lease=bank.LEASE) as rt:
        rt.work()


class Storm:
    def __init__(self, rt, fleet, provider, wrecker, counts):
        self.rt, self.fleet, self.wrecker, self.counts = rt, fleet, wrecker, counts
        self.meter, self._agent = provider.replies, agent(provider.url)

    def has_stopped(self):
        """Keeps up the number of open runs, and gives whether the account has stopped them all."""
        if self.wrecker.done():
            self.wrecker.result()
            self.fleet.tend()
        time.sleep(0.05)
        with suppress(StoreUnavailable):
            runs = self.rt.runs(status=["ready", "running", "exhausted"], limit=None)
            runs = [each for each in runs if each.reason in (None, "account_budget")]
            for _ in range(OPEN_RUNS - len(runs)):
                self.rt.submit(self._agent, "Go", accounts=["acme"])
            return sum(each.status == "exhausted" for each in runs) >= max(len(runs), OPEN_RUNS)
        return False

    def account(self):
        return insist(partial(self.rt.account, "acme"))

    def set_account(self, budget, **options):
        return insist(partial(self.rt.set_account, "acme", budget, by="ops", **options))


def insist(call):
    def attempt():
        with suppress(StoreUnavailable):
            return call()

    return until(attempt, seconds=60)


@contextmanager
def raging(store, kills, seed):
    counts, stop = Counter(), threading.Event()
    with (
        tempfile.TemporaryDirectory() as name,
        Provider() as provider,
        closing(database := DATABASES[store](folder := Path(name))),
        Runtime(database.location) as rt,
        closing(fleet := Fleet(folder, database.location, partial(work, provider.url))),
        ThreadPoolExecutor() as pool,
    ):
        provider.replies = Meter(seed)
        wrecker = pool.submit(wreck, fleet, database, kills, random.Random(seed), counts, stop)
        try:
            yield Storm(rt, fleet, provider, wrecker, counts)
        finally:
            stop.set()
        counts["requests"] = provider.replies.by_minute.total()
        assert provider.refused == []
        assert counts["requests"] > len(provider.requests) / 2, "the provider did not bill"


def spend(store, kills, seed):
    """The account is topped up, and spent, again and again."""
    limit, least = 0, 1
    with raging(store, kills, seed) as storm:
        while not storm.wrecker.done():
            storm.set_account(Budget(usd=(limit := limit + TOP_UP)))
            until(storm.has_stopped, seconds=120)
            spent = storm.account().spent.usd
            assert Decimal(storm.meter.microdollars) / 10**6 <= spent <= limit
            least = min(least, 1 - (limit - spent) / TOP_UP)
            assert least >= 0.95, f"all runs stopped with ${limit - spent} left"
            storm.counts["times that the account was spent"] += 1
    storm.counts["% of a top-up that was charged, at the least"] = int(100 * least)
    storm.counts["% of the charges that were billed"] = int(
        storm.meter.microdollars / spent / 10**4
    )
    return storm.counts


def ration(store, kills, seed):
    """The account allows far fewer requests in a minute than the workers could make."""
    if (second := time.time() % 60) > 45:  # A request of one minute must not arrive in the next.
        time.sleep(60 - second)
    with raging(store, kills, seed) as storm:
        storm.set_account(Budget(steps=PER_MINUTE), per="minute")
        while not storm.wrecker.done():
            storm.has_stopped()
        until(lambda: storm.has_stopped() or storm.account().spent.steps == PER_MINUTE, seconds=120)
    busiest = max(storm.meter.by_minute.values())
    assert 0 < busiest <= PER_MINUTE, storm.meter.by_minute
    storm.counts.update({"minutes": len(storm.meter.by_minute), "requests in the busiest": busiest})
    return storm.counts
