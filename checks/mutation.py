"""`make mutation`: tries a seeded sample of mutmut's mutants of the core, the owner and `cas.py`.

Usage: python -m checks.mutation SEED COUNT

mutmut chooses the mutants. They are run from here, because it would run every test that enters a
function, which for the core is nearly all. This runs those that reach the line, the quickest first.
"""

import difflib
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import libcst
from coverage import CoverageData
from mutmut.mutation.file_mutation import Mutation, create_mutations

from checks.mutants import ROOT, run_tests

PACKAGE = ROOT / "python/exagent"
SUBJECTS = ["core/**/*.py", "runtime/ownership/owner.py", "runtime/ownership/lookout.py"]
SUBJECTS += ["journal/cas.py"]
TESTS = "core runtime coordination journal testing release models definitions adapters simulation"
LEFT_OUT = "postgres sqlite test_traces test_simulation every_reachable every_invariant rare"
"""The slow tests, since each survivor has to wait for all the others."""
EQUIVALENTS = Path(__file__).with_name("equivalents.toml")
LEAST_SCORE = 0.95
QUICK_TESTS = 30
TIMEOUT = "--timeout=60 --timeout-method=thread"
"""This method ends the process. A mutant that loops for ever may swallow an exception."""


class Mutant(NamedTuple):
    id: str
    """It stays the same while the mutated code and its line do."""
    path: str
    module: libcst.Module
    change: Mutation

    @property
    def lines(self) -> range:
        return range(self.change.source_span.start_line, self.change.source_span.end_line + 1)

    def source(self) -> str:
        code = self.module.deep_replace(self.change.original_node, self.change.mutated_node).code
        return re.sub(r"@classmethod(?=\s+def \w+\(self)", "@property", code)

    def __str__(self) -> str:
        before, after = (PACKAGE / self.path).read_text(), self.source()
        diff = [*difflib.unified_diff(before.splitlines(), after.splitlines(), n=0)][3:]
        return "\n".join([f"{self.id} {self.path}:{self.lines.start}", *diff])


def mutants_of(path: Path) -> Iterator[Mutant]:
    """Those in functions, as mutmut tries, except those that only reword a sentence."""
    source, name = path.read_text(), str(path.relative_to(PACKAGE))
    # mutmut passes over properties, since its own runner cannot switch them.
    module, changes, *_ = create_mutations(name, source.replace("@property", "@classmethod"))
    seen = Counter()
    for change in changes:
        function, node = change.contained_by_top_level_function, change.original_node
        is_sentence = isinstance(node, libcst.SimpleString) and " " in node.value
        if isinstance(function, libcst.FunctionDef) and not is_sentence:
            line = source.splitlines()[change.source_span.start_line - 1]
            about = name, function.name.value, line, module.code_for_node(change.mutated_node)
            seen[about] += 1
            text = repr(about) + "+" * (seen[about] - 1)
            yield Mutant(hashlib.sha256(text.encode()).hexdigest()[:10], name, module, change)


def subjects() -> list[Path]:
    return sorted(path for pattern in SUBJECTS for path in PACKAGE.glob(pattern))


def sample(seed: int, count: int) -> tuple[list[Mutant], int]:
    """An edit to the code leaves the rest of the sample as it was. Also returns the whole count."""
    found = {each.id: each for path in subjects() for each in mutants_of(path)}
    ids = sorted(found, key=lambda id: hashlib.sha256(f"{seed} {id}".encode()).digest())
    return [found[id] for id in ids[:count]], len(found)


class Reach:
    """Which tests reach each line, and how long they take. Making one runs them all."""

    def __init__(self) -> None:
        self._tests, self._seconds = defaultdict(set), defaultdict(float)
        with tempfile.TemporaryDirectory() as folder:
            data = CoverageData(Path(folder, "coverage"))
            selection = " and ".join(f"not {word}" for word in LEFT_OUT.split())
            command = [sys.executable, "-m", "pytest", "-qvv", "-nauto", "-k", selection]
            command += ["--cov=exagent", "--cov-context=test", "--cov-report=", "--durations=0"]
            command += ["--timeout=0", *(f"tests/{name}" for name in TESTS.split())]
            environment = os.environ | {"COVERAGE_FILE": data.data_filename()}
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"The tests fail even without a mutant:\n{done.stdout[-3000:]}")
            data.read()
            for path in subjects():
                for line, contexts in data.contexts_by_lineno(str(path)).items():
                    tests = (each.rpartition("|")[0] for each in contexts if each)
                    self._tests[str(path.relative_to(PACKAGE)), line].update(tests)
        for seconds, test in re.findall(r"^([\d.]+)s \w+ +(tests/.*)$", done.stdout, re.M):
            self._seconds[test] += float(seconds)

    def rounds(self, mutant: Mutant) -> list[list[str]]:
        """One file, which is quick to collect, and then all. Code that runs on import has all."""
        tests = set().union(*(self._tests[mutant.path, line] for line in mutant.lines))
        ordered = sorted(tests or self._seconds, key=lambda test: (self._seconds[test], test))
        ((commonest, _),) = Counter(test.partition("::")[0] for test in ordered).most_common(1)
        return [[test for test in ordered if test.startswith(commonest)][:QUICK_TESTS], ordered]


@cache
def require_to_pass(test: str) -> None:
    if (done := run_tests(shlex.quote(test), [])).returncode:
        raise RuntimeError(f"{test} fails even without a mutant:\n{done.stdout[-3000:]}")


def is_killed(mutant: Mutant, reach: Reach) -> bool:
    edit = mutant.path, (PACKAGE / mutant.path).read_text(), mutant.source()
    for tests in reach.rounds(mutant):
        with tempfile.NamedTemporaryFile("w") as listed:
            print(*tests, sep="\n", file=listed, flush=True)
            done = run_tests(f"{TIMEOUT} @{listed.name}", [edit])
        if done.returncode:
            # If no test is named, one has hung, or the package cannot even be imported.
            failed = re.findall(r"^(?:FAILED|ERROR) (tests/.*?)(?: - .*)?$", done.stdout, re.M)
            require_to_pass(killer := (failed or tests)[0])
            print(f"killed   {mutant.id} by {killer}", flush=True)
            return True
    print(f"SURVIVED {mutant}", flush=True)
    return False


def main(seed: int, count: int) -> bool:
    (mutants, total), reach = sample(seed, count), Reach()
    equivalents = tomllib.loads(EQUIVALENTS.read_text())
    tried = [each for each in mutants if each.id not in equivalents]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        killed = sum(pool.map(lambda each: is_killed(each, reach), tried))
    print(
        f"Of {total:,} mutants, {len(mutants)} were drawn. {len(mutants) - len(tried)} are listed "
        f"as equivalent, and {killed} of the others were killed: {killed / len(tried):.1%}."
    )
    return killed >= LEAST_SCORE * len(tried)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
