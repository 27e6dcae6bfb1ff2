import threading

import pytest

from exagent import Agent, Budget, InvalidInput, ModelUnavailable, Runtime, ToolCall, tool
from exagent.testing import FunctionModel
from tests.support import scripted, until

pay = tool(lambda: "paid", name="pay", approval=True)
agent = scripted([ToolCall("pay"), "done"], pay)


def test_it_hears_once_of_each_request_and_each_stop_that_needs_a_person(store):
    with Runtime(store, on_attention=(heard := []).append) as rt:
        (request,) = rt.scoped("acme").run(agent, "Go", id="asks").pending
        rt.scoped("acme").approve(request.id, by="ann")  # However soon, it is still heard of.
        rt.run(agent, "Go", id="poor", budget=Budget(steps=0))
        rt.run(scripted([]), "Go", id="fails")
        rt.run(scripted(["Hi."]), "Go", id="fine")
    with Runtime(store, agents=[agent], on_attention=heard.append) as rt:
        rt.work(namespaces="*", until_idle=True)
    assert sorted((it.namespace, it.run_id, it.kind) for it in heard) == [
        ("acme", "asks", "approval"),
        ("default", "fails", "failed"),
        ("default", "poor", "exhausted"),
    ]
    assert [it.request for it in heard if it.request] == [request]


def test_a_worker_tells_of_what_a_process_without_the_function_has_left(rt, store):
    for name in ("mine", "other"):
        rt.scoped(name).run(agent, "Go", id="open")
    rt.scoped("mine").cancel(rt.scoped("mine").run(agent, "Go").id, by="ann")
    with Runtime(store, agents=[agent], on_attention=(heard := []).append) as worker:
        worker.work(namespaces=["mine", "zebra"], until_idle=True)
    assert [(it.namespace, it.run_id) for it in heard] == [("mine", "open")]


def test_it_is_called_again_after_it_has_raised_and_holds_up_no_run(store):
    calls, release = [], threading.Event()

    def tell(item):
        calls.append(item.run_id)
        release.wait(60)
        if len(calls) == 1:
            raise OSError("The chat service is down.")

    with Runtime(store, on_attention=tell) as rt:
        assert rt.run(agent, "Go", id="r").status == "needs_human"
        release.set()
        until(lambda: len(calls) == 2)
    assert calls == ["r", "r"]


def test_what_it_never_took_is_left_to_the_next_process(store):
    async def broken(item):
        raise OSError

    with Runtime(store, on_attention=broken) as rt:
        rt.run(agent, "Go", id="r")
    with Runtime(store, agents=[agent], on_attention=(heard := []).append) as rt:
        rt.work(until_idle=True)
    assert [it.run_id for it in heard] == ["r"]


def test_a_vote_and_a_return_to_the_same_stop_are_no_news_but_a_stop_after_extend_is(store):
    def down(request):
        raise ModelUnavailable("down", transient=False)

    with Runtime(store, on_attention=(heard := []).append) as rt:
        rt.run(Agent("a", FunctionModel(down)), "Go", id="outage")
        rt.run(agent, "Go", id="poor", budget=Budget(tokens=1))
        until(lambda: len(heard) == 2)
        rt.resume("outage")
        rt.extend("poor", Budget(tokens=2), by="ops")
        rt.resume("poor")
    assert sorted(it.run_id for it in heard) == ["outage", "poor", "poor"]


def test_it_hears_of_a_run_that_fails_again_after_a_retry(store):
    with Runtime(store, on_attention=(heard := []).append) as rt:
        rt.call(tool(lambda: 1 / 0, name="look", effect="read", retries=0), id="r")
        until(lambda: heard)
        rt.retry("r", by="ops")
        rt.resume("r")
    assert [it.kind for it in heard] == ["failed", "failed"]


def test_it_hears_of_a_run_that_workers_cannot_take_up(rt, store):
    def no_deps(context):
        raise KeyError("tenant")

    rt.submit(agent, "Go")
    with Runtime(store, agents=[agent], deps=no_deps, on_attention=(heard := []).append) as worker:
        worker.work(until_idle=True)
    assert [it.kind for it in heard] == ["cannot_resume"]


def test_it_may_decide_the_request(store):
    with Runtime(store, on_attention=lambda item: rt.approve(item.id, by="bot")) as rt:
        rt.run(agent, "Go", id="r")
        until(lambda: rt.get("r").status == "ready")


def test_it_must_be_a_function():
    with pytest.raises(InvalidInput, match="on_attention"):
        Runtime(on_attention="slack")
