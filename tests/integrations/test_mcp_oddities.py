"""Against an MCP server over HTTP that sends what the official SDK never would."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from exagent import MCP, Agent, Runtime, ToolCall, ToolsUnavailable, tool
from exagent.testing import FunctionModel
from tests.support import results, scripted, until
from tests.support.wire import Say

PAY = {"name": "pay", "inputSchema": {"type": "object"}}


class Server(ThreadingHTTPServer):
    """`statuses` has, for each method, the HTTP errors that its next requests get."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.tools, self.statuses, self.calls = [PAY], {}, []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def answer(self, method, params):
        if method == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        if method == "tools/list":
            return {"result": {"tools": self.tools}}
        if method != "tools/call":
            return {"error": {"code": -32601, "message": "Method not found"}}
        self.calls.append(params.get("arguments"))
        self.may_answer.wait()
        return {"result": {"content": [{"type": "text", "text": "paid"}]}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body = 202, b""
        if errors := self.server.statuses.get(message["method"]):
            status, body = errors.pop(0), b'{"error": "no"}'
        elif "id" in message:
            answer = self.server.answer(message["method"], message.get("params"))
            status, body = (
                200,
                json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}).encode(),
            )
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture
def rt(server):
    with Runtime() as rt:
        yield rt


def payer(server, *tools, args=None, **options):
    first = [ToolCall(each.spec.name) for each in tools]
    return scripted([*first, ToolCall("pay", args or {}), "ok"], MCP(server.url, **options), *tools)


@pytest.mark.parametrize(
    ("odd", "is_offered"),
    [
        ({"outputSchema": {"$ref": "#/$defs/T", "$defs": {"T": {}}}}, True),
        ({"outputSchema": {"type": "array"}, "icons": 3, "annotations": "none"}, True),
        ({"inputSchema": None, "description": 7}, True),
        ({"inputSchema": {"properties": [], "required": None}}, True),
        ({"inputSchema": {"anyOf": [{"required": ["a"]}, True]}}, True),
        ({"inputSchema": {"$ref": "#/$defs/A", "$defs": {"A": {"oneOf": [{}]}}}}, True),
        ({"inputSchema": {"properties": {"a": "string"}}}, False),
        ({"inputSchema": {"required": True}}, False),
        ({"inputSchema": {"properties": {"a": {"$ref": "#/nowhere"}}}}, False),
        ({"name": None}, False),
    ],
)
def test_one_odd_tool_spoils_neither_its_server_nor_a_request(
    server, rt, provider, api, odd, is_offered
):
    server.tools.append(PAY | {"name": "odd"} | odd)
    provider.replies += [Say(calls=[("c", "pay", "{}")]), Say("ok")]
    run = rt.run(Agent("a", provider.model(api), tools=[MCP(server.url)]), "Go")
    assert results(run) == [("succeeded", "paid")]
    assert len(provider.requests[0]["tools"]) == 1 + is_offered


def test_arguments_are_mended_and_then_checked_against_the_whole_schema(server, rt):
    properties = {"ids": {"type": "array"}, "note": {"type": "string"}}
    schema = {"properties": properties, "anyOf": [{"required": ["ids"]}]}
    server.tools = [PAY | {"inputSchema": schema}]
    assert results(rt.run(payer(server), "Go"))[0][0] == "validation_error"
    run = rt.run(payer(server, args={"ids": "[1]", "note": None}, approval=True), "Go")
    shown = run.pending[0].args
    rt.approve(run.pending[0].id, by="ops")
    assert (rt.resume(run.id).output, server.calls) == ("ok", [shown])
    assert shown == {"ids": [1]}


@pytest.mark.parametrize("status", [401, 403, 429])
@pytest.mark.parametrize("methods", [["tools/call"], ["tools/list"], ["tools/list", "initialize"]])
def test_an_http_refusal_shows_its_status_and_leaves_no_doubt(server, rt, status, methods):
    expire = tool(lambda: server.statuses.update({m: [status] * 9 for m in methods}), name="expire")
    run = rt.run(payer(server, expire), "Go")
    outcome, text = results(run)[1]
    assert (run.output, outcome, f"HTTP {status}" in text, server.calls) == (
        "ok",
        "failed",
        True,
        [],
    )


def test_any_other_http_error_leaves_a_write_uncertain(server, rt):
    server.statuses["tools/call"] = [502]
    assert rt.run(payer(server), "Go").status == "uncertain"


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_a_call_that_was_never_sent_is_never_uncertain(server, rt, effect):
    crash = tool(lambda: server.statuses.update({"tools/list": [500] * 99}), name="crash")
    run = rt.run(payer(server, crash, effects={"pay": effect}), "Go")
    assert (run.reason, run.pending, server.calls) == ("tool_error", (), [])


def test_a_failed_listing_leaves_a_call_in_flight_its_connection(server, rt):
    agent = payer(server)
    other = Agent("other", FunctionModel(lambda _: "hi"), tools=agent.tools)
    server.may_answer.clear()
    with ThreadPoolExecutor() as pool:
        paying = pool.submit(rt.run, agent, "Go")
        until(lambda: server.calls)
        server.statuses["tools/list"] = [500, 429]
        try:
            with pytest.raises(ToolsUnavailable, match="HTTP 429"):
                rt.run(other, "Go")
        finally:
            server.may_answer.set()
    assert (results(paying.result()), rt.run(other, "Go").output) == ([("succeeded", "paid")], "hi")
