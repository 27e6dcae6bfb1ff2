import os
import shutil
import socket
import time
from pathlib import Path

import pytest

from exagent import Agent, ToolResult
from exagent.testing import FunctionModel, ScriptedModel

ROOT = Path(__file__).parents[2]


def scripted(script, *tools, **options):
    return Agent("agent", ScriptedModel(script), tools=tools, **options)


def spy(script):
    """A scripted model, and the list of the requests that it gets."""
    seen = []
    return FunctionModel(lambda request: seen.append(request) or script[request.step]), seen


def results(run):
    return [(m.status, m.content) for m in run.messages if isinstance(m, ToolResult)]


def statuses(run):
    return [status for status, _ in results(run)]


def until(condition, seconds=60):
    """Wait for something that another thread or process does."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)
    return value


def require(program):
    """A user's machine may lack it. CI may not."""
    debians = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1]), "/usr/sbin"]
    if (
        path := shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *debians]))
    ) is None:
        assert not os.environ.get("CI"), f"{program} must be installed in CI"
        pytest.skip(f"{program} is not installed")
    return path


def shared(folder):
    """Other people's data, which may lie beside the checkout and is never copied into it."""
    path = ROOT.parent / "shared" / folder
    if not path.is_dir():
        pytest.skip(f"the third-party data in ../shared/{folder} is absent")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
