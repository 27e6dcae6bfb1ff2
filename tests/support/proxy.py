"""A proxy between clients and the test's PostgreSQL, which fails as networks do."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Wire(socketserver.ThreadingTCPServer):
    """It can cut all connections, stall some for good, swallow one answer, or change its target."""

    daemon_threads, request_queue_size = True, 100

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target, self.relays, self.swallow_after, self.swallowed = port, set(), None, 0
        self.port, self.is_silent = self.server_address[1], False

    def cut(self):
        for relay in list(self.relays):
            relay.cut()

    def stall(self):
        """Keep the present connections alive, and forward nothing more on them."""
        for relay in list(self.relays):
            relay.is_stalled = True


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        wire, self.is_doomed, self.is_stalled = self.server, False, self.server.is_silent
        with suppress(OSError), socket.create_connection(("127.0.0.1", wire.target)) as self.far:
            for each in (self.request, self.far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire.relays.add(self)
            threading.Thread(target=self.answer, daemon=True).start()
            while data := self.request.recv(65536):
                if wire.swallow_after and wire.swallow_after in data:
                    wire.swallow_after, self.is_doomed = None, True
                if not self.is_stalled:
                    self.far.sendall(data)
            self.cut()
        wire.relays.discard(self)

    def answer(self):
        with suppress(OSError):
            while data := self.far.recv(65536):
                if not (self.is_doomed or self.is_stalled):
                    self.request.sendall(data)
                elif self.is_doomed and data.endswith(b"Z\0\0\0\5I"):  # So the commit is done.
                    self.server.swallowed += 1
                    self.server.cut()
        if not self.is_stalled:
            self.cut()

    def cut(self):
        for each in (self.request, self.far):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextmanager
def wire_to(postgres):
    with Wire(postgres.port) as wire:
        threading.Thread(target=wire.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield wire
        finally:
            wire.shutdown()
            wire.cut()
