import asyncio
import dataclasses
from datetime import timedelta

import pytest
from pydantic import BaseModel, Field

from exagent import (
    Agent,
    AsyncRuntime,
    Budget,
    DefinitionChanged,
    Initiative,
    InvalidInput,
    ModelError,
    NotFound,
    OutOfTurn,
    Participant,
    Runtime,
    Supervisor,
    ToolCall,
    tool,
)
from exagent.testing import FaultyStore, FunctionModel, ScriptedModel


def order(session, turns):
    names = [session.get().current]
    for _ in range(turns - 1):
        names.append(session.end_turn(names[-1]).current)
    return "".join(names)


def add(state):
    state["n"] += 1


def test_state_and_turn_survive_a_restart(store):
    with Runtime(store) as rt:
        session = rt.session("s", participants="ab", state={"n": 0})
        assert session.update_state("a", add).current == "a"
        session.take_turn("a", lambda state: {"n": state["n"] * 10}, say="Yours.")
    with Runtime(store) as rt:
        info = rt.session("s").get()
    assert (info.state, info.current, info.turn) == ({"n": 10}, "b", 2)
    assert [(each.by, each.content) for each in info.remarks] == [("a", "Yours.")]


def test_acting_out_of_turn_is_refused_and_changes_nothing(rt):
    session, called = rt.session("s", participants="ab", state={"n": 0}), []
    actions = [
        lambda by: session.take_turn(by, called.append),
        lambda by: session.update_state(by, {"n": 9}),
        lambda by: session.handoff(by, "b"),
        session.end_turn,
    ]

    def refuses(by, why):
        before = session.get(), rt.events("s")
        for action in actions:
            with pytest.raises(OutOfTurn, match=why):
                action(by)
        assert (session.get(), rt.events("s"), called) == (*before, [])

    refuses("b", "turn of a")
    refuses("stranger", "not in")
    session.pause()
    refuses("a", "paused")
    assert session.resume().status == "open"
    session.close()
    refuses("a", "closed")
    for late in (session.resume, lambda: session.join("c")):
        with pytest.raises(OutOfTurn, match="closed"):
            late()
    assert (
        [e.type for e in rt.events("s", follow=True)][-1],
        rt.prune(older_than=timedelta(0)),
    ) == ("switch", ["s"])


def test_the_three_policies_and_one_of_ones_own(rt):
    class ByState:
        def next(self, table):
            return table.state["next"]

    ranked = [
        Participant(name, initiative=roll) for name, roll in zip("abc", (3, 17, 3), strict=True)
    ]
    assert order(rt.session(participants="abc"), 5) == "abcab"
    assert order(rt.session(participants=ranked, policy=Initiative()), 5) == "bacba"
    assert order(rt.session(participants="aSb", policy=Supervisor("S")), 7) == "SaSbSaS"
    session = rt.session("s", participants="abc", policy=ByState(), state={"next": "c"})
    assert session.take_turn("c", {"next": "b"}).current == "b"
    with pytest.raises(InvalidInput, match="chose 'x'"):
        session.take_turn("b", {"next": "x"})
    with pytest.raises(DefinitionChanged, match="ByState"):
        rt.session("s").end_turn("b")


def test_handoff_and_joining_and_leaving_in_mid_turn(rt):
    session = rt.session(participants="abc")
    assert (session.handoff("a", "c").current, session.join("d").current) == ("c", "c")
    with pytest.raises(InvalidInput, match="x is not in"):
        session.handoff("c", "x")
    assert (session.leave("a").current, session.leave("c").current, order(session, 3)) == (
        "c",
        "d",
        "dbd",
    )
    assert [session.leave(name).current for name in "bdd"] == ["d", None, None]
    assert (session.join("e").current, len(session.join("e").participants)) == ("e", 1)


class Board(BaseModel):
    moves: list[int] = []
    score: int = Field(0, ge=0)


@dataclasses.dataclass
class Tally:
    score: int = 0


@pytest.mark.parametrize("kind", [Board, Tally])
def test_a_typed_state_is_a_copy_and_is_validated(rt, kind):
    session = rt.session(participants="a", state=kind())
    session.get().state.score = 5
    assert session.update_state(
        "a", lambda state: setattr(state, "score", state.score + 1)
    ).state == kind(score=1)
    with pytest.raises(InvalidInput, match="score"):
        session.update_state("a", lambda state: {"score": "many"})
    with pytest.raises(ZeroDivisionError):
        session.take_turn("a", lambda state: 1 / 0)
    assert (session.get().state, session.get().turn) == (kind(score=1), 1)


def test_a_change_function_runs_once_whatever_befalls_its_save(store):
    calls = []

    def change(state):
        calls.append(meanwhile())
        add(state)

    with (
        Runtime(FaultyStore(store, {2: "lost_request", 3: "lost_ack"})) as rt,
        Runtime(store) as other,
    ):
        session, rival = rt.session("s", participants="a", state={"n": 0}), other.session("s")
        for meanwhile in (list, list, lambda: rival.join("b")):  # noqa: B007
            session.update_state("a", change, id=str(len(calls)))
        assert (session.update_state("a", change, id="0").state, len(calls)) == ({"n": 3}, 3)

        def meanwhile():
            rival.update_state("a", {"n": 100})

        with pytest.raises(OutOfTurn, match="meanwhile"):
            session.update_state("a", change)
        assert (session.get().state, len(calls)) == ({"n": 100}, 4)


def bidder(name, amount):
    model = ScriptedModel([ToolCall("final_result", {"score": amount})])
    return Participant(
        Agent(name, model, output=Tally), apply=lambda state, bid: {"n": state["n"] + bid.score}
    )


def test_agents_take_turns_until_a_persons_comes(store):
    prompts = []
    critic = Agent(
        "critic",
        FunctionModel(lambda request: prompts.append(request.messages[0].content) or "Fine."),
    )

    async def main():
        async with AsyncRuntime(store) as rt:
            session = rt.session(
                participants=["host", bidder("x", 2), bidder("y", 3), critic], state={"n": 0}
            )
            assert await session.run_agents() == []
            await session.take_turn("host", say="Your bids?")
            assert [run.output for run in await session.run_agents()] == [
                Tally(2),
                Tally(3),
                "Fine.",
            ]
            return await session.get()

    info = asyncio.run(main())
    assert (info.current, info.state, info.usage.steps, len(info.remarks)) == (
        "host",
        {"n": 5},
        3,
        4,
    )
    assert all(text in prompts[0] for text in ("You are critic", "Your bids?", '{"n":5}'))


def test_a_supervising_agent_hands_off_within_the_sessions_budget(rt):
    choices = iter(["y", "nobody", "y"])
    boss = Participant(Agent("boss", FunctionModel(lambda request: next(choices))), handoff=str)
    terms = {"policy": Supervisor("boss"), "state": {"n": 0}, "budget": Budget(steps=4)}
    session = rt.session(participants=[boss, bidder("x", 1), bidder("y", 10)], **terms)
    assert [run.name for run in session.run_agents(max_turns=3)] == ["boss", "y", "boss"]
    assert [run.status for run in session.run_agents()] == ["succeeded", "exhausted"]
    session.extend(Budget(steps=6), by="ops")
    assert (len(session.run_agents(max_turns=2)), session.get().state) == (2, {"n": 21})


def payer(paid):
    pay = tool(lambda: paid.append(1), name="pay", approval=True)
    agent = Agent("payer", ScriptedModel([ToolCall("pay"), "Paid."]), tools=[pay])
    return Participant(agent, apply=lambda state, output: add(state))


def test_an_agents_turn_waits_for_approval_and_for_a_pause_and_counts_once(store):
    paid = []
    terms = {"participants": [payer(paid), "a"], "state": {"n": 0}}
    with Runtime(store) as rt:
        (run,) = rt.session("s", **terms).run_agents()
        rt.approve(run.pending[0].id, by="ops")
        rt.session("s").pause()
        assert (
            rt.resume(run.id).output,
            rt.prune(older_than=timedelta(0)),
            rt.session("s", **terms).run_agents(),
        ) == (
            "Paid.",
            [],
            [],
        )
    with Runtime(store) as rt:
        rt.session("s").resume()
        with pytest.raises(DefinitionChanged, match="payer"):
            rt.session("s").run_agents()
        session = rt.session("s", **terms)
        assert ([each.id for each in session.run_agents()], session.run_agents()) == ([run.id], [])
        assert (session.get().state, paid, rt.prune(older_than=timedelta(0))) == (
            {"n": 1},
            [1],
            [run.id],
        )


@pytest.mark.parametrize("how", ["leave", "end_turn", "close"])
def test_a_run_whose_turn_has_passed_is_cancelled_and_paid_for(rt, how):
    session = rt.session(participants=[payer([]), "a"], state={"n": 0})
    (run,) = session.run_agents()
    info = session.close() if how == "close" else getattr(session, how)("payer")
    assert (rt.get(run.id).status, rt.pending()) == ("cancelled", [])
    assert (info.state, info.run_id, info.usage.steps) == ({"n": 0}, None, 1)


def test_an_agent_whose_run_fails_keeps_the_turn(rt):
    errors = [ModelError("no")]

    def model(request):
        if errors:
            raise errors.pop()
        return "ok"

    session = rt.session(participants=[Agent("x", FunctionModel(model)), "a"])
    assert [[run.status for run in session.run_agents()] for _ in range(3)] == [
        ["failed"],
        ["succeeded"],
        [],
    ]


def test_slips_that_would_lose_an_action_or_the_state(rt):
    with pytest.raises(NotFound):
        rt.session("s").get()
    session = rt.session("s", participants="ab", state={"left": [1, 2]})
    assert [session.end_turn(by, id="1").current for by in "aba"] == ["b", "a", "a"]
    with pytest.raises(InvalidInput, match="in place"):
        session.update_state("a", lambda state: state["left"].pop())


def test_a_lower_limit_binds_a_failed_turn_that_will_be_retried(rt):
    paid, mended = [], []
    look = tool(lambda: mended[0], name="look", effect="read", retries=0)
    script = [ToolCall("look"), *(ToolCall("pay", {"to": to}) for to in "ab"), "ok"]

    def pay(to: str):
        paid.append(to)

    session = rt.session(participants=[Agent("a", ScriptedModel(script), tools=[look, pay]), "b"])
    assert session.run_agents()[-1].status == "failed"
    session.limit(Budget(effects=1), by="ops")
    mended.append(1)
    assert (session.run_agents()[-1].status, paid) == ("exhausted", ["a"])
