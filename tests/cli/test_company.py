"""The commands for approvers, accounts and tenants."""

import json
import shlex

import pytest
from click.testing import CliRunner

from exagent import Approval, Runtime, ToolCall, tool
from exagent.cli import main, prompts, review
from tests.support import scripted
from tests.support.servers import PASSWORD


@tool(
    approval=Approval(approvers=lambda order: len(order["items"]), summary="Ship it\x1b[2J"),
    max_usd=1,
)
def ship(order: dict):
    """Send an order."""


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "my runs.db")


@pytest.fixture
def rt(db):
    with Runtime(db, namespace="acme") as rt:
        yield rt


@pytest.fixture
def sh(db):
    def run(*words, exits=0, typed=None, options=("--namespace", "acme")):
        done = CliRunner().invoke(
            main,
            [
                *(["--db", db, *options] if words[0] != "exagent" else []),
                *words[words[0] == "exagent" :],
            ],
            input=typed,
        )
        assert done.exit_code == exits, (done.output, done.exception)
        return done.output

    return run


def ask(rt, *items, **options):
    agent = scripted(
        [["Shipping now.", ToolCall("ship", {"order": {"items": items}})], "done"], ship
    )
    return rt.run(agent, "Go", **options).pending[0]


def test_a_request_is_laid_out_and_its_next_command_works_as_it_is_pasted(rt, sh):
    request = ask(rt, "tea", "milk")
    shown = sh("pending")
    lines = [line.strip().removeprefix("next").strip() for line in shown.splitlines()]
    assert '"tea",' in lines
    assert "Ship it\\u001b[2J" in shown
    assert "write, up to $1.00" in shown
    assert all(each in shown for each in ("Send an order.", "Shipping now.", "0 of 2"))
    (command,) = [line for line in lines if line.startswith("exagent approve")]
    voted = sh(*shlex.split(command), "--by", "ann")
    assert "more approvals are needed" in voted
    assert "1 of 2: ann" in voted
    assert '"milk"' in (approved := sh("approve", request.id, "--by", "bob"))
    assert "Approved." in approved
    decided = [line.split()[2:5] for line in sh("show", request.run_id).splitlines()[-2:]]
    assert decided == [["ann", "approved", "ship"], ["bob", "approved", "ship"]]


def test_a_next_command_leaves_out_the_password_of_the_database(postgres):
    url = postgres.url()
    with Runtime(url) as rt:
        ask(rt, "tea")
    shown = CliRunner().invoke(main, ["--db", url, "pending"]).output
    assert "--db" in shown
    assert PASSWORD not in shown


def test_the_beginning_of_an_id_will_do_unless_it_could_mean_another_request(rt, sh):
    first = ask(rt, "tea")
    edit = '{"order": {"items": ["tea", "gin"]}}'
    assert '"gin"' in sh("approve", first.id[:20].upper(), "--args", edit, "--by", "ann")
    (second,) = rt.resume(first.run_id).pending
    assert "several requests" in sh("approve", first.id[:20], "--by", "bob", exits=1)
    sh("approve", second.id[:31], "--by", "bob")
    assert "ready" in sh("show", first.run_id[:20])


def test_the_beginning_of_an_id_that_a_user_has_chosen_shows_a_run_but_changes_none(rt, sh):
    ask(rt, "tea", id="ticket-42")
    assert "ticket-42" in sh("show", "ticket-4")
    assert "no run 'ticket-4'" in sh("cancel", "ticket-4", exits=1)


def test_each_run_of_a_list_is_told_its_own_verdict(rt, sh):
    ids = [ask(rt, "tea", id="one").id, ask(rt, "tea", "milk", id="two").id]
    said = sh("approve", *ids, "--by", "ann")
    assert "Approved. Run one" in said
    assert "more approvals are needed. Run two" in said


def test_show_has_what_the_user_has_sent_since_the_request(rt, sh):
    agent = scripted([ToolCall("ship", {"order": {"items": ["tea"]}}), "done"], ship)
    run = (talk := rt.conversation(agent, "talk")).chat("Go")
    talk.send("No, wait")
    assert all("No, wait" in sh("show", id).partition("user since")[2] for id in (run.id, "talk"))


def test_several_requests_are_decided_at_once(rt, sh):
    ids = [ask(rt, name).id for name in "abc"]
    assert [run["status"] for run in json.loads(sh("approve", *ids[:2], "--json"))] == ["ready"] * 2
    assert "Denied." in sh("deny", ids[2])


@pytest.mark.parametrize("command", ["runs", "pending", "review", "show", "approve"])
def test_a_command_that_finds_nothing_points_to_the_namespace_that_has_something(rt, sh, command):
    given = {"show": ["r"], "approve": [ask(rt, "tea", id="r").id]}.get(command, [])
    assert "Try --namespace with 'acme'" in sh(command, *given, options=(), exits=len(given))


def test_review_walks_through_the_inbox(rt, sh, monkeypatch):
    monkeypatch.setattr(review, "discard_typeahead", lambda: None)
    runs = [ask(rt, name).run_id for name in "abcd"] + [rt.run(scripted([]), "Go").id]
    typed = ["what", "a", "d", "No.", "e", "{", "e", '{"order": {"items": ["z"]}}', "", "retry"]
    assert "Decided 4, and left 1." in sh("review", "--by", "ann", typed="\n".join(typed) + "\n")
    verdicts = [[it.verdict for it in rt.get(id).decisions] for id in runs]
    assert (verdicts, rt.get(runs[-1]).status) == (
        [["approved"], ["denied"], ["edited"], [], []],
        "ready",
    )


def test_review_approves_nothing_that_was_typed_before_it_was_shown(rt, sh):
    request = ask(rt, "tea", "milk")
    assert "Decided 0" in sh("review", typed="a\na\n")
    assert prompts.why_not_for(rt.approve(request.id, by="Ann").pending[0], "ann")
    assert "has already approved" in sh("review", "--by", "ann")


def test_an_account_is_made_changed_and_shown(rt, sh):
    sh("account", "team", "--usd", "$1,200", "--per", "Month")
    rows = [line.split()[:6] for line in sh("account", "team", "--steps", "5").splitlines()[1:]]
    assert rows == [
        ["team", "usd", "$1200.00", "$0.00", "$0.00", "month"],
        ["team", "steps", "5", "0", "0", "month"],
    ]
    changed = json.loads(
        sh("account", "team", "--steps", "9", "--replace", "--per", "none", "--json")
    )
    assert (changed["limit"]["usd"], changed["limit"]["steps"], changed["per"]) == (None, 9, None)
    assert "team" in sh("account")
    assert "no account 'tema'" in sh("account", "tema", exits=1)


def test_usage_labels_namespaces_and_erase(rt, sh):
    rt.conversation(scripted(["Hi."]), "c", labels={"user": "u7"}).chat("Hello")
    ask(rt, "tea", id="r", labels={"user": "u8"})
    assert [it["id"] for it in json.loads(sh("runs", "--label", "user=u8", "--json"))] == ["r"]
    assert "Nothing is pending" in sh("pending", "--label", "user=u7")
    assert sh("namespaces") == "acme\n"
    assert "with 1 turns and 0 queued" in sh("erase", "c")
    assert "is needs_human: cancel it first" in sh("erase", "r", exits=1)
    table = sh("usage", "--by", "namespace,label:user", "--since", "30d", options=())
    assert [line.split()[:3] for line in table.splitlines()[1:]] == [
        ["acme", "(none)", "1"],
        ["acme", "u8", "1"],
    ]
    assert json.loads(sh("usage", "--by", "day", "--until", "2020-01-01", "--json")) == []
