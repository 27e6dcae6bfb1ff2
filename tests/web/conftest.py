from contextlib import ExitStack

import pytest
from fastapi import FastAPI

from exagent.web import console
from tests.support.web import Visitor, by_cookie, served


@pytest.fixture
def visit():
    """Serves a runtime's console under a prefix, and gives a visitor of it."""
    with ExitStack() as stack:
        addresses = {}

        def visitor(rt, name="ann"):
            if rt not in addresses:
                (app := FastAPI()).mount("/agents", console(rt, auth=by_cookie))
                addresses[rt] = stack.enter_context(served(app))
            return stack.enter_context(Visitor(f"{addresses[rt]}/agents", name))

        yield visitor
