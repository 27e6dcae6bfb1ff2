"""`make spec`: each model must hold, and each of its broken variants must fail as expected."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from exagent.specs.spin import check

CASES = [
    ("write", None, None),
    ("approval", None, None),
    ("budget", None, None),
    ("tree", None, None),
    ("repeat", None, None),
    ("overdue", None, None),
    ("reentry", None, None),
    ("retry", None, None),
    ("presence", None, None),
    ("tree", "NO_SHARED_RESERVATION", "ceiling"),
    ("tree", "NO_DRAIN", "no_invention"),
    ("write", "NO_FENCE", "one_owner"),
    ("write", "NO_RECEIPT", "live"),
    ("write", "IO_BEFORE_ACK", "intent_first"),
    ("write", "EARLY_NOT_DONE", "at_most_once"),
    ("approval", "NO_DIGEST", "approved"),
    ("approval", "ASKING_VOIDS", "asked_once"),
    ("budget", "NO_RESERVATION", "ceiling"),
    ("budget", "REDELIVERY_LOWERS", "live"),
    ("repeat", "JUDGED_ONCE", "judged"),
    ("repeat", "NO_REPEAT_CHECK", "unrepeated"),
    ("overdue", "NO_WAIT", "ordered"),
    ("reentry", "NO_HOLD", "unrepeated"),
    ("retry", "FORGETS_DOUBT", "at_most_once"),
    ("retry", "FORGETS_NEWS", "at_most_once"),
    ("retry", "IGNORES_SEAL", "final"),
    ("presence", "NO_CONFIRMATION", "silent"),
    ("presence", "COUNTS_FROM_THE_ANSWER", "silent"),
]


def judge(model: str, variant: str | None, expected: str | None) -> bool:
    started = time.monotonic()
    search = check(model, *filter(None, [variant]))
    passed = search.violated == expected and not search.unreached
    found = f"violates {search.violated}" if search.violated else "holds"
    if search.unreached:
        found += f", but never takes the steps at lines {search.unreached}"
    print(
        f"{'ok' if passed else 'FAILED':6} {model:8} {variant or '':22} {search.states:>11,} "
        f"states {time.monotonic() - started:4.0f} s  {found}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(judge, *zip(*CASES, strict=True)))))
