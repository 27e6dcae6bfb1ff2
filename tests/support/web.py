"""Serves an ASGI app on loopback, and speaks to it as a browser or an AG-UI client does."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx2
import uvicorn
from ag_ui_validate.pytest_plugin import assert_valid_agui

from exagent.web import User
from tests.support import until

USERS = {
    "ann": User("ann", can="*"),
    "bob": User("bob", can=["approve", "deny"]),
    "reader": User("reader"),
    "rival": User("rival", namespaces=["rival"], can="*"),
    "admin": User("admin", namespaces="*", can="*"),
}


def by_cookie(request):
    return USERS.get(request.cookies.get("name"))


@contextmanager
def served(app, then=None):
    """Yields its address. `then` is awaited on the server's loop, once that has stopped."""

    async def serve():
        await server.serve([listener])
        await (then() if then else asyncio.sleep(0))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=10)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Visitor(httpx2.Client):
    """A signed-in browser, on one of the app's own pages."""

    def __init__(self, address, name="ann"):
        headers = {"sec-fetch-site": "same-origin", "cookie": f"name={name}"}
        super().__init__(base_url=address, headers=headers, timeout=60, verify=False)

    def page(self, path="/", **query):
        response = self.get(path, params=query, headers={"accept": "text/html"})
        assert response.status_code == 200, response.text.partition("<main")[2]
        return response.text.partition("<main")[2]

    def submit(self, path, **form):
        return self.post(path, data=form, headers={"accept": "text/html"})

    @contextmanager
    def connect(self, *messages, thread="t", **fields):
        """Yields the events of one AG-UI run, as they arrive."""
        body = {"threadId": thread, "runId": "run", "messages": list(messages), **fields}
        with self.stream("POST", "/", json=body) as response:
            assert response.status_code == 200, response.read()
            lines = response.iter_lines()
            yield (json.loads(line[5:]) for line in lines if line.startswith("data:"))

    def run(self, *messages, **fields):
        """All the events of one AG-UI run, which must conform."""
        with self.connect(*messages, **fields) as events:
            return conforming(list(events))


def conforming(events):
    assert_valid_agui(events, max_warnings=0)
    return events


def said(text, id="m1"):
    return {"id": id, "role": "user", "content": text}


def of_type(events, type):
    return [each for each in events if each["type"] == type]


def shown_by(events):
    """The roles and texts that a client has of the first agent's messages, after these events."""
    messages = {}
    for event in (each for each in events if "subagentRunId" not in each):
        match event["type"]:
            case "MESSAGES_SNAPSHOT":
                messages = {it["id"]: [it["role"], it.get("content")] for it in event["messages"]}
            case "TEXT_MESSAGE_START":
                assert event["messageId"] not in messages
                messages[event["messageId"]] = ["assistant", ""]
            case "TEXT_MESSAGE_CONTENT":
                messages[event["messageId"]][1] += event["delta"]
            case "TOOL_CALL_RESULT":
                assert event["messageId"] not in messages
                messages[event["messageId"]] = ["tool", event["content"]]
    return [(role, text) for role, text in messages.values() if text and role != "reasoning"]
