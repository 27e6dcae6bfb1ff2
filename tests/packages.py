"""`make packages`: installs each distribution outside the checkout, and uses it.

Usage: python -m tests.packages [PYTHON]

The wheel, the sdist and the last commit each run the README's program and the command, with no
extras. Then the wheel is tried with each extra alone, and with the manual's page on conformance.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.integrations.peers import PEERS
from tests.support import ROOT
from tests.support.manual import blocks, try_the_commands_of_the_kit
from tests.support.provider import Provider
from tests.support.servers import Postgres
from tests.support.wire import Say

PRELUDE = """
from exagent import MCP, Agent, AsyncRuntime, Runtime, models, run, testing
hello = Agent("hello", testing.ScriptedModel(["Hi."]))
def say(run): assert run.output == "Hi."
"""
MODEL = "say(run(Agent('a', models.{}('m', base_url={!r}, api_key='k')), 'Hello'))"


@contextmanager
def installed(requirement: str) -> Iterator[Path]:
    """A folder with nothing in it but `env`."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*(sys.argv[1:] or [sys.executable]), "-m", "venv", "env"], cwd=folder)
        output_of(Path(folder), "pip", "install", "-q", requirement)
        yield Path(folder)
        print(f"ok  {requirement}", flush=True)


def output_of(folder: Path, program: str, *words: str) -> str:
    command = [folder / "env/bin" / program, *words]
    return subprocess.run(command, cwd=folder, check=True, text=True, stdout=subprocess.PIPE).stdout


def try_the_readme(folder: Path) -> None:
    (folder / "app.py").write_text(blocks(ROOT / "README.md", "python"))
    assert output_of(folder, "python", "app.py") == "needs_human\nRefunded.\n"
    assert "succeeded" in output_of(folder, "exagent", "--db", "runs.db", "show", "ticket-42")
    output_of(folder, "exagent", "--db", "runs.db", "verify")


def try_the_kit(folder: Path) -> None:
    page = ROOT / "docs/conformance.md"
    (folder / "test_page.py").write_text(blocks(page, "python"))
    assert "a stored commit was refused" in output_of(folder, "pytest", "-qs", "test_page.py")
    try_the_commands_of_the_kit(folder, folder / "env/bin")


def try_the_extras(wheel: Path) -> None:
    with Provider() as provider, Postgres() as postgres:
        provider.replies = [Say("Hi.")] * 2
        server = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
        uses = {
            "openai": MODEL.format("OpenAIChat", provider.url),
            "anthropic": MODEL.format("Anthropic", provider.url),
            "mcp": f"say(run(Agent('a', hello.model, tools=[MCP({server})]), 'Hello'))",
            "otel": "from exagent.integrations.otel import OpenTelemetry; "
            "say(run(hello, 'Hello', tracing=OpenTelemetry()))",
            "postgres": f"say(Runtime({postgres.url()!r}).run(hello, 'Hello'))",
            **{
                name.replace("_", "-"): f"from exagent.integrations.{name} import durable"
                for name in PEERS
            },
            "web": "from exagent.web import console, chat; import uvicorn; "
            "assert console(AsyncRuntime(), auth=print).openapi()['paths']",
            "temporal": "from exagent.integrations.temporal import Activities; "
            "assert Activities(AsyncRuntime()).all",
        }
        for extra, program in uses.items():
            with installed(f"{wheel}[{extra}]") as folder:
                output_of(folder, "python", "-c", PRELUDE + program)


if __name__ == "__main__":
    shutil.rmtree(dist := ROOT / "dist", ignore_errors=True)
    build = [sys.executable, "-m", "maturin", "build", "-q", "--release", "--sdist", "-o", dist]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    for source in (wheel, sdist, f"git+{ROOT.as_uri()}"):
        with installed(str(source)) as folder:
            try_the_readme(folder)
    try_the_extras(wheel)
    with installed(f"{wheel}[testing]") as folder:
        try_the_kit(folder)
