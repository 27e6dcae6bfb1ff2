"""A model that a test can hold in mid-response, and a worker beside the test."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from exagent import Agent, ModelResponse, Runtime
from exagent.testing import FunctionModel
from tests.support import until


class Speaker:
    """A model that says its first words, and the rest only when the test lets it."""

    def __init__(self, first=("One", " two"), rest=(" three",)):
        self.first, self.rest = first, rest
        self.has_begun, self.may_end = threading.Event(), threading.Event()
        self.agent = Agent("agent", FunctionModel(self.respond))

    def respond(self, request):
        for word in self.first:
            request.emit.text(word)
        self.has_begun.set()
        assert self.may_end.wait(60)
        for word in self.rest:
            request.emit.text(word)
        return ModelResponse("".join([*self.first, *self.rest]))


@contextmanager
def working(location, agent, *, pubsub=None, **options):
    stop = threading.Event()
    with Runtime(location, agents=[agent], pubsub=pubsub) as rt, ThreadPoolExecutor() as pool:
        worker = pool.submit(rt.work, stop=stop, **options)
        until(lambda: any(each.serves for each in rt.processes()))
        try:
            yield rt
        finally:
            stop.set()
        worker.result()


def read_until(events, condition):
    """The events up to the first after which the condition holds for them all."""
    read = []
    while not (read and condition(read)):
        read.append(next(events))
    return read
