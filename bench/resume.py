"""Times resuming a long run in a new process, and prints a line of JSON.

A child dies in the run's last model call. Another is then timed from opening the store to reaching
that call again, with its imports done. No tool may be called again.
"""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.drivers import DRIVERS
from bench.workload import Workload


def child(driver: str, turns: int, folder: str, resumes: bool) -> None:
    def die() -> None:
        assert work.tool_calls["run"] == (0 if resumes else turns)
        print((time.perf_counter() - started) * 1000, flush=True)
        os._exit(0)

    # A short run elsewhere first, for what each runtime imports only when it is used.
    opened = pkgutil.resolve_name(DRIVERS[driver])
    with opened(Workload(Path(folder, f"{os.getpid()}.db"), 1, 1, 1024)) as batch:
        batch(["run"])
    work = Workload(Path(folder, "store.db"), turns, 1, 1024, resumes=resumes, before_answer=die)
    started = time.perf_counter()
    with opened(work) as batch:
        batch(["run"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", choices=DRIVERS)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        child(args.driver, args.turns, args.child[0], args.child[1] == "resume")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bench.resume", *sys.argv[1:], "--child", folder]
        times = [
            float(subprocess.check_output([*command, phase]))
            for phase in ("start", *["resume"] * 3)
        ]
    print(json.dumps({"ms": round(sorted(times[1:])[1], 1)}))


if __name__ == "__main__":
    main()
