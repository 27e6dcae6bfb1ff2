"""Takes samples, each in a fresh process, and prints tables.

The runtimes take turns, round after round, so that a slow spell of the machine falls on all of
them, and each figure is the median of its rounds.
"""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

ROUNDS = int(os.environ.get("ROUNDS", 5))


class Ratio(NamedTuple):
    """How many times better exagent is than what it is measured against."""

    work: str
    against: str
    times: float


def sample(module: str, *arguments: str) -> dict:
    command = [sys.executable, "-m", f"bench.{module}", *arguments]
    return json.loads(subprocess.check_output(command))


def medians(
    take: Callable[[str, str], dict], runtimes: Iterable[str], shapes: Iterable[str]
) -> dict[tuple[str, str], dict[str, float]]:
    """Of each figure that `take` gives, by runtime and shape."""
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for shape in shapes:
            for runtime in runtimes:
                samples[runtime, shape].append(take(runtime, shape))
    return {
        case: {name: statistics.median(each[name] for each in found) for name in found[0]}
        for case, found in samples.items()
    }


def compare(
    unit: str, take: Callable[[str, str], float], runtimes: Iterable[str], shapes: Iterable[str]
) -> dict[tuple[str, str], float]:
    """Prints a table with a row for each runtime."""
    found = medians(lambda *case: {unit: take(*case)}, runtimes, shapes)
    table([unit, *shapes], [[r, *(found[r, shape][unit] for shape in shapes)] for r in runtimes])
    return {case: figures[unit] for case, figures in found.items()}


def lead(costs: dict[tuple[str, str], float], shape: str, ours: str, *peers: str) -> float:
    return min(costs[peer, shape] for peer in peers) / costs[ours, shape]


def table(header: list[str], rows: Iterable[list]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(_cell, row))} |")
    print(flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float) and value < 20:
        return f"{value:.2f}"
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value or "")
