"""A conversation, and a session, that two processes compete for. Callers overlap freely."""

import asyncio
import random
from collections import Counter
from datetime import timedelta
from itertools import count, pairwise

from hypothesis import strategies as st

from exagent import (
    Agent,
    Budget,
    Done,
    ExAgentError,
    ModelError,
    OutOfTurn,
    Participant,
    QueueFull,
    StoreUnavailable,
    ToolCall,
    Window,
    tool,
)
from exagent.core.audit.pairs import check_pairs
from exagent.core.multi_run.shared_budget import Consumed
from exagent.journal.audit import audit_store
from exagent.journal.store import RunQuery
from exagent.runtime.host.machine import invoke
from exagent.testing import FunctionModel
from exagent.testing.simulation import moves
from exagent.testing.simulation.process import LEASE, Process
from exagent.testing.simulation.stage import PAUSES, Stage
from exagent.testing.simulation.story import events_of
from exagent.values.errors import AlreadyDecided, InvalidInput, InvariantViolated, NotFound, RunBusy

REFUSALS = (AlreadyDecided, InvalidInput, NotFound, OutOfTurn, QueueFull, RunBusy, StoreUnavailable)
LATER = timedelta(seconds=LEASE)


class Talk(Stage):
    urge_to_retry = 0
    """What a failed run adds to the weight of a retry."""

    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.granted = self.dice.choice([3, 1000])
        """The highest limit on steps that has been asked for."""
        self.budget, self.replies = Budget(steps=self.granted), 0
        self.paid, self.problems, self.tasks, self.numbers = Counter(), [], [], count()
        self.consumed = set()

        @tool(approval=seed % 2 == 0)
        def pay(reference: str):
            self.paid[reference] += 1

        window = Window(messages=5) if seed % 3 == 0 else None
        self.agent = self.with_more(
            Agent("agent", FunctionModel(self._model), tools=[pay], compaction=window)
        )
        self.processes = [Process(number, self, agents=[self.agent]) for number in range(2)]

    def with_more(self, agent):
        return agent

    @property
    def moves(self):
        return st.one_of(
            moves.move("act", moves.drivers, st.sampled_from(self.actions)),
            moves.move("step", moves.choices, st.sampled_from([None, "lost_request", "lost_ack"])),
            moves.move("crash", moves.drivers),
            moves.move("wait", st.sampled_from(PAUSES)),
        )

    def stored(self, process, append, reply):
        super().stored(process, append, reply)
        for event in events_of(append) if reply == "committed" and append.key.id == "it" else ():
            if isinstance(event, Consumed):
                assert event.run not in self.consumed, "each run is consumed once"
                self.consumed.add(event.run)

    def go_on(self, steps):
        for _ in range(steps):
            self.half_step(0)

    def start(self, number, call, then=lambda result: None):
        """`then` hears of the answer, which is when the caller may rely on it."""
        if not (process := self.processes[number]).halt and len(self.tasks) < 6:
            self.tasks.append((process.start(call(process.rt)), process, then))
            self.check()

    def crash(self, number):
        self.kill(self.processes[number])
        self.processes[number] = Process(number, self, agents=[self.agent])
        self.check()

    def operate(self, number):
        async def decide(rt):
            for request in await rt.pending():
                if request.kind == "approval":
                    await rt.approve(request.id, by="ops")
                else:
                    await rt.resolve(request.id, Done(), by="ops")

        self.start(number, decide)

    def retry(self, number):
        """This races with whoever takes the result of the failed turn."""

        async def retry(rt):
            for run in await rt.runs(status="failed", limit=1):
                await rt.retry(run.id, by="ops")
                self.reached["retried"] += 1

        self.start(number, retry)

    def has_runs(self, status):
        return bool(self.store.runs(RunQuery("default", (status,), limit=1)))

    def extend(self, number):
        self.granted += 3
        self.start(
            number,
            lambda rt: self.handle(rt).extend(Budget(steps=self.granted), by="ops"),
            lambda _: self.reached.update(["extended"]),
        )

    def limit(self, number):
        budget = self.dice.choice([Budget(steps=max(1, self.granted - 2)), Budget(tool_calls=99)])
        self.start(number, lambda rt: self.handle(rt).limit(budget, by="ops"))

    def storm(self, steps, seed):
        dice = random.Random(seed)
        for _ in range(steps):
            number, choice, busy = dice.randrange(2), dice.randrange(8), bool(self.calls())
            fault = dice.choice(["lost_request", "lost_ack"])
            weights, actions = zip(
                (70 * busy, (self.step, choice)),
                (20 * busy, (self.half_step, choice)),
                (5 * busy, (self.step, choice, fault)),
                (4, (self.wait, dice.choice(PAUSES))),
                (1.2, (self.crash, number)),
                (0.7, (self.freeze, number)),
                (2, (self.thaw, number)),
                (2, (self.wait_for_edge, choice, dice.randint(-1, 1))),
                (1 + 3 * self.has_runs("exhausted"), (self.extend, number)),
                (0.3, (self.limit, number)),
                (3, (self.operate, number)),
                (3 + self.urge_to_retry * self.has_runs("failed"), (self.retry, number)),
                (14, (self.act, number, dice.choice(self.actions))),
                strict=True,
            )
            ((move, *arguments),) = dice.choices(actions, weights)
            move(*arguments)

    def half_step(self, choice):
        self.step(choice, whole=False)

    def ask(self, call):
        """With the faults over."""
        answers = []
        self.run_dry()
        self.start(0, call, answers.append)
        self.run_dry()
        return answers[0]

    def settle(self):
        self.is_calm = True
        for number in range(2):
            self.thaw(number)
        for _ in range(100):
            self.run_dry()
            self.granted += 100
            self.extend(0)
            self.run_dry()
            self.wait(LEASE + 1)
            self.operate(0)
            if self.ask(self.finish):
                break
        else:
            raise AssertionError("live: it never settled")
        assert [found for found in audit_store(self.store) if found[1]] == []
        assert set(self.paid.values()) <= {1}, "at-most-once"
        events = self.ask(lambda rt: rt.events("it"))
        runs = {
            run.id: self.ask(lambda rt, id=run.id: rt.get(id))
            for run in self.ask(lambda rt: rt.runs(limit=None))
        }
        taken = [event.data["run"] for event in events if event.type == "consume"]
        reported = [event.data["run"] for event in events if event.type == "report"]
        assert sorted(taken + reported) == sorted(runs), "each run is consumed once"
        usage = self.ask(lambda rt: self.handle(rt).get()).usage
        assert usage.tokens == sum(run.usage.tokens for run in runs.values())
        statuses = {e.data["run"]: e.data["status"] for e in events if e.type == "consume"}
        assert statuses == {id: runs[id].status for id in taken}, "final: once it is consumed"
        self.reached.update(f"run {run.status}" for run in runs.values())
        self.judge([runs[id] for id in taken], events)

    def is_waited_for(self):
        return bool(self.tasks)

    def check(self):
        self.reached["steps"] += 1
        assert not self.problems, self.problems
        self.check_for_dead_ends(self.store.runs(RunQuery("default", limit=1)))
        for entry in [each for each in self.tasks if each[0].done()]:
            self.tasks.remove(entry)
            task, process, then = entry
            try:
                then(task.result())
            except REFUSALS as refusal:
                self.reached[type(refusal).__name__] += 1
            except (asyncio.CancelledError, ExAgentError):
                if not process.is_dead:
                    raise

    def close(self):
        super().close()
        for task, *_ in self.tasks:
            task.cancelled() or task.exception()

    async def _model(self, request):
        try:
            check_pairs(request.messages)
        except InvariantViolated as violation:
            self.problems.append(violation)
        roll = await invoke(self.dice.random)
        if roll < 0.05:
            raise ModelError("refused")
        self.replies += 1
        if self.replies > self.granted:
            self.problems.append("ceiling: the turns together have gone past their budget")
        unique = f"r{next(self.numbers)}"
        return (
            ToolCall("pay", {"reference": unique}, "same")
            if roll < 0.4 and not request.step
            else unique
        )


class ChatWorld(Talk):
    urge_to_retry = 20  # A failed turn is soon sealed.
    actions = (
        "chat",
        "chat",
        "send",
        "send",
        "send_later",
        "steer",
        "steer",
        "again",
        "resume",
        "follow",
        "work",
        "abort",
        "reset",
    )

    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.sent, self.accepted, self.options = {}, [], {}

    def handle(self, rt):
        options = {"queue": 4, "budget": self.budget, "labels": {"user": "u7"}, **self.options}
        return rt.conversation(self.agent, "it", **options)

    def act(self, number, action):
        if action == "work":
            self.start(number, lambda rt: rt.work(until_idle=True))
        elif action == "follow":
            self.start(number, self.follow)
        elif action in ("resume", "abort", "reset"):
            self.start(number, lambda rt: getattr(self.handle(rt), action)())
        elif action != "again" or self.sent:
            id = (
                self.dice.choice(list(self.sent)) if action == "again" else f"m{next(self.numbers)}"
            )
            how, _ = self.sent.setdefault(id, (action, list(self.accepted)))
            method, options = ("send", {"at": LATER}) if how == "send_later" else (how, {})
            self.start(
                number,
                lambda rt: getattr(self.handle(rt), method)(id, id=id, **options),
                lambda _: self.accepted.append(id),
            )

    async def follow(self, rt):
        """Go on with the latest turn as any other run."""
        for run in await rt.runs(limit=1):
            await rt.resume(run.id, wait=True)

    async def finish(self, rt):
        """Only a worker goes on with it, so nothing is left that needs its sender."""
        await rt.work(until_idle=True)
        return (await self.handle(rt).get()).status == "idle"

    def judge(self, runs, events):
        said = [m.content for run in runs for m in run.messages if m.role == "user"]
        said = [text for text in said if text in self.sent]
        assert len(said) == len(set(said)), "no message is answered twice"
        assert set(self.accepted) <= set(said), "no accepted message is lost"
        for id in said:
            how, earlier = self.sent[id]
            self.reached["heard"] += id not in [run.messages[0].content for run in runs]
            for other in earlier if how != "steer" else ():
                is_in_order = said.index(other) <= said.index(id)
                assert is_in_order or self.sent[other][0] == "send_later", "turns keep their order"
        times = {e.data["id"]: e.data.get("at") for e in events if e.type == "queue"}
        for event in (each for each in events if each.type == "due"):
            assert round(event.at.timestamp() * 1000) >= times[event.data["message"]], "not-early"
        check_pairs(self.ask(lambda rt: self.handle(rt).history()))


class SessionWorld(Talk):
    actions = (
        *["take_turn", "run_agents"] * 4,
        "update_state",
        "again",
        "handoff",
        "join",
        "leave",
        "pause",
        "resume",
        "resume",
    )

    def __init__(self, database, seed):
        super().__init__(database, seed)
        self.bot = Participant(self.agent, apply=lambda log, output: [*log, ["agent", output]])
        self.sent, self.accepted = {}, set()

    def handle(self, rt):
        return rt.session("it", participants=["a", self.bot, "b"], state=[], budget=self.budget)

    def act(self, number, action):
        who = self.dice.choice(["a", "b", "agent"])
        if action in ("take_turn", "update_state", "again"):
            id = (
                self.dice.choice(list(self.sent))
                if action == "again" and self.sent
                else f"m{next(self.numbers)}"
            )
            how, by = self.sent.setdefault(id, (action.replace("again", "take_turn"), who))
            calls = count()

            def change(log):
                if next(calls):
                    self.problems.append("a change function was run again")
                log.append([by, id])

            self.start(
                number,
                lambda rt: getattr(self.handle(rt), how)(by, change, id=id),
                lambda _: self.accepted.add(id),
            )
        else:
            arguments = {
                "handoff": [who, "agent"],
                "join": [self.bot if who == "agent" else who],
                "leave": [who],
            }
            options = {"max_turns": 2} if action == "run_agents" else {}
            self.start(
                number,
                lambda rt: getattr(self.handle(rt), action)(*arguments.get(action, ()), **options),
            )

    async def finish(self, rt):
        session = self.handle(rt)
        await session.resume()
        await session.run_agents(max_turns=1)
        return (await session.get()).run_id is None

    def judge(self, runs, events):
        log = self.ask(lambda rt: self.handle(rt).get()).state
        ids = [id for _, id in log]
        assert (len(ids), self.accepted - set(ids)) == (len(set(ids)), set()), "each action once"
        outputs = {run.output for run in runs if run.status == "succeeded"}
        assert set(ids) <= outputs | self.sent.keys()
        self.reached["applied"] += len(outputs & set(ids))
        current, is_open, states = None, True, [[]]
        for event in events:
            current = event.data.get("to") if event.type == "pass" else current
            is_open = event.data["status"] == "open" if event.type == "switch" else is_open
            if event.type == "update":
                assert (event.data["state"][-1][0], is_open) == (current, True), "in turn"
                states.append(event.data["state"])
        assert all(after[:-1] == before for before, after in pairwise(states)), "no lost update"
