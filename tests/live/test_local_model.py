"""A real model on loopback. Run with `make test-live`."""

import subprocess
import urllib.request
from pathlib import Path
from typing import Literal

import pytest

from exagent import Agent, Runtime, TextDelta, models
from tests.support import free_port, results, until

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def url():
    port = free_port()

    def is_up():
        assert server.poll() is None, "the model server did not start"
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return True
        except urllib.error.HTTPError as loading:
            loading.close()
        except OSError:
            pass

    with subprocess.Popen([Path(__file__).with_name("serve"), str(port)]) as server:
        try:
            until(is_up, seconds=1500)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_refund_is_called_approved_killed_recovered_and_answered(app, url, api, streamed):
    app.deploy(f'''
        @tool(approval=True)
        def refund(order_id: str):
            """Refund an order."""
            log(order_id)
            die()

        @refund.reconcile(settle=0)
        def find(order_id):
            return Done("refunded") if order_id in ledger() else NOT_DONE

        kind = exagent.models.{api}
        model = kind("local", base_url="{url}", price=Price(1, 2), stream={streamed})
        agent = Agent("support", model, tools=[refund], settings={{"temperature": 0}})
    ''')
    start = "rt.run(agent, 'Call refund with order_id A17', id='r', budget=Budget(usd='0.004'))"
    assert app.run(start) == "needs_human"
    assert (app.request().tool, app.request().args) == ("refund", {"order_id": "A17"})
    app.operator.approve(app.request().id, by="ops")
    assert [app.resume(), app.resume()] == ["killed", "succeeded"]
    run = app.get()
    assert (app.ledger, results(run)) == (["A17"], [("succeeded", "refunded")])
    assert (bool(run.output), run.usage.accuracy) == (True, "reported")
    events = app.operator.events("r")
    reserved = [e.data["hold"]["input_tokens"] for e in events if e.type == "prompt"]
    costs = [e.data["cost"] for e in events if e.type == "outcome"]
    reported = [cost["input_tokens"] for cost in costs if "steps" in cost]
    assert all(bound >= used for bound, used in zip(reserved, reported, strict=True))


def test_text_arrives_in_pieces_that_add_up_to_the_answer(url, api):
    model = getattr(models, api)("local", base_url=url)
    agent = Agent("a", model, settings={"temperature": 0, "max_tokens": 300})
    with Runtime() as rt:
        *events, last = rt.stream(agent, "What is the capital of France?")
    pieces = [each.text for each in events if isinstance(each, TextDelta)]
    assert (len(pieces) > 1, "".join(pieces)) == (True, last.run.output)
    assert ("Paris" in last.run.output, last.run.usage.accuracy) == (True, "reported")


def test_the_server_says_that_a_request_is_too_long(url, api):
    agent = Agent("a", getattr(models, api)("local", base_url=url))
    with Runtime() as rt:
        assert rt.run(agent, "word " * 5000).reason == "context_overflow"


def test_a_typed_output_by_the_servers_own_means(url):
    model = models.OpenAIChat("local", base_url=url)
    agent = Agent(
        "a",
        model,
        output=Literal["Paris", "Rome"],
        output_mode="native",
        settings={"temperature": 0},
    )
    with Runtime() as rt:
        assert rt.run(agent, "What is the capital of France?").output == "Paris"
