import html
import json
import re
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from exagent import Agent, Approval, Budget, File, Hooks, Map, Runtime, Tool, ToolCall, tool
from exagent.testing import ScriptedModel
from exagent.web.pages import stops
from tests.support import results, scripted
from tests.support.office import Office
from tests.support.speaking import Speaker, working


@pytest.fixture
def office(memory_rt):
    return Office(memory_rt)


@pytest.fixture
def ann(visit, memory_rt):
    return visit(memory_rt)


def text_in(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def done(response):
    assert response.status_code == 303, text_in(response.text.partition("<main")[2])
    return response.headers["location"].removeprefix("./?namespace=default&done=")


def ask(rt, function, args, **options):
    return rt.call(tool(function, **{"approval": True} | options), args).pending[0].id


def test_every_page_is_served_and_the_inbox_has_all_that_needs_attention_in_order(visit, rt):
    office, ann = Office(rt), visit(rt)
    for path, query in office.pages():
        ann.page(path, **query)
    assert re.findall('data-item="(.*?)"', ann.page()) == [each.id for each in rt.attention()]
    assert len(rt.attention()) == 5


def test_an_empty_database_has_pages_that_say_what_will_appear(ann):
    texts = [text_in(ann.page(path)) for path in ("", "runs", "spend", "processes")]
    wanted = ["Nothing is waiting", "No runs yet", "Nothing was spent", "No process is at work"]
    assert all(title in text for title, text in zip(wanted, texts, strict=True))


def test_a_request_shows_its_call_votes_expiry_and_conversation(visit, memory_rt):
    policy = Approval(approvers=2, expires=timedelta(1), summary="Pay the rent")
    pay = tool(lambda note: None, name="pay", approval=policy)
    long = "x" * 30_000 + " and the end"
    agent = Agent(
        "agent", ScriptedModel([["I will pay.", ToolCall("pay", {"note": long})]]), tools=[pay]
    )
    chat = memory_rt.conversation(agent, history=[{"role": "user", "content": "Long ago"}])
    (request,) = chat.chat("Please pay").pending
    chat.send("No, wait")
    ann, bob = visit(memory_rt), visit(memory_rt, "bob")
    assert "./approve?" not in ann.page().partition('id="several"')[0]  # It cannot show it all.
    assert done(bob.submit("approve", id=request.id)) == "voted"
    page = text_in(ann.page("request", id=request.id))
    for part in ("Pay the rent", long, "1 of 2 approvals: bob", "Expires", "Long ago", "No, wait"):
        assert part in page
    assert "You have approved this" in bob.page("request", id=request.id)


def test_an_approval_is_recorded_under_the_users_name_whatever_the_form_says(office, ann):
    assert done(ann.submit("approve", id=office.item("approval").id, by="the boss")) == "approved"
    run = office.rt.resume("approval")
    assert (office.bank, run.decisions[0].by) == ([(500, "Words")], "ann")


def test_a_denial_tells_the_model_why_and_may_stop_the_run(office, ann):
    assert done(ann.submit("deny", id=office.item("approval").id, reason="Too much")) == "denied"
    assert "Too much" in results(office.rt.resume("approval"))[-1][1]
    id = ask(office.rt, lambda: None, {}, name="other")
    ann.submit("deny", id=id, whole_run="on")
    assert (office.rt.runs()[0].status, office.bank) == ("cancelled", [])


def test_several_are_decided_at_once_or_none_is(memory_rt, ann):
    ids = [ask(memory_rt, lambda n: None, {"n": n}, name="pay") for n in range(30)]
    assert ids[25] not in ann.page()
    assert re.findall('data-item="(.*?)"', ann.page(after=ids[24])) == ids[25:]
    memory_rt.deny(ids[2], by="bob")
    stale = ann.submit("approve", id=ids[:3])
    assert (stale.status_code, "already denied by bob" in stale.text) == (409, True)
    assert [ann.submit("approve", id=each).status_code for each in ([], ids * 4)] == [422, 422]
    assert len(memory_rt.pending()) == 29
    assert (done(ann.submit("approve", id=ids[3:9])), done(ann.submit("deny", id=ids[9:]))) == (
        "approved",
        "denied",
    )
    assert [each.id for each in memory_rt.pending()] == ids[:2]


def test_a_stale_page_does_not_approve_the_request_that_has_replaced_its_own(
    memory_rt, visit, bank
):
    def pay(cents: int) -> None:
        bank.append(cents)

    old = ask(memory_rt, pay, {"cents": 5}, approval=Approval(approvers=2))
    run = memory_rt.resume(memory_rt.approve(old, by="ann", args={"cents": 5000}).id)
    assert visit(memory_rt, "bob").submit("approve", id=old).status_code == 409
    assert (memory_rt.resume(run.id).pending[0].votes, bank) == (("ann",), [])


class Place(BaseModel):
    street: str
    floor: int | None = 3


def test_an_edit_changes_only_what_was_changed_and_keeps_its_type(memory_rt, ann, bank):
    def ship(
        count: int,
        price: Decimal,
        weight: float,
        code: str,
        letter: str,
        hidden: str,
        place: Place,
        tags: list[str],
        speed: Literal["slow", "fast"] = "slow",
        is_gift: bool = False,
    ) -> None:
        bank.append((count, price, weight, code, letter, hidden, place, tags, speed, is_gift))

    args = {"count": 1, "price": "1.10", "weight": 2, "code": "1", "letter": "\na\nb "}
    args |= {"hidden": "a\u202eb\r\n", "place": {"street": "Old"}, "tags": ["x"]}
    id = ask(memory_rt, ship, args)
    assert "a\\u202eb\\r" in (page := ann.page("request", id=id))
    assert len(re.findall('name="field-', page)) == 11
    typed = {0: "1,200", 1: " 19.90", 2: "2.50", 3: "007", 4: "\r\na\r\nb ", 7: "", 8: '["y"]'}
    form = {f"field-{n}": text for n, text in (typed | {9: "fast", 10: "true"}).items()}

    for place, text, problem in (
        (0, "1,5", "count: '1,5' is not a whole number"),
        (1, "1,50", "price: '1,50' is not a number"),
        (8, '["y"', "tags: this looks like JSON"),
        (9, "warp", "do not fit"),
    ):
        again = ann.submit("edit", id=id, **form | {f"field-{place}": text})
        assert (again.status_code, problem in text_in(again.text)) == (422, True)
        assert 'value="007"' in again.text
    assert "Nothing is changed" in ann.submit("edit", id=id).text

    assert done(ann.submit("edit", id=id, **form)) == "edited"
    memory_rt.resume(memory_rt.runs()[0].id)
    place = Place(street="Old", floor=None)
    assert bank == [
        (1200, Decimal("19.90"), 2.5, "007", "\na\nb ", "a\u202eb\r\n", place, ["y"], "fast", True)
    ]


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": True}},
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"type": ["integer", "null"]}, "b": {"enum": [1, "1"]}}},
        {"additionalProperties": True},
    ],
)
def test_any_schema_gives_a_form(memory_rt, ann, schema):
    call = Tool.from_schema(lambda **args: args, schema, name="call", approval=True)
    (request,) = (run := memory_rt.call(call, {"a": 1})).pending
    assert 'name="field-0"' in ann.page("request", id=request.id)
    assert done(ann.submit("edit", id=request.id, **{"field-0": "2"})) == "edited"
    assert memory_rt.resume(run.id).output == {"a": 2}


def test_an_answer_is_an_option_as_it_was_offered(office, ann):
    id = office.item("question").id
    assert "Give an answer first" in ann.submit("answer", id=id, option="7").text
    assert done(ann.submit("answer", id=id, option="1")) == "answered"
    assert results(office.rt.resume("question")) == [("succeeded", {"Words": 2})]


def test_an_uncertain_write_says_what_to_check_and_what_each_answer_does(office, ann):
    request = office.item("uncertain").request
    page = text_in(ann.page("request", id=request.id))
    for part in (request.idempotency_key, "Nothing is sent again", "have happened twice"):
        assert part in page
    assert ann.submit("resolve", id=request.id).status_code == 422
    assert done(ann.submit("resolve", id=request.id, outcome="done", value="R-1")) == "resolved"
    assert results(office.rt.resume("uncertain")) == [("succeeded", "R-1")]


def test_a_write_that_may_still_land_is_not_repeated_without_a_confirmation(memory_rt, ann):
    slow = tool(lambda: time.sleep(1.5), name="slow", timeout=0.01)
    (request,) = memory_rt.call(slow).pending
    refused = ann.submit("resolve", id=request.id, outcome="not_done")
    assert (refused.status_code, 'name="force"' in refused.text) == (422, True)
    assert done(ann.submit("resolve", id=request.id, outcome="not_done", force="on")) == "resolved"


def test_a_budget_is_extended_for_a_run_or_its_conversation(office, ann):
    assert 'name="limit" value="steps"' in ann.page()
    form = {"run": "exhausted", "limit": "steps", "stop": office.stop("exhausted")}
    assert [ann.submit("extend", **form, total=it).status_code for it in ("many", "0")] == [422] * 2
    assert done(ann.submit("extend", **form, total="1,000")) == "extended"
    assert office.rt.resume("exhausted").status == "succeeded"
    chat = office.rt.conversation(scripted(["Hello."]), "poor", budget=Budget(tokens=1))
    stop = stops.name_of(office.rt.attention(chat.chat("Hi").id)[0])
    ann.submit("extend", run="poor", stop=stop, limit="tokens", total="100000")
    assert chat.resume().output == "Hello."


def test_a_stale_page_does_not_cancel_a_run_that_has_stopped_again(memory_rt, ann):
    step = tool(lambda n: n, name="step")
    agent = scripted([ToolCall("step", {"n": n}) for n in range(9)], step)
    memory_rt.run(agent, "Go", id="r", budget=Budget(steps=2))
    stop = stops.name_of(memory_rt.attention()[0])
    memory_rt.resume(memory_rt.extend("r", Budget(steps=4), by="bob").id)
    assert ann.submit("cancel", stop=stop).status_code == 409
    assert memory_rt.get("r").status == "exhausted"


def test_an_edit_that_removes_a_key_is_refused_since_that_key_would_stay(memory_rt, ann):
    def split(shares: dict[str, int], total: Decimal) -> None: ...

    id = ask(memory_rt, split, {"shares": {"a": 10, "b": 9000}, "total": 5})
    for form, problem in (
        ({"field-0": '{"a": 10}'}, "cannot be removed"),
        ({"field-1": "1.000"}, "thousands"),
    ):
        assert problem in ann.submit("edit", id=id, **form).text
    assert len(memory_rt.pending()) == 1


def test_files_are_described_and_characters_that_take_no_room_are_shown(memory_rt, ann):
    def keep(scan: File, others: dict[str, Any], account: str) -> None: ...

    args = {
        "scan": File(b"%PDF", "application/pdf", name="a.pdf"),
        "account": "A\u034f\ufe0f\u3164",
    }
    id = ask(memory_rt, keep, args | {"others": {"note": File(b"Hello", "text/plain")}})
    for page in (ann.page(), ann.page("request", id=id)):
        for part in ("a.pdf] content 4 bytes", "content Hello", "A\\u034f\\ufe0f\\u3164"):
            assert part in text_in(page)


@pytest.mark.parametrize("typed", ["[urgent] yes", "12e3456789012345678901", "1.50"])
def test_what_is_typed_as_a_result_is_kept_as_it_was(office, ann, typed):
    ann.submit("resolve", id=office.item("uncertain").id, outcome="done", value=typed)
    assert results(office.rt.resume("uncertain")) == [("succeeded", typed)]


def test_a_page_that_does_not_exist_leads_back_to_the_inbox(ann):
    lost = ann.get("runs/a/b", headers={"accept": "text/html"})
    assert str(lost.url.join(re.search('href="(.*?)">Go to the inbox', lost.text)[1])).endswith(
        "/agents/"
    )


def test_a_retry_or_a_dismissal_is_of_the_failure_that_was_shown(office, ann):
    first = office.stop("failed")
    assert done(ann.submit("retry", stop=first)) == "retried"
    time.sleep(0.002)
    assert office.rt.resume("failed").status == "failed"
    assert [ann.submit(it, stop=first).status_code for it in ("retry", "cancel")] == [409, 409]
    assert done(ann.submit("cancel", stop=office.stop("failed"))) == "cancelled"
    assert office.rt.attention("failed") == []


def test_authorize_still_applies(visit):
    with Runtime(authorize=lambda actor, action, run: actor == "bob") as rt:
        id = ask(rt, lambda: None, {}, name="pay")
        assert visit(rt).submit("approve", id=id).status_code == 403
        assert done(visit(rt, "bob").submit("approve", id=id)) == "approved"


def test_runs_are_filtered_and_paged(office, ann):
    for number in range(51):
        office.rt.submit(Agent("other", ScriptedModel([])), "Go", id=f"n{number}")

    def ids(**filters):
        return re.findall('class="id">(.*?)<', ann.page("runs", **filters))

    today = datetime.now(UTC).date()
    assert (len(ids()), ids(agent=" other ", after="n1")) == (50, ["n0"])
    assert ids(status="failed", label="user=Words", since=today, until=today) == ["failed"]
    assert ids(until=today - timedelta(2)) == ids(label="user=nobody") == []
    for mistake in ({"status": "done"}, {"label": "u7"}, {"since": "2027-13-01"}):
        assert ann.get("runs", params=mistake).status_code == 422


def test_a_run_has_its_tree_decisions_and_messages(office, ann):
    page = text_in(ann.page("run", id=office.turn))
    assert re.search(r"agent agent Succeeded .* helper agent Succeeded \d+ ms \d+ \$0.0", page)
    assert "Words denied pay" in page
    assert ann.get("run", params={"id": "chat"}).headers["location"].startswith("./conversation?")
    assert ann.get("run", params={"id": office.turn, "node": 9}).status_code == 404


def test_a_large_run_is_shown_a_page_at_a_time(memory_rt, ann):
    memory_rt.run(
        Map("map", tool(lambda n: n, name="step", effect="read")), [*range(150)], id="wide"
    )
    assert [ann.page("run", id="wide", first_node=n).count("<rect") for n in (0, 100)] == [100, 51]
    history = [{"role": "user", "content": f"Message {n}."} for n in range(120)]
    memory_rt.run(scripted(["x" * 100_000]), "Go", history=history, id="long")
    assert len(latest := ann.page("run", id="long")) < 30_000
    assert ("Message 71." in latest, "Message 71." in ann.page("run", id="long", before=72)) == (
        False,
        True,
    )


def test_what_a_hook_has_replaced_is_on_no_page(memory_rt, ann):
    helper = Agent("helper", ScriptedModel(["The secret."])).as_tool()
    hooks = Hooks(after_tool=lambda ctx, call, result: "Redacted.")
    memory_rt.run(
        scripted([ToolCall("helper", {"prompt": "?"}), "No."], helper, hooks=hooks), "Go", id="r"
    )
    assert "secret" not in ann.page("run", id="r", node=1) + ann.get("api/runs/r").text


def test_live_text_has_its_hidden_characters_shown(visit, open_runtime, tmp_path):
    speaker = Speaker(["a\u202eb\n"])
    rt = open_runtime(path := tmp_path / "runs.db")
    with working(path, speaker.agent):
        rt.submit(speaker.agent, "Go", id="r")
        with visit(rt).stream("GET", "live", params={"id": "r"}) as response:
            events = (json.loads(it[5:]) for it in response.iter_lines() if it.startswith("data:"))
            assert next(it for it in events if "text" in it)["text"] == "a\\u202eb\n"
            speaker.may_end.set()
            assert [*events][-1] == {"status": "succeeded", "final": True}


def test_spend_is_charted_and_each_account_stands_against_its_limit(office, ann):
    office.rt.scoped("other").run(scripted(["Not ours."]), "Go")
    (total,) = office.rt.scoped("default").usage()
    page = ann.page("spend")
    assert f"Tokens {total.usage.tokens:,} " in text_in(page)
    assert re.search(r"account \$0\.\d+ of \$100\.00", text_in(page))
    assert page.count('<rect class="colour-0"') == 1
    office.rt.run(scripted(["No price."]), "Go")
    assert "no known price" in ann.page("spend", by="namespace", days=7)
