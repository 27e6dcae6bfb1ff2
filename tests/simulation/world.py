"""One run, three processes and an outside world, with every invariant checked at every step."""

import asyncio
import random
from contextlib import suppress

from exagent import (
    NOT_DONE,
    AlreadyDecided,
    DeclaredDead,
    Done,
    InvalidInput,
    MayStillLand,
    NotFound,
    Run,
    RunBusy,
    StillAlive,
    StoreUnavailable,
)
from exagent.journal.store import Key
from exagent.values.runs import FINAL
from tests.simulation.bank import Bank
from tests.simulation.machine import LEASE, Process
from tests.simulation.stage import PAUSES, Stage
from tests.simulation.witness import Witness

KEY = Key("default", "r")
OPERATOR = 2
REFUSALS = (
    DeclaredDead,
    StillAlive,
    AlreadyDecided,
    InvalidInput,
    MayStillLand,
    NotFound,
    RunBusy,
    StoreUnavailable,
)


class World(Stage):
    """Processes 0 and 1 drive the run, and process 2 operates. A subclass says what runs."""

    daring = ("force",) * 3
    charges = ()
    retries = 0
    """How often the operator may retry the run."""

    def __init__(self, store, seed):
        super().__init__(store, seed)
        self.witness, self.bank = Witness(self, KEY), Bank(self)
        self.versions = [0, 0, 0]
        self.processes = [Process(number, self) for number in range(3)]
        self.tasks = [None, None, None]
        self.seen = None
        self.unproven, self.declared = [], set()
        """The names of processes that have died with no proof, and of those declared dead."""

    # What a subclass supplies

    def begin(self, rt, version):
        """The coroutine that starts or continues the run, with this version of the code."""
        raise NotImplementedError

    def more_budget(self):
        raise NotImplementedError

    def less_budget(self):
        return None

    def work(self, number):
        """Go on with the run as a worker would."""
        self.drive(number)

    def contract(self, tool, version):
        """What an approval of this tool is bound to."""
        return tool.policy.contract

    # Steps

    @property
    def state(self):
        return self.witness.state

    def executed(self, call):
        self.witness.executed(call)

    def time_passed(self):
        self.bank.time_passed()

    def is_waited_for(self):
        return any(self.tasks)

    def drive(self, number):
        process = self.processes[number]
        self._call(number, lambda: self.begin(process.rt, self.versions[number]))

    def interrupt(self, number):
        if self.tasks[number] and not self.processes[number].frozen:
            self.reached["interrupt"] += 1
            self.note("left", self.processes[number])
            self.tasks[number].cancel()
            self.processes[number].work()
            self.check()

    def crash(self, number, version=None, with_proof=True):
        """Kill a process, and start another in its place."""
        self.note("crashed", self.processes[number], version=version)
        self.processes[number].kill(with_proof)
        self.unproven += [] if with_proof else filter(None, [self.processes[number].name])
        if task := self.tasks[number]:
            task.cancelled() or task.exception()
        self.versions[number] = self.versions[number] if version is None else version
        self.processes[number], self.tasks[number] = Process(number, self), None
        self.check()

    def look(self, choice):
        """The operator reads a request, and what the outside world says of it now."""
        if requests := sorted(self.state.pending):
            request = self.state.pending[requests[choice % len(requests)]].request
            finding = self.bank.finding(request.idempotency_key)
            if request.kind != "uncertain" or finding is not None:
                self.seen = request, finding, self.witness.contract_shown(request)
                self.note("looked", finding=finding, request=request)

    def decide(self, how="approve"):
        """The operator acts on what it last saw, however long ago that was."""
        if self.seen is None:
            return
        (request, finding, contract), rt, by = self.seen, self.processes[OPERATOR].rt, "o" * 256
        if request.kind == "question":
            self._call(OPERATOR, lambda: rt.answer(request.id, self.bank.value(), by=by))
        elif request.kind == "diverged":
            ruling = self.dice.choice(request.question.options)
            self._call(OPERATOR, lambda: rt.answer(request.id, ruling, by=by))
        elif request.kind == "uncertain":
            outcome = Done(self.bank.value()) if finding else NOT_DONE
            if how == "force" and not finding:
                self.bank.forced.add(request.idempotency_key)
            force = how in ("force", "certain")
            self._call(OPERATOR, lambda: rt.resolve(request.id, outcome, by=by, force=force))
        elif how in ("deny", "stop"):
            reason = "no" * 2000
            self._call(
                OPERATOR, lambda: rt.deny(request.id, by=by, reason=reason, stop=how == "stop")
            )
        else:
            edit = {"cents": 1} if how == "edit" else None
            self.witness.approved.append(
                (request.idempotency_key, contract, request.args | (edit or {}))
            )
            self._call(OPERATOR, lambda: rt.approve(request.id, by=by, args=edit))

    def cancel(self):
        rt = self.processes[OPERATOR].rt
        self._call(OPERATOR, lambda: rt.cancel("r", by="o" * 256, reason="why" * 999))

    def retry(self):
        if self.state.retries < self.retries:
            rt = self.processes[OPERATOR].rt
            self._call(OPERATOR, lambda: rt.retry("r", by="o" * 256))

    def declare(self):
        """The operator vouches for the death of a process that has left no proof."""

        async def declare(name):
            with suppress(NotFound):  # It died before it was ever listed.
                await self.processes[OPERATOR].rt.declare_dead(name, by="ops")
                self.declared.add(name)
                self.reached["declared"] += 1
            self.unproven.remove(name)

        if self.unproven:
            self._call(OPERATOR, lambda: declare(self.unproven[0]))

    def extend(self):
        rt = self.processes[OPERATOR].rt
        self._call(OPERATOR, lambda: rt.extend("r", self.more_budget(), by="ops"))

    def limit(self):
        if budget := self.less_budget():
            rt = self.processes[OPERATOR].rt
            self._call(OPERATOR, lambda: rt.limit("r", budget, by="ops"))

    def storm(self, steps, seed):
        """Random steps, weighted so that the run gets somewhere between its faults."""
        dice = random.Random(seed)
        for _ in range(steps):
            if self._has_ended() and not self.calls():
                return
            moves = self.moves(dice, dice.randrange(2), dice.randrange(8))
            (move,) = dice.choices([move for _, move in moves], [weight for weight, _ in moves])
            move()

    def moves(self, dice, number, choice):
        busy, waiting = bool(self.calls()), bool(self.state.pending)
        how = dice.choice(["approve"] * 6 + ["edit", "edit", "deny", "stop", *self.daring])
        return [
            (60 * busy, lambda: self.step(choice)),
            (25 * busy, lambda: self.step(choice, whole=False)),
            (5 * busy, lambda: self.step(choice, dice.choice(["lost_request", "lost_ack"]))),
            (12, lambda: self.drive(number) if choice > 1 else self.work(number)),
            (8, lambda: self.wait(dice.choice(PAUSES))),
            (1.5, lambda: self.crash(dice.randrange(3), dice.choice([None, 0, 1]), choice > 1)),
            (3 * bool(self.unproven), self.declare),
            (8 * self.state.may_retry, self.retry),
            (0.7, lambda: self.interrupt(number)),
            (1.5, lambda: self.freeze(number, True)),
            (2, lambda: self.freeze(number, False)),
            (8 * waiting, lambda: self.look(choice)),
            (1 + 7 * waiting, lambda: self.decide(how)),
            (0.25, self.cancel),
            (0.4, self.limit),
            (0.3 + 10 * (self.state.status == "exhausted"), self.extend),
        ]

    def settle(self):
        """live: with the faults over, workers and an operator who reads `attention` end the run."""
        self.calm = True
        for number in range(3):
            self.freeze(number, False)
        for _ in range(400):
            self.run_dry()
            if self._has_ended():
                return self.witness.finish()
            self.declare()
            self.run_dry()
            kinds = {each.kind for each in self.attention()}
            self.look(0)
            self.decide()
            self.run_dry()
            if "exhausted" in kinds:
                self.extend()
            elif "failed" in kinds:
                self.retry()
                self.run_dry()
                self.retries *= self.state.status != "failed"  # It may lack time or bytes.
            self.run_dry()
            self.wait(900 if "outage" in kinds else LEASE + 1)
            self.run_dry()
            needs_resume = kinds & {"crash_loop", "no_progress"} or not self.state.lifetime
            self.drive(0) if needs_resume else self.work(0)
        raise AssertionError(f"live: the run never settled: {self.state}")

    def _has_ended(self):
        state = self.state
        will_be_retried = state.may_retry and state.retries < self.retries
        return state.status in FINAL and not (state.pending or will_be_retried)

    def check(self):
        self.reached["steps"] += 1
        for number, task in enumerate(self.tasks):
            if task and task.done():
                self.tasks[number] = None
                self.note("left", self.processes[number])
                try:
                    if isinstance(result := task.result(), Run):
                        self.witness.was_returned(result)
                except asyncio.CancelledError:
                    pass
                except REFUSALS as refusal:
                    self.reached[type(refusal).__name__] += 1
        self.witness.check()

    def close(self):
        super().close()
        for task in filter(None, self.tasks):
            task.cancelled() or task.exception()

    def _call(self, number, coroutine):
        if self.tasks[number] is None and not self.processes[number].frozen:
            self.tasks[number] = self.processes[number].start(coroutine())
            self.check()
