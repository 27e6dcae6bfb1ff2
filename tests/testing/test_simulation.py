"""The state machines and the strategy, as a user would run them on an agent or a store."""

import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from hypothesis import Phase, given, settings
from hypothesis.stateful import initialize, invariant, run_state_machine_as_test

from exagent import NOT_DONE, Agent, Budget, DefinitionError, Done, ToolCall, tool
from exagent.journal import MemoryStore, SQLiteStore
from exagent.testing import ScriptedModel
from exagent.testing.simulation import AgentMachine, StoreMachine, schedules
from exagent.testing.simulation.random_agents import AgentWorld, Plan
from exagent.testing.simulation.stage import Database

SHRINKING = [Phase.generate, Phase.shrink]


def run_machine(machine, examples=100, phases=(Phase.generate,)):
    options = settings(machine.TestCase.settings, max_examples=examples, phases=phases)
    run_state_machine_as_test(machine, settings=options)


def story_of(error):
    (story,) = (note for note in error.__notes__ if note.startswith("What happened:"))
    return story.splitlines()[1:]


def shop(*, is_atomic=True, is_async=False, **options):
    """An agent that pays once. Its world is a list of payments and a list of receipts."""

    def pay(ctx):
        ctx.deps["paid"].append(ctx.idempotency_key)
        ctx.deps["receipts"].append(ctx.idempotency_key)

    async def pay_soon(ctx):
        ctx.deps["paid"].append(ctx.idempotency_key)
        ctx.deps["receipts"].append(ctx.idempotency_key)

    def find(ctx):
        found = ctx.idempotency_key in ctx.deps["paid" if is_atomic else "receipts"]
        return Done() if found else NOT_DONE

    paying = tool(pay_soon if is_async else pay, name="pay", **options)
    paying.reconcile(settle=60)(find)
    return Agent("shop", ScriptedModel([ToolCall("pay"), "Paid."]), tools=[paying])


def machine_for(agent):
    class Shop(AgentMachine):
        root, input = agent, "Pay"

        def make_deps(self):
            return {"paid": [], "receipts": []}

        @invariant()
        def nobody_is_paid_twice(self):
            assert len(self.deps["paid"]) <= 1, "paid twice"

        def settled(self, run):
            assert (run.status, len(self.deps["paid"])) == ("succeeded", 1), "paid twice, or never"

    return Shop


@pytest.mark.parametrize("is_async", [False, True])
def test_a_sound_agent_passes_and_nothing_is_logged(is_async, caplog):
    run_machine(machine_for(shop(approval=True, is_async=is_async)))
    assert caplog.messages == []


@pytest.mark.parametrize("is_async", [False, True])
def test_a_crash_inside_a_tool_finds_a_reconciler_that_looks_in_the_wrong_place(is_async):
    with pytest.raises(AssertionError, match="paid twice") as found:
        run_machine(machine_for(shop(is_atomic=False, is_async=is_async)), examples=1)
    story = story_of(found.value)
    assert any("is killed inside pay" in line for line in story)
    assert len(story) < 15


def append(ctx, to="paid"):
    ctx.deps[to].append(1)


class Appender:
    def __call__(self, ctx):
        ctx.deps["paid"].append(1)


def through_ctx_run(child):
    async def parent(ctx):
        return await ctx.run(child, {})

    return tool(parent, effect="idempotent")


@pytest.mark.parametrize("wrap", [lambda it: it, through_ctx_run])
@pytest.mark.parametrize("function", [append, partial(append, to="paid"), Appender()])
def test_a_write_that_is_wrongly_declared_idempotent_is_always_found(function, wrap):
    machine = machine_for(wrap(tool(function, name="pay", effect="idempotent")))
    machine.input = {}
    with pytest.raises(AssertionError, match="paid twice") as found:
        run_machine(machine, examples=1)
    assert any(line.endswith("as it returns") for line in story_of(found.value))


def test_a_crash_leaves_no_lock_held_and_a_childs_settle_and_a_real_date_are_respected():
    lock = threading.Lock()

    @tool
    def pay(ctx):
        assert not lock.locked()
        with lock:
            try:
                ctx.deps["paid"].append(1)
            finally:
                ctx.deps["receipts"].clear()
        lock.acquire()
        try:
            ctx.deps["receipts"].append(1)
        finally:
            lock.release()

    pay.reconcile(settle=3600)(lambda ctx: Done() if ctx.deps["paid"] else NOT_DONE)

    class Locking(machine_for(through_ctx_run(pay))):
        @initialize()
        def prepare(self):
            self.input, self.options = {}, {"deadline": datetime.now(UTC) + timedelta(days=2)}

    run_machine(Locking, examples=5)
    assert not lock.locked()


async def never_awaited(self, *args): ...


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"settle": print}, "Call it `settled`"),
        ({"teardown": print}, "Call it `settled`"),
        ({"deps": []}, "Call it `make_deps`"),
        ({"settled": never_awaited}, "must not be async"),
        ({"decide": print}, "must be async"),
        ({"make_store": lambda *_: MemoryStore()}, "the given clock"),
        ({"root": tool(append, effect="read", retries=0)}, "(?s)tests nothing.*TypeError"),
    ],
)
def test_a_mistake_that_would_make_a_test_unable_to_fail_is_named(members, said):
    with pytest.raises(DefinitionError, match=said):
        run_machine(type("Mine", (AgentMachine,), {"root": tool(lambda: 1, name="one"), **members}))


@given(schedules())
def test_a_schedule_drives_a_run_to_where_it_settles(schedule):
    world = {"paid": [], "receipts": []}
    run = schedule.run(shop(approval=True), "Pay", deps=world, budget=Budget(steps=50))
    assert (run.status, run.output, len(world["paid"])) == ("succeeded", "Paid.", 1)


@settings(max_examples=20)
@given(schedules())
def test_a_request_that_is_left_undecided_ends_the_schedule(schedule):
    async def ignore(rt, request): ...

    run = schedule.run(shop(approval=True), "Pay", decide=ignore)
    assert (run.status, len(run.pending)) == ("needs_human", 1)


class ForgetsReceipts(MemoryStore):
    def append(self, appends):
        return ["revision" if each == "replayed" else each for each in super().append(appends)]


class RenewsForAnybody(MemoryStore):
    def renew(self, leases):
        heads = self.heads([each.key for each in leases])
        super().renew(leases)
        return [head.revision for head in heads]


class NeverRenews(MemoryStore):
    def renew(self, leases):
        return super().renew([each._replace(lease_ms=1) for each in leases])


class TakesSilenceForDeath(MemoryStore):
    def is_dead(self, process):
        return True


class LosesRequests(MemoryStore):
    def requests(self, query):
        return []


def machine_on(store):
    class OnStore(StoreMachine):
        def make_store(self, clock, folder):
            return store(clock=clock)

    return OnStore


@pytest.mark.parametrize(
    ("store", "invariant"),
    [
        (ForgetsReceipts, "sequence"),
        (RenewsForAnybody, "one-owner"),
        (NeverRenews, "one-owner"),
        (TakesSilenceForDeath, "one-owner|no-invention"),
        (LosesRequests, "live"),
    ],
)
def test_a_fault_that_is_planted_in_a_store_is_found(store, invariant):
    with pytest.raises(AssertionError, match=invariant):
        run_machine(machine_on(store), examples=300)


def test_a_fault_of_a_store_shrinks_to_a_short_story():
    with pytest.raises(AssertionError, match="a stored commit was refused") as found:
        run_machine(machine_on(ForgetsReceipts), phases=SHRINKING)
    story = story_of(found.value)
    assert any(line.endswith("loses the acknowledgement") for line in story)
    assert len(story) < 8


def test_a_store_with_a_connection_for_each_process_passes():
    class OnFile(StoreMachine):
        def make_store(self, clock, folder):
            return SQLiteStore(folder / "runs.db", clock=clock)

        def connect(self, store, clock, folder):
            return self.make_store(clock, folder)

    run_machine(OnFile, examples=20)


@pytest.mark.parametrize(("base", "lacks"), [(AgentMachine, "root"), (StoreMachine, "make_store")])
def test_a_machine_that_is_not_told_what_to_test_says_so(base, lacks):
    with pytest.raises(DefinitionError, match=lacks):
        run_machine(type("Mine", (base,), {}))


class WithoutRoster:
    def __init__(self, clock):
        self._store = MemoryStore(clock=clock)

    def __getattr__(self, name):
        if name in ("announce", "processes", "declare_dead"):
            raise AttributeError(name)
        return getattr(self._store, name)


def test_a_store_that_does_not_list_its_processes_always_has_proof_of_a_death():
    database = Database(lambda clock, folder: WithoutRoster(clock))
    with closing(AgentWorld(database, 0, Plan(script=[[ToolCall("write")]]))) as world:
        while not world.bank.working.total():
            world.go_on(1)
        world.crash(0, with_proof=False)
        world.settle()
