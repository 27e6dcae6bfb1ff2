"""A Chat Completions server on loopback, which refuses what a provider would refuse."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text=None, calls=(), finish="stop", usage=(10, 5)):
    wired = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, name, arguments in calls
    ]
    message = {"role": "assistant", "content": text, "tool_calls": wired or None}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": counts}


def objection(messages):
    awaited, seen = [], set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in awaited or not isinstance(message["content"], str):
                return "a tool message has no call"
            awaited.remove(message["tool_call_id"])
        elif awaited:
            break
        elif message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            return "an assistant message is empty"
        for call in message.get("tool_calls", ()):
            if not call["id"] or call["id"] in seen:
                return "a call's id is empty or repeated"
            if not re.fullmatch(r"[\w-]{1,64}", call["function"]["name"], re.ASCII):
                return "a call's name is illegal"
            json.loads(call["function"]["arguments"]).keys()
            seen.add(call["id"])
            awaited.append(call["id"])
    return "a call has no tool message" if awaited else None


class Provider(ThreadingHTTPServer):
    """Each of `replies` is a body, or a status, a body and headers; None drops the connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.requests, self.keys = [], [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.append(self.headers["Authorization"])
        problem = objection(request["messages"])
        reply = (
            (400, {"error": {"message": problem}}, {}) if problem else self.server.replies.pop(0)
        )
        if reply is None:
            return
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
