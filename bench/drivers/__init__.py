"""One driver for each runtime: a context manager that takes a `Workload` and gives a `Batch`."""

DRIVERS = {
    "exagent": "bench.drivers.ours:asynchronous",
    "exagent-blocking": "bench.drivers.ours:blocking",
    "exagent-account": "bench.drivers.ours:on_an_account",
    "exagent-memory": "bench.drivers.ours:in_memory",
    "dbos": "bench.drivers.dbos_loop:durable",
    "langgraph-delta": "bench.drivers.langgraph_loop:delta",
    "langgraph-nosnap": "bench.drivers.langgraph_loop:without_snapshots",
    "langgraph-memory": "bench.drivers.langgraph_loop:in_memory",
    "raw-sqlite": "bench.drivers.floor:two_commits",
}
