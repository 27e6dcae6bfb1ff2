"""Runs that share their commits, and so pass through each stage together."""

import asyncio
from collections import Counter

import pytest

from exagent import Agent, AsyncRuntime, Context, ToolCall
from exagent.journal import record
from exagent.runtime.ownership import owner
from exagent.testing import ScriptedModel


def paying(paid):
    async def pay(ctx: Context) -> None:
        paid[ctx.run_id] += 1

    return Agent("a", ScriptedModel([ToolCall("pay"), "Paid."]), tools=[pay])


@pytest.mark.parametrize("decision", [2, 3, 4])
def test_a_caller_that_leaves_between_deciding_and_sending_loses_nothing(
    store, monkeypatch, decision
):
    paid, decisions, callers = Counter(), Counter(), {}
    agent, transition = paying(paid), owner.transition

    def deciding(state, *rest):
        decided = transition(state, *rest)
        decisions[id := decided.state.id] += 1
        if decisions[id] == decision and int(id) % 2:
            callers[id].cancel()
        return decided

    async def main():
        async with AsyncRuntime(store) as rt:
            for id in map(str, range(20)):
                callers[id] = asyncio.create_task(rt.run(agent, "Go", id=id))
            await asyncio.wait(callers.values())
            return [(await rt.run(agent, "Go", id=id, wait=True)).status for id in callers]

    monkeypatch.setattr(owner, "transition", deciding)
    assert asyncio.run(main()) == ["succeeded"] * 20
    assert sum(caller.cancelled() for caller in callers.values()) == 10
    assert paid == dict.fromkeys(callers, 1)


def test_a_commit_that_cannot_be_sealed_fails_only_its_own_caller(store, monkeypatch):
    paid = Counter()
    agent = paying(paid)

    def seal(before, *rest):
        if (before.key.id, before.revision) == ("3", 1):
            raise MemoryError
        return record.seal(before, *rest)

    async def main():
        async with AsyncRuntime(store) as rt:
            runs = (rt.run(agent, "Go", id=id) for id in "01234")
            return await asyncio.gather(*runs, return_exceptions=True)

    monkeypatch.setattr(owner, "seal", seal)
    runs = asyncio.run(main())
    assert type(runs.pop(3)) is MemoryError
    assert [run.output for run in runs] == ["Paid."] * 4
    assert paid == dict.fromkeys("0124", 1)
