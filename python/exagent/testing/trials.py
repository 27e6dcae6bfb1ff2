"""Runs the user's own agent with a fault at every commit, one after another."""

import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias, Unpack, get_args

from exagent.blocking import Runtime
from exagent.core import EMPTY, State, ToolJob
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.journal import MemoryStore
from exagent.journal.audit import audit_record
from exagent.journal.record import Record, catch_up
from exagent.journal.store import Key
from exagent.runtime.api.inputs import StartOptions
from exagent.testing.clock import TestClock
from exagent.testing.faults import Fault, FaultyStore, InjectedFault, SimulatedCrash
from exagent.values.errors import DefinitionError, ExAgentError
from exagent.values.runs import Request, Run

Decider: TypeAlias = Callable[[Runtime, Request], object]

MAX_ROUNDS = 1000


def approve_all(rt: Runtime, request: Request) -> None:
    if request.kind == "approval":
        rt.approve(request.id, by="trial")


class Trial:
    """A test of one fault at one commit of a run.

    Reset whatever your tools change, call `run`, and then assert on what the tools did.
    """

    def __init__(self, fault: Fault, commit: int) -> None:
        self.fault, self.commit = fault, commit
        self.reached: bool | None = None
        """Whether the run got as far as the commit with the fault. It is None before `run`."""

    def __repr__(self) -> str:
        return f"<{self.fault} at commit {self.commit}>"

    def run(
        self,
        root: Runnable,
        input: Any,
        *,
        decide: Decider = approve_all,
        deps: object = None,
        **options: Unpack[StartOptions],
    ) -> Run[Any]:
        """Drive a run in memory until it is final, or waits for what `decide` leaves undecided.

        A crash is simulated in this process, and a new runtime takes over. Time is skipped until
        reconcilers have settled, and the journal is checked against the invariants.
        """
        if inspect.iscoroutinefunction(decide):
            raise DefinitionError("`decide` must not be async, since it gets a blocking Runtime.")
        options["id"] = id = options.get("id") or "trial"
        with TestClock() as clock, _quiet_about_injected_faults():
            store = MemoryStore(clock=clock)
            faulty = FaultyStore(store, {self.commit: self.fault})
            skip = partial(_skip_settling, store, key := Key("default", id.strip()), clock)
            try:
                with Runtime(faulty, deps=deps) as rt:
                    run = _drive(rt, skip, root, input, decide, options)
            except SimulatedCrash:
                faulty.has_left.wait()
                with Runtime(store, deps=deps) as rt:
                    run = _drive(rt, skip, root, input, decide, options)
        self.reached = bool(faulty.injected)
        audit_record(store, key)
        return run


def fault_trials() -> Iterator[Trial]:
    """Yield a trial for each kind of fault at each commit, until the run has no more commits.

    The faults are a crash before the commit, a crash after it, a lost request and a lost
    acknowledgement. The run never reaches the last trial's commit, so that trial has no fault.
    """
    for commit in itertools.count(1):
        for fault in get_args(Fault):
            trial = Trial(fault, commit)
            yield trial
            if trial.reached is None:
                raise ExAgentError(f"Call run() on each trial: {trial} was skipped.")
            if not trial.reached:
                return


@contextmanager
def _quiet_about_injected_faults() -> Iterator[None]:
    """What the user's own code raises is still logged."""

    def is_news(record: logging.LogRecord) -> bool:
        return not any(isinstance(each, InjectedFault) for each in record.args or ())

    logging.getLogger("exagent").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("exagent").removeFilter(is_news)


def is_settling(state: State) -> bool:
    """Whether a reconciler has been asked too early for its `NOT_DONE` to count."""
    jobs = (each for each in state.jobs.values() if isinstance(each, ToolJob) and each.unknown)
    is_early = any(job.unknown_ended_at and job.consulted and not job.consulted[1] for job in jobs)
    return is_early and state.status == "uncertain"


def _drive(
    rt: Runtime,
    skip: Callable[[], bool],
    root: Runnable,
    input: Any,
    decide: Decider,
    options: StartOptions,
) -> Run[Any]:
    start: Any = rt.run if isinstance(root, AgentOrFlow) else rt.call
    for _ in range(MAX_ROUNDS):
        run: Run[Any] = start(root, input, **options)
        if skip():
            continue
        for request in run.pending:
            decide(rt, request)
        after = rt.get(run.id)
        if after.status != "ready":
            return after
    raise ExAgentError(f"The run still goes on after {MAX_ROUNDS} rounds of decisions.")


def _skip_settling(store: MemoryStore, key: Key, clock: TestClock) -> bool:
    """Move the clock to when a reconciler is to be asked again, if one is."""
    found = store.read(key)
    state = catch_up(Record(key), *found).state if found else EMPTY
    if alarm := is_settling(state) and state.alarm:
        clock.advance(max(0, alarm - clock()) / 1000)
    return bool(alarm)
