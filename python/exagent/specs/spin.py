"""Runs Spin: to check a model, and to ask a model whether it accepts recorded traces."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
MEMORY_MB = 4000


class Search(NamedTuple):
    states: int
    violated: str | None
    """The name of the invariant, if there is a counterexample."""
    unreached: list[int]
    """The last lines of the steps that were never taken."""


class Step(NamedTuple):
    action: str
    who: int = 0
    view: int = 0


def actions(model: str) -> list[str]:
    declared = re.search(r"mtype:action = \{(.*?)\}", (HERE / f"{model}.pml").read_text(), re.S)
    return re.findall(r"\w+", declared[1])


def codes(model: str) -> dict[str, int]:
    return {name: code for code, name in enumerate(reversed(actions(model)), 1)}


def check(model: str, *defines: str, depth: int = 100_000) -> Search:
    """Search every state for a violation, and then for an execution that never ends."""
    with _verifier(model, defines, ["-DSAFETY", "-DCOLLAPSE", "-O1"]) as pan:
        search = _search(pan, f"-m{depth}")
    if search.violated:
        return search
    with _verifier(model, defines, ["-DNP", "-DCOLLAPSE", "-O1"]) as pan:
        return search._replace(violated=_search(pan, f"-m{depth}", "-l").violated)


def rejections(model: str, traces: Sequence[Sequence[Step]], *defines: str) -> dict[int, int]:
    """For each trace that the model does not accept, the first step that it cannot take."""
    code, lines = codes(model), []
    for trace in traces:
        lines += [f"{code[action]} {who} {view}" for action, who, view in trace] + ["0 0 0"]
    with _verifier(model, ["TRACE", *defines], ["-DSAFETY", "-DNOREDUCE", "-O0"]) as pan:
        (pan.parent / "traces").write_text("\n".join(lines))
        output = _run([pan, "-m1000000", "-E", "-n"], pan.parent)
    if _parse(output).violated:
        raise AssertionError(f"A trace of the real code violates the model:\n{output[-2000:]}")
    reached = {int(number) for number in re.findall(r"^reached (\d+)$", output, re.M)}
    rejected, start = {}, 0
    for index, trace in enumerate(traces):
        if start + len(trace) not in reached:
            rejected[index] = next(n for n in range(len(trace)) if start + n + 1 not in reached)
        start += len(trace) + 1
    return rejected


@contextmanager
def _verifier(model: str, defines: Sequence[str], options: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name in (f"{model}.pml", "steps.h"):
            shutil.copy(HERE / name, folder)
        # -o3 keeps statements apart, so that each one that is never reached is reported.
        _run(["spin", "-o3", *(f"-D{each}" for each in defines), "-a", f"{model}.pml"], folder)
        _run(["cc", "-w", f"-DMEMLIM={MEMORY_MB}", *options, "-o", "pan", "pan.c"], folder)
        yield Path(folder, "pan")


def _search(pan: Path, *options: str) -> Search:
    return _parse(_run([pan, "-E", *options], pan.parent))


def _parse(output: str) -> Search:
    """The verifier exits with 0 whatever it found, so only its words count."""
    errors = int(re.search(r"errors: (\d+)", output)[1])
    states = int(float(re.search(r"([\d.e+]+) states, stored", output)[1]))
    if errors:
        named = re.search(r"assertion violated (\w+) ", output)
        endless = "live" if "non-progress cycle" in output else None
        if not (named or endless):
            raise RuntimeError(f"The verifier failed:\n{output[-2000:]}")
        return Search(states, named[1] if named else endless, [])
    if re.search("Search not completed|max search depth too small|MEMLIM|out of memory", output):
        raise RuntimeError(f"The search was cut short:\n{output[-2000:]}")
    # An inline is copied to places that cannot take all its branches, so only whole steps count.
    unreached = re.findall(r'^\s+\w+\.pml:(\d+), state \d+, "printf', output, re.M)
    return Search(states, None, sorted(set(map(int, unreached))))


def _run(command: Sequence[str | Path], folder: str | Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
