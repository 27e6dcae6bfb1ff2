"""Runs Spin: to check a model, and to ask a model whether it accepts recorded traces."""

import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from exagent.values.errors import ExAgentError

FOLDER = Path(__file__).parent
MEMORY_MB = 4000
MOST_STEPS = 1_000_000
"""How many steps all the traces of one check may have."""
ANY_VIEW = -1


class Search(NamedTuple):
    """What the search of a whole model has found."""

    states: int
    violated: str | None
    """The name of the property, if there is a counterexample."""
    unreached: list[int]
    """The last lines of the steps that were never taken."""


class Step(NamedTuple):
    """One action of a model, as an implementation has taken it."""

    action: str
    argument: int = 0
    """Who takes it, or the number that the model says it needs."""
    view: int = 0
    """What the step's `SHOWS` must come to, unless this is `ANY_VIEW`."""


class Rejection(NamedTuple):
    """The first step of a trace that a model cannot follow."""

    position: int
    views: list[int]
    """What the model would show after that step. It is empty if the step is not enabled."""


def models() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.pml"))


def source_of(model: str) -> str:
    return (FOLDER / f"{model}.pml").read_text()


def actions(model: str) -> list[str]:
    return re.findall(r"\w+", source_of(model).partition("mtype:action = {")[2].partition("}")[0])


def check(model: str, *defines: str, depth: int = 100_000) -> Search:
    """Search every state for a violation, and then for an execution that never ends."""
    if "ONLY=live" in defines:  # No assertion is left to violate.
        return _search_for_cycles(model, defines, depth)
    with _verifier(model, defines, ["-DSAFETY", "-DCOLLAPSE", "-O1"]) as pan:
        search = _parse(_run([pan, "-E", f"-m{depth}"], pan.parent))
    if search.violated:
        return search
    return search._replace(violated=_search_for_cycles(model, defines, depth).violated)


def _search_for_cycles(model: str, defines: Sequence[str], depth: int) -> Search:
    with _verifier(model, defines, ["-DNP", "-DCOLLAPSE", "-O1"]) as pan:
        return _parse(_run([pan, "-E", f"-m{depth}", "-l"], pan.parent))


def rejections(model: str, traces: Sequence[Sequence[Step]]) -> dict[int, Rejection]:
    """For each trace that the model does not accept, by its index, where it goes wrong."""
    if sum(map(len, traces)) + len(traces) > MOST_STEPS:
        raise ExAgentError(f"The traces of {model} have over {MOST_STEPS:,} steps. Give fewer.")
    codes = {name: code for code, name in enumerate(reversed(actions(model)), 1)}
    with _verifier(model, ["TRACE"], ["-DSAFETY", "-DNOREDUCE", "-DVECTORSZ=2048", "-O0"]) as pan:
        with (pan.parent / "traces").open("w") as file:
            for trace in traces:
                file.writelines(f"{codes[action]} {who} {view}\n" for action, who, view in trace)
                file.write("0 0 0\n")
        depth = 1000 + len(traces) * 2 + max(map(len, traces), default=0) * 100
        output = _run([pan, f"-m{depth}", "-E", "-n"], pan.parent)
    _parse(output)
    reached = set(map(int, re.findall(r"^reached (\d+)$", output, re.M)))
    views = defaultdict(set)
    for position, view in re.findall(r"^at (\d+) shows (-?\d+)$", output, re.M):
        views[int(position)].add(int(view))
    rejected, start = {}, 0
    for index, trace in enumerate(traces):
        if trace and start + len(trace) not in reached:
            wrong = next(n for n in range(len(trace)) if start + n + 1 not in reached)
            rejected[index] = Rejection(wrong, sorted(views[start + wrong]))
        start += len(trace) + 1
    return rejected


@contextmanager
def _verifier(model: str, defines: Sequence[str], options: list[str]) -> Iterator[Path]:
    for program in ("spin", "cc"):
        if not shutil.which(program):
            raise ExAgentError(
                f"The models need Spin and a C compiler, and there is no `{program}`."
            )
    with tempfile.TemporaryDirectory() as folder:
        for name in (f"{model}.pml", "steps.h"):
            shutil.copy(FOLDER / name, folder)
        # -o3 keeps statements apart, so that each one that is never reached is reported. Without
        # -o2, a variable that is never read becomes a name in C, where it may clash.
        spin = ["spin", "-Pcc -E -x c", "-o2", "-o3", *(f"-D{each}" for each in defines)]
        _run([*spin, "-a", f"{model}.pml"], folder)
        _run(["cc", "-w", f"-DMEMLIM={MEMORY_MB}", *options, "-o", "pan", "pan.c"], folder)
        yield Path(folder, "pan")


def _parse(output: str) -> Search:
    """The verifier exits with 0 whatever it found, so only its words count."""
    totals = re.search(r"errors: (\d+).*?([\d.e+]+) states, stored", output, re.S)
    named = re.search(r"assertion violated (\w+) ", output)
    violated = named[1] if named else "live" if "non-progress cycle" in output else None
    if not totals or (totals[1] != "0" and not violated):
        raise ExAgentError(f"The verifier failed:\n{output[-2000:]}")
    states = int(float(totals[2]))
    if totals[1] != "0":
        return Search(states, violated, [])
    if re.search("Search not completed|max search depth too small|MEMLIM|out of memory", output):
        raise ExAgentError(f"The search was cut short:\n{output[-2000:]}")
    # An inline is copied to places that cannot take all its branches, so only whole steps count.
    unreached = re.findall(r'^\s+\w+\.pml:(\d+), state \d+, "printf', output, re.M)
    return Search(states, None, sorted(set(map(int, unreached))))


def _run(command: Sequence[str | Path], folder: str | Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise ExAgentError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
