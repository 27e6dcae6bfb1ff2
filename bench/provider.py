"""A Chat Completions server that does as little as it can, so that its clients are what is timed.

The model's name says what to do: `loop-N` asks for N tool calls, one a turn, and `stream-N`
answers in N deltas. It prints its port.
"""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
ABOUT = {"id": "bench", "created": 1, "model": "bench"}


def completion(turn: int, turns: int) -> bytes:
    function = {"name": "fetch", "arguments": json.dumps({"turn": turn})}
    call = {"tool_calls": [{"id": f"c{turn}", "type": "function", "function": function}]}
    message = {"role": "assistant", **(call if turn < turns else {"content": f"done:{turn}"})}
    reason = "tool_calls" if turn < turns else "stop"
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    return json.dumps(
        {**ABOUT, "object": "chat.completion", "choices": choices, "usage": USAGE}
    ).encode()


@cache
def stream(deltas: int) -> bytes:
    """Each event is an HTTP chunk of its own, as a provider sends them."""

    def event(delta: dict, reason: str | None = None, **more: object) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return json.dumps({**ABOUT, "object": "chat.completion.chunk", "choices": choices, **more})

    events = [event({"role": "assistant", "content": "word "})] * deltas
    lines = [f"data: {each}\n\n" for each in (*events, event({}, "stop", usage=USAGE), "[DONE]")]
    return "".join(f"{len(line):x}\r\n{line}\r\n" for line in (*lines, "")).encode()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while True:
        try:
            head = await reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, ConnectionError):
            return writer.close()
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head, re.I)[1]))
        kind, size = re.search(rb'"(loop|stream)-(\d+)"', body).groups()
        if kind == b"loop":
            reply = completion(body.count(b'"tool_call_id"'), int(size))
            about = b"Content-Type: application/json\r\nContent-Length: %d" % len(reply)
        else:
            reply = stream(int(size))
            about = b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked"
        writer.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (about, reply))


@contextmanager
def serving() -> Iterator[str]:
    """Gives the URL of this server, in a process of its own."""
    command = [sys.executable, "-m", "bench.provider"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=1 << 24)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
