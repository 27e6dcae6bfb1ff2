from contextlib import ExitStack

import pytest
from fastapi import FastAPI

from exagent import Runtime
from exagent.web import console
from tests.support.web import Visitor, by_cookie, served


@pytest.fixture
def open_runtime():
    """What it opens is closed after the servers, whose streams may still be ending."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Runtime(*args, **options))


@pytest.fixture
def visit(open_runtime):
    """Serves a runtime's console under a prefix, and gives a visitor of it."""
    with ExitStack() as stack:
        addresses = {}

        def visitor(rt, name="ann"):
            if rt not in addresses:
                (app := FastAPI()).mount("/agents", console(rt, auth=by_cookie))
                addresses[rt] = stack.enter_context(served(app))
            return stack.enter_context(Visitor(f"{addresses[rt]}/agents", name))

        yield visitor
