"""A real model on loopback. Run with `make test-live`."""

import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support import results, until

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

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


def test_a_refund_is_called_approved_killed_recovered_and_answered(app, url):
    app.deploy(f'''
        from exagent.models import OpenAIChat

        @tool(approval=True)
        def refund(order_id: str):
            """Refund an order."""
            log(order_id)
            die()

        @refund.reconcile(settle=0)
        def find(order_id):
            return Done("refunded") if order_id in ledger() else NOT_DONE

        model = OpenAIChat("local", base_url="{url}", price=Price(1, 2))
        agent = Agent("support", model, tools=[refund], settings={{"temperature": 0}})
    ''')
    start = "rt.run(agent, 'Call refund with order_id A17', id='r', budget=Budget(usd='0.003'))"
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
