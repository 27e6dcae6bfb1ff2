"""The models and settings that the manual shows are those that the providers take today."""

import ast
import os
import re
import subprocess
import sys
from typing import get_args

import pytest
from anthropic._data import DEPRECATED_MODELS
from anthropic.types import Model as ClaudeModel
from openai.types.shared import chat_model

import exagent
from exagent import Agent
from tests.support import ROOT
from tests.support.provider import KEY, Raw
from tests.support.wire import Say

MANUAL = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
EXAMPLES = "\n".join(path.read_text() for path in ROOT.glob("examples/*.py"))
NAMES = sorted(set(re.findall(r'"((?:openai[a-z-]*|anthropic):[\w.-]+)"', MANUAL + EXAMPLES)))
SETTINGS = re.findall(r'(?:settings=|`settings` .*such as `)(\{".*?\})', MANUAL)


@pytest.fixture
def on_loopback(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url.removesuffix("/v1"))
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
    return provider


def test_every_model_is_in_its_sdks_list_and_is_not_being_retired():
    with open(chat_model.__file__) as source:
        retired = re.findall(r'"([\w.-]+)"', source.read().partition("Deprecated values")[2])
    assert "gpt-5" in retired
    current = {
        "openai": set(get_args(chat_model.ChatModel)) - set(retired),
        "anthropic": set(get_args(get_args(ClaudeModel)[0])) - DEPRECATED_MODELS.keys(),
    }
    named = [re.fullmatch(r"([a-z]+)[a-z-]*:(.*)", name).groups() for name in NAMES]
    assert {provider for provider, _ in named} == current.keys()
    assert [name for provider, name in named if name not in current[provider]] == []
    assert [name for name in NAMES if Agent("a", name).model.price is None] == []


@pytest.mark.parametrize("name", NAMES)
def test_every_model_takes_every_setting(on_loopback, name):
    assert len(SETTINGS) >= 2
    for settings in map(ast.literal_eval, SETTINGS):
        on_loopback.replies.append(Say("Hi"))
        assert exagent.run(Agent("a", name, settings=settings), "Go").output == "Hi"


@pytest.mark.parametrize("name", NAMES)
def test_the_readme_runs_through_approval_and_restart_on_a_real_name(on_loopback, tmp_path, name):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    program = re.sub(r"^model = .*", f"model = {name!r}", program, flags=re.M)
    before, later = program.split("    # Days later", 1)
    restarted = re.sub(r"    run = rt\.run.*", "", before, flags=re.S) + "    #" + later
    call = ("call_1", "refund", '{"order_id": "A1", "cents": 4000}')
    on_loopback.replies += [Say(calls=[call], thinking="It is due."), Say("Refunded.")]
    printed = [
        subprocess.check_output([sys.executable, "-c", part], cwd=tmp_path, env=os.environ)
        for part in (before, restarted)
    ]
    assert printed == [b"needs_human\n", b"Refunded.\n"]
    assert "paid 4000" in str(on_loopback.requests[1])


@pytest.mark.parametrize(
    "reply",
    [
        Raw(b"404 page not found", 404),
        Raw(b"<h1>Not found</h1> This model server has /v1/models and /v1/chat/completions.", 404),
        Raw({"detail": "Method Not Allowed"}, 405),
    ],
)
def test_a_server_without_responses_is_named_and_the_run_goes_on(on_loopback, reply):
    on_loopback.replies += [reply, Say("Hi")]
    with exagent.Runtime() as rt:
        run = rt.run(Agent("a", "openai:m"), "Go", id="r")
        assert (run.reason, '"openai-chat:<name>"' in run.detail) == ("model_unavailable", True)
        assert rt.run(Agent("a", "openai-chat:m"), "Go", id="r").output == "Hi"
    assert ["messages" in request for request in on_loopback.requests] == [False, True]


@pytest.mark.parametrize("said", ["model 'qwen3:8b' does not exist", "Model not found"])
def test_a_missing_model_is_not_taken_for_a_missing_endpoint(on_loopback, said):
    on_loopback.replies.append(Raw({"error": {"message": said}}, 404))
    with exagent.Runtime() as rt:
        run = rt.run(Agent("a", "openai:qwen3:8b"), "Go")
    assert run.reason == "model_unavailable"
    assert said in run.detail
    assert "openai-chat" not in run.detail


def test_settings_written_for_chat_completions_serve_responses(on_loopback):
    def pay(): ...

    settings = {
        "verbosity": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}},
        "tool_choice": {"type": "function", "function": {"name": "pay"}},
    }
    on_loopback.replies.append(Say("{}"))
    exagent.run(Agent("a", "openai:gpt-6.2-sol", tools=[pay], settings=settings), "Go")
    (request,) = on_loopback.requests
    format = {"type": "json_schema", "name": "n", "schema": {}}
    assert request["text"] == {"verbosity": "low", "format": format}
    assert request["tool_choice"] == {"type": "function", "name": "pay"}
