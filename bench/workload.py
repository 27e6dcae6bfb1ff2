"""The tool loop that every runtime is timed on.

A model with no latency asks for one tool call a turn, and answers with text after the last turn.
The tool returns text that does not compress. Starting and finishing a run count towards its turns.
"""

import asyncio
import base64
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

Batch = Callable[[Sequence[str]], list[str]]
"""Runs these ids at once, and gives their answers."""


@dataclass
class Workload:
    database: Path
    turns: int
    concurrency: int
    payload: int
    postgres: str | None = None
    """If set, the durable runtimes use this and not the file."""
    resumes: bool = False
    before_answer: Callable[[], None] = lambda: None
    tool_calls: Counter[str] = field(default_factory=Counter)

    def tool(self, run: str, turn: int) -> str:
        self.tool_calls[run] += 1
        return self._text(run, turn)

    def model(self, results_seen: int, last_result: str) -> str | None:
        """The final answer, or None to ask for another tool call."""
        if results_seen < self.turns:
            return None
        self.before_answer()
        return f"done:{results_seen}:{last_result[:16]}"

    def check(self, run: str, answer: str) -> None:
        expected = f"done:{self.turns}:{self._text(run, self.turns - 1)[:16]}"
        if (answer, self.tool_calls[run]) != (expected, self.turns):
            raise AssertionError(f"{run}: {answer!r} after {self.tool_calls[run]} tool calls")

    def _text(self, run: str, turn: int) -> str:
        noise = hashlib.shake_128(f"{run}/{turn}".encode()).digest(self.payload * 3 // 4)
        return base64.b64encode(noise).decode()


@contextmanager
def on_threads(work: Workload, one: Callable[[str], str]) -> Iterator[Batch]:
    if work.concurrency == 1:
        yield lambda runs: [one(run) for run in runs]
    else:
        with ThreadPoolExecutor(work.concurrency) as pool:
            yield lambda runs: list(pool.map(one, runs))


def on_loop(runner: asyncio.Runner, one: Callable[[str], Awaitable[str]]) -> Batch:
    async def gather(runs: Sequence[str]) -> list[str]:
        return await asyncio.gather(*map(one, runs))

    return lambda runs: runner.run(gather(runs))


def require_durable(connection) -> None:
    """Read the settings from the connection that a peer really uses."""
    names = ("journal_mode", "synchronous")
    settings = [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in names]
    if settings != ["wal", 2]:
        raise AssertionError(f"wanted WAL with synchronous=FULL, not {settings}")
