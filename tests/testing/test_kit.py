from datetime import timedelta

import pytest

from exagent import (
    NOT_DONE,
    Agent,
    DefinitionError,
    Done,
    ExAgentError,
    Runtime,
    ToolCall,
    run,
    tool,
)
from exagent.journal import MemoryStore
from exagent.testing import ScriptedModel, TestClock, fault_trials
from tests.support import scripted


def payments_in_each_trial(reconciles=True, **options):
    for trial in fault_trials():
        bank = []

        @tool(approval=True, **options)
        def pay(ctx):
            ctx.deps.append(ctx.idempotency_key)

        if reconciles:
            pay.reconcile(lambda ctx: Done() if ctx.idempotency_key in ctx.deps else NOT_DONE)
        run = trial.run(scripted([ToolCall("pay"), "done"], pay), "go", deps=bank)
        yield (trial.fault, trial.commit), run.status, len(bank)


def test_a_reconciled_write_lands_once_whatever_the_fault():
    trials = list(payments_in_each_trial())
    assert {(status, paid) for _, status, paid in trials} == {("succeeded", 1)}
    assert len(trials) == 6 * 4 + 1


def test_without_a_reconciler_exactly_the_two_crashes_around_the_write_are_uncertain():
    trials = [each for each in payments_in_each_trial(reconciles=False) if each[1] != "succeeded"]
    assert trials == [(("crash_after", 4), "uncertain", 0), (("crash_before", 5), "uncertain", 1)]


def test_the_trials_expose_a_write_that_is_wrongly_declared_idempotent():
    assert max(paid for *_, paid in payments_in_each_trial(effect="idempotent")) == 2


def test_a_trial_that_is_not_run_is_an_error():
    with pytest.raises(ExAgentError, match="was skipped"):
        list(fault_trials())


def test_the_clock_skips_past_a_deadline_while_waiting_costs_nothing():
    with TestClock() as clock, Runtime(MemoryStore(clock=clock)) as rt:
        run = rt.call(tool(lambda: 1, name="pay", approval=True), deadline=timedelta(days=7))
        clock.advance(8 * 86400)
        run = rt.approve(run.pending[0].id, by="ops")
    assert (run.reason, run.usage.tool_calls, run.usage.seconds < 86400) == ("deadline", 0, True)


def test_a_malformed_script_is_named():
    with pytest.raises(DefinitionError, match="list of replies"):
        ScriptedModel("hello")
    assert "tool's name" in run(Agent("a", ScriptedModel([ToolCall(print)])), "Go").detail


def test_the_trials_log_what_a_tool_raises_and_nothing_of_their_own_faults(caplog):
    list(payments_in_each_trial())
    assert caplog.messages == []
    next(fault_trials()).run(tool(lambda: 1 / 0, name="divide"), {})
    assert caplog.messages == ["In run 'trial', divide raised an exception"]


def test_the_trials_wait_out_each_settle_of_a_tool_that_ctx_run_brings():
    @tool
    def pay(ctx):
        ctx.deps.append("paid" if ctx.deps else "lost")
        if ctx.deps == ["lost"]:
            raise ConnectionError

    @tool(effect="idempotent")
    async def parent(ctx):
        await ctx.run(pay, {})

    pay.reconcile(settle=300)(lambda ctx: Done() if "paid" in ctx.deps else NOT_DONE)
    for trial in fault_trials():
        run = trial.run(parent, {}, deps=(bank := []))
        assert (run.status, bank) == ("succeeded", ["lost", "paid"]), trial
