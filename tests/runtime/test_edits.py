"""An approver's edit, and what `authorize` sees of it and of every other action."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from exagent import Budget, InvalidInput, NotAuthorized, Runtime, ToolCall, tool
from tests.support import scripted


class Leg(BaseModel):
    cents: int
    to: str = "house"
    dry_run: bool = False


@tool(approval=True)
def transfer(leg: Leg, more: list[Leg] | None = None, notes: dict | None = None) -> list:
    return [leg, more, notes]


SHOWN = {"cents": 9000, "to": "bob", "dry_run": True}


def edited(rt, args, edit):
    run = rt.call(transfer, args)
    rt.approve(run.pending[0].id, by="ops", args=edit)
    return rt.resume(run.id)


def test_a_nested_edit_changes_only_what_it_names(rt):
    args = {"leg": SHOWN, "notes": {"price": 1, "by": "ann"}}
    run = edited(rt, args, {"leg": {"cents": 10}, "notes": {"price": Decimal(12)}})
    assert run.output == [Leg(**SHOWN | {"cents": 10}), None, {"price": Decimal(12), "by": "ann"}]


def test_a_default_that_takes_the_place_of_a_shown_value_in_a_list_asks_again(rt):
    (request,) = edited(rt, {"leg": SHOWN, "more": [SHOWN]}, {"more": [{"cents": 10}]}).pending
    assert request.args["more"] == [{"cents": 10, "to": "house", "dry_run": False}]


def test_an_item_that_validation_adds_to_an_edited_list_asks_again(rt, bank):
    @tool(approval=True)
    def mail(to: Annotated[list[str], AfterValidator(lambda to: sorted({*to, "zoe"}))]):
        bank.append(to)

    run = rt.call(mail, {"to": ["ann", "bob"]})
    rt.approve(run.pending[0].id, by="ops", args={"to": ["ann"]})
    (request,) = rt.resume(run.id).pending
    assert (request.args, bank) == ({"to": ["ann", "zoe"]}, [])


@pytest.mark.parametrize("edit", [{"leg": {"cent": 1}}, {"more": [{"cents": 1, "dry": True}]}])
def test_a_misspelt_name_is_an_error_at_any_depth(rt, edit):
    with pytest.raises(InvalidInput, match="no argument"):
        edited(rt, {"leg": SHOWN}, edit)


@pytest.mark.parametrize(
    "authorize",
    [
        lambda actor, action, run: run.pending[0].args["leg"]["cents"] < 100,
        lambda who, what, it, request: request.args["leg"]["cents"] < 100,
        lambda actor, request: request.args["leg"]["cents"] < 100,
    ],
)
def test_authorize_sees_the_call_as_it_would_run(authorize):
    with Runtime(authorize=authorize) as rt:
        with pytest.raises(NotAuthorized):
            edited(rt, {"leg": {"cents": 1}}, {"leg": {"cents": 9000}})
        assert edited(rt, {"leg": SHOWN}, {"leg": {"cents": 1}}).status == "succeeded"


def test_authorize_guards_conversations_sessions_and_tombstones(store):
    asked, more = [], Budget(steps=9)

    def authorize(actor, action, run):
        asked.append((action, run.id, run.context.get("team")))
        return actor == "ops"

    agent = scripted([ToolCall("transfer", {"leg": SHOWN})], transfer)
    with Runtime(store, authorize=authorize) as rt:
        chat = rt.conversation(agent, id="c", context={"team": "a"})
        session = rt.session("s", participants=[agent], context={"team": "a"})
        chat.chat("Go"), session.run_agents()
        before = rt.events("c"), rt.events("s")
        actions = [
            ("abort", "c", chat.abort),
            ("reset", "c", chat.reset),
            ("extend", "c", lambda: chat.extend(more, by="eve")),
            ("limit", "c", lambda: rt.limit("c", more, by="eve")),
            ("extend", "s", lambda: session.extend(more, by="eve")),
            ("limit", "s", lambda: session.limit(more, by="eve")),
            ("pause", "s", session.pause),
            ("close", "s", session.close),
            ("leave", "s", lambda: session.leave("agent")),
        ]
        for *_, action in actions:
            with pytest.raises(NotAuthorized):
                action()
        assert asked == [(name, id, "a") for name, id, _ in actions]
        assert (rt.events("c"), rt.events("s")) == before

        chat.abort(by="ops"), session.close(by="ops")
        for id, forget in (("c", False), ("s", False), ("s", True)):
            with pytest.raises(NotAuthorized):
                rt.prune(id, by="eve", forget=forget, older_than=timedelta(0))
            assert rt.prune(id, by="ops", forget=forget) == [id]


class Order(BaseModel):
    leg: Leg


def test_a_default_at_any_depth_of_an_edited_list_is_shown_before_it_runs(rt):
    @tool(approval=True)
    def place(orders: list[Order]) -> None: ...

    run = rt.call(place, {"orders": [{"leg": SHOWN}]})
    rt.approve(run.pending[0].id, by="ops", args={"orders": [{"leg": {"cents": 1}}]})
    (again,) = rt.resume(run.id).pending
    assert again.args == {"orders": [{"leg": {"cents": 1, "to": "house", "dry_run": False}}]}
