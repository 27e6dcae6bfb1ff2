import os
import signal

import pytest
from hypothesis import Phase, settings

from exagent import Runtime
from exagent.journal.audit import audit_store
from exagent.runtime.storage.open import open_store
from tests.support.app import App
from tests.support.provider import Provider
from tests.support.servers import Postgres
from tests.support.wire import FORMATS

_phases = [Phase.generate] if os.environ.get("NO_SHRINKING") else list(Phase)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, phases=_phases)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_provider(monkeypatch):
    """No test may find a real key, or a provider's address, in the environment."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL")) or name.startswith(("EXAGENT_", "ANTHROPIC_")):
            monkeypatch.delenv(name)


def assert_sound(store):
    assert [(key, problem) for key, problem in audit_store(store) if problem] == []


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Of a database that processes can share."""
    is_sqlite = request.param == "sqlite"
    return str(tmp_path / "runs.db") if is_sqlite else request.getfixturevalue("postgres").url()


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    """Whatever a test leaves in it must pass every invariant."""
    if request.param == "postgres":
        store = open_store(request.getfixturevalue("postgres").url())
    else:
        store = open_store(tmp_path / "runs.db" if request.param == "sqlite" else ":memory:")
    yield store
    assert_sound(store)
    store.close()


@pytest.fixture
def bank():
    """The outside world, in which a test's tools note what they have done."""
    return []


@pytest.fixture
def rt(store):
    with Runtime(store) as runtime:
        yield runtime


@pytest.fixture
def memory_rt():
    """For what does not depend on the store."""
    with Runtime(store := open_store(":memory:")) as runtime:
        yield runtime
    assert_sound(store)


@pytest.fixture
def app(tmp_path):
    with App(tmp_path) as app:
        yield app
        assert_sound(app.store)


@pytest.fixture
def shared_app(tmp_path, location):
    with App(tmp_path, location) as app:
        yield app
        assert_sound(app.store)


@pytest.fixture
def provider():
    """It must never have had to refuse a request."""
    with Provider() as provider:
        yield provider
    assert provider.refused == []


@pytest.fixture(params=FORMATS)
def api(request):
    return request.param


def pytest_terminal_summary(terminalreporter):
    """Tests that explore say how much they covered."""
    for report in terminalreporter.stats.get("passed", ()):
        for _, text in report.user_properties:
            terminalreporter.write_line(text)
