"""`make spec`: each model must hold, and each of its properties must have a variant that breaks it.

Usage: python -m checks.models [MODEL...]
"""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from exagent.specs import spin


def variants(model: str) -> dict[str, str]:
    """The property that each broken variant violates, as the model's first comment says."""
    source = spin.source_of(model)
    found = dict(re.findall(r"^ \*     ([A-Z_]+) +(\w+)$", source, re.M))
    if unbroken := {"live", *re.findall(r"HOLDS\((\w+)", source)} - set(found.values()):
        sys.exit(f"No variant of {model}.pml violates {', '.join(sorted(unbroken))}.")
    return found


def judge(model: str, variant: str | None, expected: str | None) -> bool:
    started = time.monotonic()
    search = spin.check(model, *([variant, f"ONLY={expected}"] if variant else []))
    passed = search.violated == expected and not search.unreached
    found = f"violates {search.violated}" if search.violated else "holds"
    if search.unreached:
        found += f", but never takes the steps at lines {search.unreached}"
    print(
        f"{'ok' if passed else 'FAILED':6} {model:8} {variant or '':27} {search.states:>11,} "
        f"states {time.monotonic() - started:4.0f} s  {found}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    models = sys.argv[1:] or spin.models()[::-1]  # `write` takes longest.
    cases = [(model, None, None) for model in models]
    cases += [(model, *each) for model in models for each in variants(model).items()]
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(judge, *zip(*cases, strict=True)))))
