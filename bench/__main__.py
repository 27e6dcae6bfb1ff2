"""Times exagent beside its peers, and prints the tables of docs/performance.md.

Each sample is a fresh process. The runtimes take turns, round after round, so that a slow spell
of the machine falls on all of them, and each figure is the median of its rounds.
"""

import json
import statistics
import subprocess
import sys
from collections import defaultdict

from bench.drivers import DRIVERS
from bench.flows import RUNTIMES

ROUNDS = 3
PEERS = ("dbos", "langgraph-delta")
SHAPES = {
    "10 turns": ["--turns=10", "--repeats=15"],
    "100 turns": ["--turns=100", "--repeats=5"],
    "1,000 turns": ["--turns=1000", "--repeats=1"],
    "100 runs at once": ["--turns=10", "--concurrency=100", "--repeats=3"],
}


FLOWS = {
    "A pipeline of 100": ["pipeline", "100", "--repeats=5"],
    "A fan-out of 1,000": ["fan-out", "1000", "--repeats=2"],
}
MAPS = {
    "500": ["fan-out", "500", "--width=4", "--repeats=7"],
    "50,000": ["fan-out", "50000", "--width=4", "--repeats=1"],
}


def sample(driver: str, options: list[str], module: str = "loop") -> dict:
    command = [sys.executable, "-m", f"bench.{module}", driver, *options]
    return json.loads(subprocess.check_output(command))


def table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def tool_loop() -> None:
    samples = defaultdict(list)
    for round in range(1, ROUNDS + 1):
        print(f"Round {round} of {ROUNDS}", file=sys.stderr)
        for shape, options in SHAPES.items():
            for driver in DRIVERS:
                samples[driver, shape].append(sample(driver, options))

    def median(driver: str, shape: str, key: str = "us_per_turn") -> float:
        return statistics.median(each[key] for each in samples[driver, shape])

    def speedup(shape: str, ours: str = "exagent", peers: tuple[str, ...] = PEERS) -> float:
        return min(median(peer, shape) for peer in peers) / median(ours, shape)

    stored = {driver: median(driver, "1,000 turns", "bytes_per_turn") for driver in DRIVERS}
    table(
        ["µs per turn", *SHAPES, "Bytes per turn"],
        [[d, *(f"{median(d, s):,.0f}" for s in SHAPES), f"{stored[d]:,.0f}"] for d in DRIVERS],
    )
    growth = median("exagent", "1,000 turns") / median("exagent", "100 turns")
    syncs = sample("exagent", ["--turns=1000", "--count-syncs"])["syncs_per_turn"]
    in_memory = speedup("100 turns", "exagent-memory", ("langgraph-memory",))
    ratios = {
        "A durable turn, against the faster peer": speedup("100 turns"),
        "The same, blocking, with a sync tool": speedup("100 turns", "exagent-blocking"),
        "Throughput of 100 runs at once, against the faster peer": speedup("100 runs at once"),
        "A turn with no store, against bare LangGraph": in_memory,
        "Cost of a turn at 1,000 turns, over that at 100": growth,
        "Stored bytes, over those of DBOS": stored["exagent"] / stored["dbos"],
        "Syncs per turn, with checkpoints": syncs,
    }
    table(["Measure", "Figure"], [[name, f"{value:.2f}"] for name, value in ratios.items()])


def flows() -> None:
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for shape, options in FLOWS.items():
            for runtime in RUNTIMES:
                samples[runtime, shape].append(sample(runtime, options, "flows")["us_per_step"])
    cost = {key: statistics.median(values) for key, values in samples.items()}
    rows = [[runtime, *(f"{cost[runtime, shape]:,.0f}" for shape in FLOWS)] for runtime in RUNTIMES]
    ratios = (min(cost["langgraph", s], cost["dbos", s]) / cost["exagent", s] for s in FLOWS)
    table(
        ["µs per step", *FLOWS], [*rows, ["Against the faster peer", *(f"{r:.2f}" for r in ratios)]]
    )
    maps = {size: sample("exagent", options, "flows") for size, options in MAPS.items()}
    rows = [[size, f"{m['us_per_step']:,.0f}", str(m["peak_mb"])] for size, m in maps.items()]
    table(["Items of a Map, four at a time", "µs per item", "Peak MB"], rows)


if __name__ == "__main__":
    tool_loop()
    flows()
