"""Each section prints its tables, and gives its ratios."""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from bench.sampling import Ratio, compare, lead, medians, sample, table
from tests.support.servers import Postgres

DURABLE = ("dbos", "langgraph-delta")
BEST = "DBOS, LangGraph"
CROWD = "100 runs at once"
LOOPS = {
    "10 turns": ["--turns=10", "--repeats=15"],
    "100 turns": ["--turns=100", "--repeats=5"],
    "1,000 turns": ["--turns=1000", "--repeats=1"],
    CROWD: ["--turns=10", "--concurrency=100", "--repeats=3"],
}


def tool_loop() -> Iterator[Ratio]:
    ours = ("exagent", "exagent-blocking", "exagent-memory")
    runtimes = (*ours, *DURABLE, "langgraph-memory", "raw-sqlite")
    found = medians(lambda name, shape: sample("loop", name, *LOOPS[shape]), runtimes, LOOPS)
    costs = {case: figures["us_per_turn"] for case, figures in found.items()}
    stored = {name: found[name, "1,000 turns"]["bytes_per_turn"] for name in runtimes}
    rows = [[name, *(costs[name, shape] for shape in LOOPS), stored[name]] for name in runtimes]
    table(["µs per turn", *LOOPS, "Bytes per turn"], rows)
    syncs = sample("loop", "exagent", "--turns=1000", "--count-syncs")["syncs_per_turn"]
    print(f"exagent syncs {syncs:.2f} times a turn, with checkpoints.\n")
    for shape in list(LOOPS)[:3]:
        yield Ratio(f"A turn, of {shape}", BEST, lead(costs, shape, "exagent", *DURABLE))
    blocking = lead(costs, "100 turns", "exagent-blocking", *DURABLE)
    yield Ratio("A turn, blocking, with a sync tool", BEST, blocking)
    yield Ratio(CROWD, BEST, lead(costs, CROWD, "exagent", *DURABLE))
    bare = lead(costs, "100 turns", "exagent-memory", "langgraph-memory")
    yield Ratio("A turn with no store", "Bare LangGraph", bare)
    yield Ratio("Stored bytes", "DBOS", stored["dbos"] / stored["exagent"])


def postgres() -> Iterator[Ratio]:
    def take(runtime: str, shape: str) -> float:
        url = _new_database(server)
        return sample("loop", runtime, *LOOPS[shape], "--postgres", url)["us_per_turn"]

    with Postgres() as server:
        costs = compare(
            "µs per turn on PostgreSQL", take, ["exagent", "dbos"], ["100 turns", CROWD]
        )
    yield Ratio("A turn on PostgreSQL", "DBOS", lead(costs, "100 turns", "exagent", "dbos"))
    yield Ratio(f"{CROWD} on PostgreSQL", "DBOS", lead(costs, CROWD, "exagent", "dbos"))


def accounts() -> Iterator[Ratio]:
    """These have no peer: each is exagent with an account beside exagent without."""

    def take(runtime: str, case: str) -> float:
        store, shape = case.split(", ")
        url = ["--postgres", _new_database(server)] if store == "PostgreSQL" else []
        return sample("loop", runtime, *LOOPS[shape], *url)["us_per_turn"]

    cases = [f"{at}, {shape}" for at in ("SQLite", "PostgreSQL") for shape in ("10 turns", CROWD)]
    with Postgres() as server:
        runtimes = ("exagent", "exagent-account")
        found = medians(lambda *case: {"us": take(*case)}, runtimes, cases)
    pairs = {case: [found[each, case]["us"] for each in runtimes] for case in cases}
    rows = [[case, plain, drawing, drawing / plain] for case, (plain, drawing) in pairs.items()]
    table(["µs per turn", "No account", "An account", "With over without"], rows)
    return iter(())


def over_http() -> Iterator[Ratio]:
    def take(runtime: str, shape: str) -> float:
        return sample("over_http", runtime, *shapes[shape])["ms"]

    peers = ("pydantic-ai", "openai-agents")
    shapes = {
        "10 turns": ["loop", "10", "--repeats=7"],
        "200 turns": ["loop", "200", "--repeats=1"],
        "10,000 deltas": ["stream", "10000", "--repeats=1"],
    }
    costs = compare("ms over HTTP", take, ["exagent", "exagent-blocking", *peers], shapes)
    for shape in shapes:
        against = "Pydantic AI, OpenAI Agents"
        yield Ratio(f"{shape} over HTTP", against, lead(costs, shape, "exagent", *peers))


def conversation() -> Iterator[Ratio]:
    def take(runtime: str, _: str) -> float:
        return sample("chat", runtime, "200")["us_per_message"]

    shape, peers = "A conversation of 200", ("langgraph", "langgraph-delta")
    costs = compare("µs per message", take, ["exagent", *peers], [shape])
    yield Ratio(f"{shape} messages", "LangGraph", lead(costs, shape, "exagent", *peers))


def flows() -> Iterator[Ratio]:
    def take(runtime: str, shape: str) -> float:
        return sample("flows", runtime, *shapes[shape])["us_per_step"]

    shapes = {
        "A pipeline of 100": ["pipeline", "100", "--repeats=5"],
        "A fan-out of 1,000": ["fan-out", "1000", "--repeats=1"],
    }
    costs = compare("µs per step", take, ["exagent", "langgraph", "dbos"], shapes)
    for shape in shapes:
        yield Ratio(shape, BEST, lead(costs, shape, "exagent", "langgraph", "dbos"))


def workflows() -> Iterator[Ratio]:
    def on_sqlite(runtime: str, shape: str) -> float:
        return sample("workflows", runtime, *shapes[shape])["us_per_step"]

    def on_postgres(runtime: str, shape: str) -> float:
        url = _new_database(server)
        return sample("workflows", runtime, *shapes[shape], "--postgres", url)["us_per_step"]

    shapes = {
        "A workflow of 100": ["--steps=100"],
        "100 workflows at once": ["--steps=10", "--concurrency=100", "--repeats=3"],
    }
    peers = ("dbos", "dbos-async")
    costs = compare("µs per step on SQLite", on_sqlite, ["exagent", *peers], shapes)
    for shape in shapes:
        yield Ratio(shape, "DBOS", lead(costs, shape, "exagent", *peers))
    with Postgres() as server:
        runtimes = ["exagent", *peers, "absurd"]
        costs = compare("µs per step on PostgreSQL", on_postgres, runtimes, shapes)
    for shape in shapes:
        yield Ratio(f"{shape} on PostgreSQL", "DBOS", lead(costs, shape, "exagent", *peers))
        yield Ratio(f"{shape} on PostgreSQL", "Absurd", lead(costs, shape, "exagent", "absurd"))


def waiting() -> Iterator[Ratio]:
    with Postgres() as server:
        found = {n: sample("waiting", _new_database(server), str(n)) for n in (200, 100_000)}
    header = ["Waiting runs", "Idle CPU, ms a second", "Median wake, ms", "Slowest wake, ms"]
    table(header, [[runs, *figures.values()] for runs, figures in found.items()])
    return iter(())


def adapters() -> Iterator[Ratio]:
    def take(how: str, framework: str) -> float:
        return sample("adapters", framework.lower().replace(" ", "-"), how)["us_per_turn"]

    peers = {"Pydantic AI": "DBOS", "OpenAI Agents": "DBOS", "LangChain": "LangGraph"}
    costs = compare("µs per turn", take, ["bare", "exagent", "peer"], peers)
    for framework, peer in peers.items():
        yield Ratio(f"A turn of {framework}", peer, lead(costs, framework, "exagent", "peer"))


def starting() -> Iterator[Ratio]:
    def importing(runtime: str, _: str) -> float:
        names = "Agent, Runtime, tool" if runtime == "exagent" else "DBOS"
        code = (
            f"from time import perf_counter as now; t = now(); from {runtime} import {names}; "
            "print((now() - t) * 1000)"
        )
        return float(subprocess.check_output([sys.executable, "-c", code]))

    # As pip does on installing, which an editable install skips.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "python"], check=True)
    costs = compare("ms", importing, ["exagent", "dbos"], ["Importing"])
    yield Ratio("Importing", "DBOS", lead(costs, "Importing", "exagent", "dbos"))
    shape, runtimes = "Resuming 1,000 turns", ("exagent", "langgraph-nosnap")
    costs = compare("ms", lambda name, _: sample("resume", name)["ms"], runtimes, [shape])
    yield Ratio(shape, "LangGraph with no snapshots", lead(costs, shape, *runtimes))


def primitives() -> Iterator[Ratio]:
    def take(*_: str) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.json")
            options = ["--benchmark-max-time=0.2", f"--benchmark-json={report}"]
            command = [sys.executable, "-m", "pytest", "bench/micro.py", *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            results = json.loads(report.read_text())["benchmarks"]
        return {each["name"][5:]: each["stats"]["median"] * 1e6 for each in results}

    found, rows = medians(take, [""], [""])["", ""], []
    for name in found:
        if name.endswith("-exagent]"):
            work = f"Canonical JSON: {name.partition('[')[2].removesuffix('-exagent]')}"
            rows.append([work, found[name], "orjson", found[name.replace("exagent", "orjson")]])
    rows.append(
        ["100 validated appends", found["append_to_sqlite"], "Raw SQLite", found["raw_sqlite"]]
    )
    table(["µs", "exagent", "Beside", "Its time"], rows)
    yield from (Ratio(work, peer, theirs / ours) for work, ours, peer, theirs in rows)


def growth() -> Iterator[Ratio]:
    """These have no peer: each is its own small case beside a large one."""
    turns = {"small": ["--turns=100", "--repeats=25"], "large": ["--turns=10000", "--repeats=1"]}
    loop = medians(lambda name, size: sample("loop", name, *turns[size]), ["exagent"], turns)
    chat = medians(lambda name, size: sample("chat", name, size), ["exagent"], ["5000"])
    maps = [
        sample("flows", "exagent", "fan-out", size, "--width=4", f"--repeats={repeats}")
        for size, repeats in (("500", 7), ("50000", 1))
    ]
    pairs = {
        "A turn, of 100 and of 10,000": [each["us_per_turn"] for each in loop.values()],
        "Message 50, and 5,000": [chat["exagent", "5000"][when] for when in ("early", "late")],
        "An item of a Map, of 500 and of 50,000": [each["us_per_step"] for each in maps],
    }
    with Postgres() as server:
        for store, arguments in (("SQLite", []), ("PostgreSQL", [server.address])):
            for query, times in sample("archive", *arguments).items():
                pairs[f"{store}, 1,000 and 1,000,000 runs: {query}"] = times
    rows = [[name, small, large, large / small] for name, (small, large) in pairs.items()]
    table(["µs", "Small", "Large", "Large over small"], rows)
    crowd = sample("crowd", "10000")
    table([name.replace("_", " ").capitalize() for name in crowd], [list(crowd.values())])
    return iter(())


def tenants() -> Iterator[Ratio]:
    with Postgres() as server:
        found = {"SQLite": sample("tenants"), "PostgreSQL": sample("tenants", server.address)}
    rows = [
        [f"{store}: {query}", small / 1000, large / 1000]
        for store, queries in found.items()
        for query, (small, large) in queries.items()
    ]
    table(["ms", "1,000 runs", "1,000,000 runs in 1,000 namespaces"], rows)
    return iter(())


def web() -> Iterator[Ratio]:
    with Postgres() as server:
        found = [sample("web"), sample("web", server.address)]
    table(["", "SQLite", "PostgreSQL"], [[what, *(it[what] for it in found)] for what in found[0]])
    return iter(())


def wide() -> Iterator[Ratio]:
    table(["ms", "Small", "Ten times the size"], [[n, *ms] for n, ms in sample("wide").items()])
    return iter(())


def _new_database(server: Postgres) -> str:
    server.sql(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
    return f"{server.address.rpartition('/')[0]}/{name}"


SECTIONS = {
    section.__name__: section
    for section in (
        tool_loop,
        postgres,
        accounts,
        over_http,
        conversation,
        flows,
        workflows,
        waiting,
        adapters,
        starting,
        primitives,
        growth,
        tenants,
        web,
        wide,
    )
}
