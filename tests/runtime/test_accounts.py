"""Budgets across runs. What was spent is counted outside: at the model, and in the bank."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from exagent import (
    Agent,
    AsyncRuntime,
    Budget,
    Context,
    DefinitionError,
    InvalidInput,
    Map,
    ModelResponse,
    ModelUnavailable,
    NotAuthorized,
    NotFound,
    Price,
    Runtime,
    ToolCall,
    UnknownPrice,
    Usage,
    tool,
    workflow,
)
from exagent.core.multi_run.account_rules import end_of_period
from exagent.journal import MemoryStore, export
from exagent.journal.audit import audit_store
from exagent.journal.store import ACCOUNTS, EntryQuery, Key, wall_clock
from exagent.models import OpenAIChat
from exagent.testing import FunctionModel, ScriptedModel, TestClock
from tests.support import scripted, until

HELLO = scripted(["Hi."])


def ms(*when):
    return round(datetime(*when, tzinfo=UTC).timestamp() * 1000)


class Clock:
    """A store's clock that runs as the real one does, and can be set."""

    def __init__(self, *when):
        self.set(*when)

    def set(self, *when):
        self._offset = ms(*when) - wall_clock()

    def __call__(self):
        return wall_clock() + self._offset


def paying(bank, dollars=2, **options):
    def pay(ctx: Context, input: object = None):
        bank.append(ctx.run_id)

    return tool(pay, max_usd=dollars, repeatable=True, **options)


def counting(requests, name="model", **options):
    def respond(request):
        requests.append(name)
        return "Hi."

    return FunctionModel(respond, name=name, **options)


def test_runs_of_any_namespace_share_an_account_and_stop_at_its_limit(rt, bank):
    pay = paying(bank)
    rt.set_account("acme", Budget(usd=5), per="month", by="ops")
    runs = [rt.scoped(name).call(pay, id=name, accounts=["acme"]) for name in "abc"]
    assert bank == ["a", "b"]
    assert (runs[2].status, runs[2].reason) == ("exhausted", "account_budget")
    assert "'acme'" in runs[2].detail
    assert "usd=$5.00 per month, of which $4.00" in runs[2].detail
    account = rt.account(" acme ")
    assert (account.limit, account.per, account.set_by) == (Budget(usd=5), "month", "ops")
    assert (account.spent.usd, account.spent.effects, account.reserved.usd) == (4, 2, 0)
    assert (account.resets_at.day, rt.accounts()) == (1, [account])
    assert rt.namespaces() == ["a", "b", "c"]
    (item,) = rt.scoped("c").attention()
    assert (item.kind, item.account, item.namespace) == ("exhausted", "acme", "c")
    assert "exagent account acme --usd NEW_TOTAL --namespace c" in item.next_step


def test_a_run_goes_on_by_itself_when_the_limit_is_raised_and_the_period_is_kept(store, bank):
    with Runtime(store, agents=[pay := paying(bank)]) as rt:
        rt.set_account("acme", Budget(usd=1), per="Day ", by="ops")
        assert rt.call(pay, id="r", accounts="acme").status == "exhausted"
        assert rt.set_account("acme", Budget(usd=2), by="ops").per == "day"
        assert (rt.work(until_idle=True), rt.get("r").status, bank) == (1, "succeeded", ["r"])


def test_a_run_goes_on_by_itself_when_the_period_ends_by_the_stores_clock(bank):
    clock = Clock(2031, 2, 28, 23, 0)
    with Runtime(MemoryStore(clock=clock), agents=[pay := paying(bank)]) as rt:
        rt.set_account("acme", Budget(usd=2), per="month", by="ops")
        assert [rt.call(pay, id=id, accounts=["acme"]).status for id in "ab"][1] == "exhausted"
        assert rt.account("acme").resets_at == datetime(2031, 3, 1, tzinfo=UTC)
        clock.set(2031, 3, 1)
        assert rt.account("acme").spent.usd == 0
        rt.work(until_idle=True)
        assert (bank, rt.account("acme").spent.usd) == (["a", "b"], 2)


def test_a_worker_whose_clock_is_behind_the_stores_does_not_ask_an_account_without_end(bank):
    store = MemoryStore(clock=lambda: wall_clock() + 3_600_000)
    with Runtime(store, agents=[pay := paying(bank)]) as rt:
        rt.set_account("acme", Budget(usd=1), by="ops")
        run = rt.call(pay, id="r", accounts=["acme"], deadline=timedelta(seconds=10))
        assert run.status == "exhausted"
        assert rt.work(until_idle=True) == 0
        (head,) = store.heads([Key("default", "r")])
        assert (head.fence, head.listing.status, bank) == (2, "exhausted", [])


@pytest.mark.parametrize(
    ("per", "end"),
    [
        ("minute", (2027, 12, 31, 22, 31)),
        ("hour", (2027, 12, 31, 23)),
        ("day", (2028, 1, 1)),
        ("month", (2028, 1, 1)),
    ],
)
def test_periods_are_calendar_ones(per, end):
    assert end_of_period(per, ms(2027, 12, 31, 22, 30, 59)) == ms(*end)
    assert end_of_period(per, ms(*end) - 1) == ms(*end) < end_of_period(per, ms(*end))


def test_work_is_charged_to_the_period_that_admitted_it():
    clock = Clock(2031, 1, 1, 10)

    @tool(max_usd=2)
    def slow():
        clock.set(2031, 1, 2)

    with Runtime(MemoryStore(clock=clock)) as rt:
        rt.set_account("acme", Budget(usd=2), per="day", by="ops")
        assert rt.call(slow, accounts=["acme"]).status == "succeeded"
        assert rt.account("acme").spent.usd == 0


def test_a_grant_from_two_accounts_lapses_with_the_period_that_ends_first():
    with TestClock() as clock, Runtime(MemoryStore(clock=clock), lease=600) as rt:

        def model(request):
            if len(request.messages) > 1:
                return "Done."
            clock.advance(0.8)  # A grant lasts for a second, unless a period ends.
            return ToolCall("look")

        agent = Agent("a", FunctionModel(model), tools=[tool(lambda: 1, name="look")])
        rt.set_account("acme", Budget(steps=1000), per="month", by="ops")
        rt.set_account("rate", Budget(steps=1000), per="hour", by="ops")
        clock.advance((end_of_period("hour", clock()) - clock()) / 1000 - 0.75)
        rt.run(agent, "Go", accounts=["acme", "rate"])
        assert rt.account("rate").spent.steps >= 1


def test_a_longer_period_keeps_what_is_spent_until_its_own_end(bank):
    clock = Clock(2031, 1, 10)
    with Runtime(MemoryStore(clock=clock)) as rt:
        rt.set_account("acme", Budget(usd=3), per="day", by="ops")
        rt.call(paying(bank), id="a", accounts=["acme"])
        rt.set_account("acme", Budget(usd=3), per="month", by="ops")
        clock.set(2031, 1, 31)
        assert (rt.call(paying(bank), accounts=["acme"]).status, bank) == ("exhausted", ["a"])


def test_a_run_waits_in_place_for_a_limit_by_the_minute_and_holds_nothing_meanwhile():
    clock, requests = Clock(2031, 1, 1, 0, 0, 1), []
    agent = Agent("a", counting(requests, price=Price(1, 1), account="rate"))
    with Runtime(MemoryStore(clock=clock)) as rt, ThreadPoolExecutor() as pool:
        rt.set_account("rate", Budget(steps=1), per="minute", by="ops")
        rt.set_account("acme", Budget(usd=1), by="ops")
        rt.run(agent, "Go")
        second = pool.submit(rt.run, agent, "Go", id="second", accounts=["acme"])
        until(lambda: rt._inner._engine.store.heads([Key(ACCOUNTS, "acme")])[0].revision == 3)
        assert (rt.get("second").status, len(requests)) == ("running", 1)
        assert rt.account("acme").reserved.usd == 0
        clock.set(2031, 1, 1, 0, 1)
        assert (second.result().status, len(requests)) == ("succeeded", 2)


def test_a_step_that_no_minute_could_cover_does_not_wait_for_ever(rt, bank):
    rt.set_account("rate", Budget(usd=1), per="minute", by="ops")
    assert rt.call(paying(bank), accounts=["rate"]).reason == "account_budget"


def test_a_models_account_covers_only_its_requests_and_a_fallback_draws_on_its_own(rt, bank):
    def down(request):
        raise ModelUnavailable("down", transient=False, sent=True)

    backup = ScriptedModel([ToolCall("pay"), "done"], price=Price(0, 0), account="backup")
    model = FunctionModel(down, price=Price(0, 0), account="main")
    for name in ("main", "backup", "acme"):
        rt.set_account(name, Budget(usd=100, steps=100), by="ops")
    agent = Agent("a", model, fallbacks=[backup], tools=[paying(bank)])
    run = rt.run(agent, "Go", accounts=["acme"])
    spent = {each.name: (each.spent.steps, each.spent.usd) for each in rt.accounts()}
    assert (run.output, spent) == ("done", {"acme": (4, 2), "backup": (2, 0), "main": (2, 0)})


def test_the_output_cap_is_sent_and_is_lowered_to_what_the_account_has_left(rt):
    caps = []

    def wordy(request):
        caps.append(request.max_tokens)
        return ModelResponse("Hi.", usage=Usage(input_tokens=10, output_tokens=request.max_tokens))

    agent = Agent("a", FunctionModel(wordy))
    rt.set_account("acme", Budget(tokens=10_000), by="ops")
    statuses = [rt.run(agent, "Go", accounts=["acme"]).status for _ in range(3)]
    assert (statuses, caps[0], len(caps)) == (["succeeded", "succeeded", "exhausted"], 8192, 2)
    assert 9500 < rt.account("acme").spent.tokens == sum(caps) + 20 <= 10_000


def test_many_runs_at_once_spend_all_of_an_account_and_no_more(store, bank):
    pay = paying(bank, 3)

    async def main():
        async with AsyncRuntime(store) as rt:
            await rt.set_account("acme", Budget(usd=100), by="ops")
            runs = await asyncio.gather(*(rt.call(pay, accounts=["acme"]) for _ in range(60)))
            return [run.status for run in runs], await rt.account("acme")

    statuses, account = asyncio.run(main())
    assert (len(bank), statuses.count("succeeded"), statuses.count("exhausted")) == (33, 33, 27)
    assert (account.spent.usd, account.reserved.usd) == (99, 0)


def test_the_branches_of_one_run_spend_all_of_an_account_and_no_more(rt, bank):
    rt.set_account("acme", Budget(usd=41), by="ops")
    fan = Map("fan", paying(bank, concurrent=True), concurrency=8)
    run = rt.run(fan, [*range(30)], accounts=["acme"])
    assert (run.reason, len(bank), rt.account("acme").spent.usd) == ("account_budget", 20, 40)


def test_a_slow_run_gives_back_what_it_has_not_used_so_that_no_other_starves(rt):
    release, requests = threading.Event(), []
    slow = scripted([ToolCall("wait"), "done"], tool(lambda: release.wait(60), name="wait"))
    rt.set_account("acme", Budget(steps=40), by="ops")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rt.run, slow, "Go", accounts=["acme"])
        until(lambda: rt.account("acme").reserved.steps > 1 or rt.account("acme").spent.steps)
        agent = Agent("quick", counting(requests))
        statuses = {rt.run(agent, "Go", accounts=["acme"]).status for _ in range(39)}
        release.set()
        assert (statuses, first.result().reason) == ({"succeeded"}, "account_budget")
    assert rt.account("acme").spent.steps == 40


def test_a_tool_that_holds_the_money_which_its_child_needs_stops_and_does_not_hang(rt, bank):
    pay = paying(bank)

    @tool(effect="idempotent", max_usd=2)
    async def parent(ctx: Context):
        await ctx.run(pay, {})

    rt.set_account("acme", Budget(usd=3), by="ops")
    assert (rt.call(parent, accounts=["acme"]).reason, bank) == ("account_budget", [])


def test_an_overdrawn_account_starts_nothing_that_reserves_nothing(rt, bank):
    @tool(repeatable=True)
    def unbounded(ctx: Context, input: int):
        bank.append(input)
        ctx.charge(5)

    rt.set_account("acme", Budget(usd=6), by="ops")
    run = rt.run(Map("all", unbounded, concurrency=1), [1, 2, 3, 4], accounts=["acme"])
    assert (run.reason, bank) == ("account_budget", [1, 2])
    assert rt.call(unbounded, {"input": 5}, accounts=["acme"]).reason == "account_budget"
    assert (rt.account("acme").spent.usd, bank) == (10, [1, 2])


@pytest.mark.parametrize("accounts", [[], ["acme"]])
def test_a_paid_tool_is_not_entered_again_while_its_childs_account_is_short(rt, bank, accounts):
    child = Agent("child", counting(bank, price=Price(0, 0), account="provider"))

    @tool(effect="read", max_usd=2)
    async def research(ctx: Context):
        bank.append("entered")
        return await ctx.run(child, "Go")

    rt.set_account("acme", Budget(usd=20), by="ops")
    rt.set_account("provider", Budget(steps=0), by="ops")
    run = rt.call(research, accounts=accounts)
    assert {rt.resume(run.id).reason for _ in range(3)} == {"account_budget"}
    assert (bank, rt.get(run.id).usage.usd) == (["entered"], 2)
    assert [each.account for each in rt.attention()] == ["provider"]
    rt.set_account("provider", Budget(steps=1), by="ops")
    assert (rt.resume(run.id).output, bank) == ("Hi.", ["entered", "entered", "model"])


def test_a_paid_tool_draws_on_the_account_each_time_that_it_is_entered(rt, bank):
    @tool(effect="read", max_usd=2)
    async def research(ctx: Context):
        bank.append("entered")
        await ctx.run(tool(lambda: 1, name="ship", approval=True), {})

    rt.set_account("acme", Budget(usd=3), by="ops")
    run = rt.call(research, accounts=["acme"])
    rt.approve(run.pending[0].id, by="ann")
    assert (rt.resume(run.id).reason, bank) == ("account_budget", ["entered"])


def test_a_tool_is_entered_again_only_when_the_account_covers_it_and_its_child(rt, bank):
    @tool(effect="read", max_usd=2)
    async def research(ctx: Context):
        await ctx.run(paying(bank, 3), {})

    rt.set_account("acme", Budget(usd=4), by="ops")
    run = rt.call(research, accounts=["acme"])
    rt.set_account("acme", Budget(usd=6), by="ops")
    assert (rt.resume(run.id).status, rt.account("acme").spent.usd) == ("exhausted", 2)
    rt.set_account("acme", Budget(usd=7), by="ops")
    assert (rt.resume(run.id).status, len(bank)) == ("succeeded", 1)


def test_a_wait_for_the_next_minute_ends_with_the_runs_seconds():
    requests = []
    agent = Agent("a", counting(requests, account="rate"))
    with Runtime(MemoryStore(clock=lambda: ms(2031, 1, 1))) as rt:
        rt.set_account("rate", Budget(steps=1), per="minute", by="ops")
        rt.run(agent, "Go")
        assert rt.run(agent, "Go", budget=Budget(seconds=0.2)).reason == "time_budget"
    assert len(requests) == 1


def test_a_request_waits_for_the_next_minute_and_is_not_cut_short():
    caps = []

    def wordy(request):
        caps.append(request.max_tokens)
        return ModelResponse("Hi.", usage=Usage(input_tokens=10, output_tokens=request.max_tokens))

    agent = Agent("a", FunctionModel(wordy, account="rate"))
    with Runtime(MemoryStore(clock=lambda: ms(2031, 1, 1))) as rt:
        rt.set_account("rate", Budget(tokens=10_000), per="minute", by="ops")
        reasons = [rt.run(agent, "Go", budget=Budget(seconds=1)).reason for _ in range(2)]
    assert (reasons, caps) == ([None, "time_budget"], [8192])


def test_a_workflows_steps_draw_on_its_accounts_and_it_holds_nothing_while_it_waits(rt, bank):
    pay = paying(bank)

    @workflow
    async def job(ctx: Context):
        await ctx.run(pay, {})
        await ctx.wait_for("go")

    rt.set_account("acme", Budget(usd=9), by="ops")
    assert rt.run(job, None, accounts=["acme"]).status == "waiting"
    assert (rt.account("acme").spent.usd, rt.account("acme").reserved.usd) == (2, 0)


def test_a_tool_is_charged_what_it_says_and_a_free_call_needs_no_money(rt):
    def cheap(ctx: Context):
        ctx.charge("0.25")

    rt.set_account("acme", Budget(usd=1), by="ops")
    rt.call(tool(cheap, max_usd=1), accounts=["acme"])
    assert rt.set_account("acme", Budget(usd="0.25"), by="ops").spent.usd == Decimal("0.25")
    assert rt.call(tool(lambda: 1, name="free"), accounts=["acme"]).output == 1


def test_conversations_and_sessions_draw_on_accounts_and_a_later_handle_can_only_add(rt):
    for name in ("acme", "team"):
        rt.set_account(name, Budget(steps=9), by="ops")
    agent = Agent("a", counting([]))
    rt.conversation(agent, "c", accounts=["acme"]).chat("1")
    rt.conversation(agent, "c").chat("2")
    assert rt.conversation(agent, "c", accounts=["team"]).chat("3").accounts == ("acme", "team")
    rt.session("s", participants=[agent], accounts=["team"]).run_agents(max_turns=2)
    assert [each.spent.steps for each in rt.accounts()] == [3, 3]


def test_an_account_that_comes_with_a_redelivery_binds_the_rest_of_the_run(rt, bank):
    pay = paying(bank, approval=True)
    rt.set_account("acme", Budget(usd=1), by="ops")
    rt.approve(rt.call(pay, id="r").pending[0].id, by="ops")
    assert (rt.call(pay, id="r", accounts=["acme"]).reason, bank) == ("account_budget", [])


@pytest.mark.parametrize(
    "start",
    [
        lambda rt: rt.run(HELLO, "Go", accounts=["acne"]),
        lambda rt: rt.submit(HELLO, "Go", accounts=["acne"]),
        lambda rt: rt.run(Agent("a", ScriptedModel(["Hi."], account="acne")), "Go"),
        lambda rt: rt.conversation(HELLO, "c", accounts=["acne"]).send("Go"),
        lambda rt: rt.session("s", participants=[HELLO], accounts=["acne"]).get(),
        lambda rt: rt.account("acne"),
    ],
)
def test_an_unknown_name_is_an_error_and_nothing_is_stored(rt, start):
    rt.set_account("acme", Budget(steps=1), by="ops")
    with pytest.raises(NotFound, match="no account 'acne'"):
        start(rt)
    assert rt.namespaces() == []


def test_a_model_with_no_price_never_runs_on_an_account_that_limits_money(rt):
    agent = Agent("a", counting(requests := []))

    @workflow
    async def job(ctx: Context):
        await ctx.run(paying([], 1))  # So the run has a grant already.
        return await ctx.run(agent, "Go")

    rt.set_account("acme", Budget(usd=5), by="ops")
    with pytest.raises(UnknownPrice, match="account 'acme' limits usd"):
        rt.run(agent, "Go", accounts=["acme"])
    assert "price is not known" in rt.run(job, None, accounts=["acme"]).detail
    assert requests == []


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda rt: rt.set_account("a", Budget(seconds=1), by="x"), "but not seconds"),
        (lambda rt: rt.set_account("a", None, by="x"), "limit is None"),
        (lambda rt: rt.set_account("a", 500, by="x"), "must be a Budget"),
        (lambda rt: rt.set_account("a", Budget(), per="week", by="x"), "per is one of"),
        (lambda rt: rt.set_account(None, Budget(), by="x"), "account's name"),
        (lambda rt: rt.run(HELLO, "Go", accounts=[None]), "account's name"),
        (lambda rt: rt.run(HELLO, "Go", accounts=7), "list of names"),
        (lambda rt: rt.run(HELLO, "Go", accounts=[*"abcdefghijk"]), "10 accounts"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with Runtime() as rt, pytest.raises(InvalidInput, match=cause):
        mistake(rt)


def test_a_model_refuses_an_account_that_is_no_name():
    with pytest.raises(DefinitionError, match="account"):
        OpenAIChat("m", base_url="http://127.0.0.1:9", account=["a"])


def test_authorize_is_asked_before_an_account_is_set():
    with Runtime(authorize=lambda actor, action, run: (actor, run.id) == ("cfo", "acme")) as rt:
        with pytest.raises(NotAuthorized, match="may not set_account"):
            rt.set_account("acme", Budget(usd=1), by="intern")
        assert (rt.accounts(), rt.set_account("acme", Budget(), by="cfo").name) == ([], "acme")


def test_opening_an_account_reads_few_commits_and_a_damaged_snapshot_changes_nothing(store):
    with Runtime(store) as rt:
        rt.set_account("acme", Budget(steps=1000), by="ops")
        for _ in range(70):
            rt.run(HELLO, "Go", accounts=["acme"])
    read, counts = store.read, []
    store.read = lambda *args: (found := read(*args), counts.append(len(found[1])))[0]
    with Runtime(store) as rt:
        assert (rt.account("acme").spent.steps, counts) == (70, [141 - 128])
    (head,) = store.heads([key := Key(ACCOUNTS, "acme")])
    (entry,) = store.entries(EntryQuery(record=key))
    store.put_entries([(head, [entry._replace(value=entry.value.replace(b": 63", b": 3"))])])
    with Runtime(store) as rt:
        assert (rt.account("acme").spent.steps, counts[-1]) == (70, 141)


def test_an_export_carries_accounts(rt, store, bank):
    rt.set_account("acme", Budget(usd=3), per="month", by="ops")
    rt.call(pay := paying(bank), accounts=["acme"])
    copy = MemoryStore()
    assert all(export.restore(copy, export.read_lines(export.export_lines(store, None, print))))
    with Runtime(copy) as moved:
        assert moved.account("acme") == rt.account("acme")
        assert moved.call(pay, accounts=["acme"]).reason == "account_budget"
    assert not any(problem for _, problem in audit_store(copy))
