"""A provider on loopback, which speaks all three APIs and refuses what a real one would refuse."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from exagent import Price, models
from tests.support.wire import FORMATS, Say

KEY = "sk-not-a-real-key"


@dataclass
class Raw:
    """Sent as it is. A list of bytes is a stream in those chunks."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def error(status, message="no", **headers):
    return Raw({"error": {"message": message}}, status, headers)


def stream(events):
    lines = [each if isinstance(each, str) else json.dumps(each) for each in events]
    names = [f"event: {e['type']}\n" if isinstance(e, dict) and "type" in e else "" for e in events]
    return Raw(
        [f"{name}data: {line}\n\n".encode() for name, line in zip(names, lines, strict=True)]
    )


class Provider(ThreadingHTTPServer):
    """Each of `replies` is a `Say`, a `Raw`, a function of the request, or None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.requests, self.headers, self.refused = [], [], [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def model(self, api="OpenAIChat", name="small", **options):
        own = {"base_url": self.url, "api_key": KEY, "price": Price(1, 2, "0.1")}
        return getattr(models, api)(name, **own | options)

    def handle_error(self, *_):
        """A client that has gone is no error of the server's."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers.append(self.headers)
        path = self.path.partition("?")[0]
        format = next(each for each in FORMATS.values() if path.endswith(each.path[3:]))
        try:
            format.check(request)
            reply = self.server.replies.pop(0)
        except (LookupError, ValueError) as problem:
            self.server.refused.append(repr(problem))
            reply = error(400, repr(problem))
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Say):
            reply = (
                stream(format.events(reply)) if request.get("stream") else Raw(format.reply(reply))
            )
        self.close_connection = True
        if reply is not None:
            self._send(reply)

    def _send(self, reply):
        body = reply.body
        is_stream = isinstance(body, list) and all(isinstance(each, bytes) for each in body)
        is_stream = is_stream or hasattr(body, "__next__")
        chunks = (
            body if is_stream else [body if isinstance(body, bytes) else json.dumps(body).encode()]
        )
        kind = "text/event-stream" if is_stream else "application/json"
        self.send_response(reply.status)
        standard = {"Content-Type": kind, "Transfer-Encoding": "chunked", "Connection": "close"}
        for name, value in (standard | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, chunks):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
