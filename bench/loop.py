"""Times one runtime on the tool loop, and prints a line of JSON.

The database goes under TMPDIR, which must be on a real disk.
"""

import argparse
import json
import pkgutil
import sqlite3
import statistics
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

from bench.drivers import DRIVERS
from bench.workload import Batch, Workload


def timed(work: Workload, batch: Batch) -> float:
    """Microseconds for each turn."""
    runs = [uuid.uuid4().hex for _ in range(work.concurrency)]
    started = time.perf_counter()
    answers = batch(runs)
    elapsed = time.perf_counter() - started
    for run, answer in zip(runs, answers, strict=True):
        work.check(run, answer)
    return elapsed * 1e6 / (work.turns * work.concurrency)


def stored_bytes(database: Path) -> int:
    """Tables and indexes, without the write-ahead log."""
    if not database.exists():
        return 0
    with closing(sqlite3.connect(database, timeout=30)) as db:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return db.execute(query).fetchone()[0]


def count_syncs() -> list[int]:
    """Counts the syncs of every apsw connection opened from now on. It slows them down."""
    import apsw

    count, base = [0], apsw.vfs_names()[0]

    class File(apsw.VFSFile):
        def xSync(self, flags: int) -> None:
            count[0] += 1
            super().xSync(flags)

    class Counting(apsw.VFS):
        def xOpen(self, name, flags):
            return File(base, name, flags)

    count_syncs.keep = Counting("counting", base, makedefault=True)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", choices=DRIVERS)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--payload", type=int, default=1024, help="bytes in each tool result")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--count-syncs", action="store_true", help="exagent only")
    parser.add_argument("--postgres", metavar="URL", help="of an empty database")
    args = parser.parse_args()

    syncs = count_syncs() if args.count_syncs else [0]
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder, "store.db"), 3, args.concurrency, args.payload, args.postgres)
        with pkgutil.resolve_name(DRIVERS[args.driver])(work) as batch:
            timed(work, batch)
            work.turns, before, syncs[0] = args.turns, stored_bytes(work.database), 0
            samples = [timed(work, batch) for _ in range(args.repeats)]
            turns = args.turns * args.concurrency * args.repeats
            result = {"us_per_turn": round(statistics.median(samples), 1)}
            result |= {"syncs_per_turn": round(syncs[0] / turns, 3)} if args.count_syncs else {}
            result["bytes_per_turn"] = (stored_bytes(work.database) - before) // turns
    print(json.dumps(result))


if __name__ == "__main__":
    main()
