"""Who gets in, from where, and with how much."""

import re

import pytest
from fastapi import HTTPException

from exagent import AsyncRuntime, Budget, InvalidInput, Runtime, StoreError, tool
from exagent.journal.store import all_heads
from exagent.web import User, console
from exagent.web.api import actions, reading
from exagent.web.pages import decisions, inbox, runs, spend, stops
from tests.support import scripted
from tests.support.office import Office
from tests.support.web import Visitor, by_cookie, served

ROUTES = [
    (method, prefix + route.path)
    for prefix, modules in (("/api", (reading, actions)), ("", (inbox, decisions, runs, spend)))
    for module in modules
    for route in module.router.routes
    for method in route.methods
]
WRITES = [path for method, path in ROUTES if method == "POST"]


def tips(rt):
    return {head.key: head.tip for head in all_heads(rt._inner._engine.store, None)}


def request_to(office, method, path):
    """One that would succeed, for a user who may make it."""
    verb = path.rpartition("/")[2]
    kind = {"answer": "question", "resolve": "uncertain", "extend": "exhausted", "retry": "failed"}
    item = office.item(kind.get(verb, "approval"))
    id = item.id if "request" in path or (path in WRITES and "/runs" not in path) else item.run_id
    options = {"url": re.sub("{.*}", id, path), "method": method, "params": {}}
    if method == "GET":
        options["params"] = {"id": "chat" if verb == "conversation" else id}
    elif path.startswith("/api"):
        options["json"] = {
            "answer": {"value": 1},
            "resolve": {"done": True},
            "extend": {"budget": {"steps": 9}},
            "signal": {"name": "go"},
            "runs": {"agent": "agent", "input": "Go"},
        }.get(verb, {} if "{" in path else {"ids": [id]})
    else:
        form = {"id": id, "stop": stops.name_of(item), "run": item.run_id, "field-0": "7"}
        options["data"] = form | {"option": "0", "outcome": "done", "limit": "steps", "total": "9"}
    return options


def status_of(visitor, options, **changes):
    with visitor.stream(**options | changes) as response:
        return response.status_code


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_route_refuses_a_stranger_a_reader_and_another_tenant(visit, open_runtime, method, path):
    rt = open_runtime(agents=[scripted(["Hi"])])
    options = request_to(Office(rt), method, path)
    before, theirs = tips(rt), options["params"] | {"namespace": "default"}
    assert status_of(visit(rt, "stranger"), options) == 401
    assert status_of(visit(rt, "reader"), options) == (200 if method == "GET" else 403)
    rival = visit(rt, "rival")
    assert status_of(rival, options, params=theirs) == 403
    if method == "POST":
        for headers in ({"sec-fetch-site": "cross-site"}, {"sec-fetch-site": "same-site"}):
            assert status_of(visit(rt), options, headers=headers) == 403
    assert tips(rt) == before

    own = rival.request(**options)  # In its own namespace, the ids name nothing.
    assert "Words" not in own.text
    assert own.status_code == 404 or method == "GET" or path == "/api/runs"
    assert before.items() <= tips(rt).items()

    assert status_of(visit(rt), options) in (200, 303)
    assert (before.items() <= tips(rt).items()) == (method == "GET" or path == "/api/runs")


def test_no_path_is_open_to_a_stranger_and_every_answer_has_a_policy(visit, memory_rt):
    for path in ("static/console.js", "api/openapi.json", "nothing"):
        refused, allowed = (visit(memory_rt, each).get(path) for each in ("stranger", "reader"))
        assert (refused.status_code, allowed.status_code) == (
            401,
            404 if path == "nothing" else 200,
        )
        for response in (refused, allowed, visit(memory_rt).get("")):
            policy = response.headers["content-security-policy"]
            assert policy.startswith("default-src 'none'")
            assert ("frame-ancestors 'none'" in policy, "unsafe" in policy) == (True, False)


def test_a_right_covers_only_its_own_routes(visit, memory_rt):
    office, bob = Office(memory_rt), visit(memory_rt, "bob")
    others = [path for path in WRITES if not path.endswith(("approve", "deny", "edit"))]
    assert {status_of(bob, request_to(office, "POST", path)) for path in others} == {403}


def test_a_tenant_sees_no_account_process_or_spending_of_another(visit):
    with Runtime(agents=[scripted(["Hi"])]) as rt:
        Office(rt)
        rt.set_account("rival", Budget(usd=1), by="ops")
        rival, admin = visit(rt, "rival"), visit(rt, "admin")
        assert [each["name"] for each in rival.get("api/accounts").json()] == ["rival"]
        assert [rival.get(f"api/{it}").json() for it in ("usage", "processes")] == [[], []]
        assert rival.get("api/namespaces").json() == ["rival"]
        submitted = rival.post(
            "api/runs", json={"agent": "agent", "input": "Go", "accounts": ["account"]}
        )
        assert submitted.status_code == 403
        assert [len(admin.get(f"api/{it}").json()) for it in ("accounts", "processes")] == [2, 1]
        rt.scoped("rival").call(tool(lambda: 1, name="pay", approval=True))
        assert "Also waiting in" in admin.page()
        assert "Also waiting in" not in rival.page() + visit(rt).page()


def test_a_runtime_of_one_tenant_shows_its_users_no_other(visit, memory_rt):
    Office(memory_rt)
    ann = visit(memory_rt.scoped("acme"))
    assert [ann.get(f"api/{it}").json() for it in ("accounts", "runs", "usage")] == [[], [], []]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "https://evil.test"}, 403),
        ({"origin": "https://evil.test", "content-type": "application/json"}, 403),
        ({"origin": "https://ours.test", "host": "ours.test"}, 422),
        ({"origin": "https://ours.test", "x-forwarded-host": "ours.test"}, 422),
    ],
)
def test_with_no_fetch_metadata_a_form_needs_the_consoles_own_origin(
    visit, memory_rt, headers, status
):
    ann = visit(memory_rt)
    del ann.headers["sec-fetch-site"]
    assert ann.post("approve", data={"other": 1}, headers=headers).status_code == status


def test_bodies_and_pages_have_limits(visit, memory_rt):
    ann, large = visit(memory_rt), b" " * (1 << 20) + b"{}"
    assert [ann.post("api/runs", content=it).status_code for it in (large, iter([large]))] == [
        413
    ] * 2
    deep = ann.post("api/runs", content="[" * 100_000, headers={"content-type": "application/json"})
    assert (deep.status_code, ann.get("api/runs?limit=501").status_code) == (400, 422)


def test_auth_may_be_async_or_redirect_and_nothing_else_counts_as_a_user(caplog):
    async def auth(request):
        if request.cookies["name"] == "new":
            raise HTTPException(303, headers={"location": "/login"})
        return {"true": True, "text": "ann"}.get(request.cookies["name"]) or by_cookie(request)

    rt = AsyncRuntime()
    with served(console(rt, auth=auth), then=rt.close) as address:
        for name, status in (("ann", 200), ("new", 303), ("true", 500), ("text", 500)):
            with Visitor(address, name) as visitor:
                assert visitor.get("").status_code == status
    assert "auth must give a User" in caplog.text


def test_a_store_that_fails_is_not_named_to_the_user(visit, memory_rt, monkeypatch):
    def fail(query):
        raise StoreError("postgresql://db.internal is gone")

    monkeypatch.setattr(memory_rt._inner._engine.store, "runs", fail)
    response = visit(memory_rt).get("runs", headers={"accept": "text/html"})
    assert (response.status_code, "db.internal" in response.text) == (503, False)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda rt: console(rt, auth=None), "auth is a function"),
        (lambda rt: console(rt, auth=User("ann")), "auth is a function"),
        (lambda rt: console("runs.db", auth=by_cookie), "Give a Runtime"),
        (lambda rt: User(None), "A user's name"),
        (lambda rt: User("ann", can=["aprove"]), "but not 'aprove'"),
        (lambda rt: User("ann", namespaces=None), "must be a list"),
        (lambda rt: User("ann", namespaces=[None]), "Each of namespaces"),
        (lambda rt: User("ann", namespaces=["*"]), "not a list that has it"),
    ],
)
def test_a_mistake_in_setting_up_is_refused(memory_rt, make, text):
    with pytest.raises(InvalidInput, match=text):
        make(memory_rt)
