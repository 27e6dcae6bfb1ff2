import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import jsonschema_rs
from click.testing import CliRunner

from exagent import Runtime, tool, workflow
from exagent.cli import main
from tests.support import require, scripted
from tests.support.office import Office


def test_the_api_gives_what_the_command_line_prints_and_what_its_document_says(visit, tmp_path):
    with Runtime(path := tmp_path / "runs.db") as rt:
        office, ann = Office(rt), visit(rt)
        document = ann.get("api/openapi.json").json()
        assert document["servers"] == [{"url": "/agents"}]
        for route, command in {
            "attention": ["pending"],
            "runs": ["runs"],
            "runs/{id}": ["show", office.turn],
            "accounts": ["account"],
            "usage": ["usage", "--by", "day"],
        }.items():
            printed = CliRunner().invoke(main, ["--db", str(path), "--json", *command]).stdout
            given = ann.get(f"api/{route.format(id=office.turn)}?by=day").json()
            assert given == json.loads(printed) != []
            (answer,) = document["paths"][f"/api/{route}"]["get"]["responses"]["200"][
                "content"
            ].values()
            jsonschema_rs.validate(answer["schema"] | {"components": document["components"]}, given)


def test_a_program_submits_signals_decides_and_follows(visit, open_runtime, bank):
    pay = tool(lambda cents: bank.append(cents), name="pay", approval=True)

    @workflow
    async def order(ctx, cents: int) -> str:
        await ctx.run(pay, {"cents": cents})
        return await ctx.wait_for("delivered")

    rt = open_runtime(agents=[order])
    ann, body = visit(rt), {"agent": "order", "input": 500, "id": "a/b c"}
    del ann.headers["sec-fetch-site"]
    assert [ann.post("api/runs", json=body).json()["status"] for _ in range(2)] == ["ready"] * 2
    for change, status in (({"input": 6}, 409), ({"agent": "x"}, 404), ({"by": "x"}, 422)):
        assert ann.post("api/runs", json=body | change).status_code == status
    rt.work(until_idle=True)
    (item,) = ann.get("api/attention").json()
    assert ann.get(f"api/requests/{item['id']}").json()["schema"]["required"] == ["cents"]
    ann.post(f"api/requests/{item['id']}/approve", json={"args": {"cents": 5}})
    late = ann.post(f"api/requests/{item['id']}/deny", json={})
    assert (late.status_code, late.json()["error"]) == (409, "AlreadyDecided")
    ann.post("api/runs/a%2Fb c/signal", json={"name": "delivered", "value": "Thanks"})
    with ann.stream("GET", "api/live/a/b c") as response:
        rt.work(until_idle=True)
        events = [json.loads(it[5:]) for it in response.iter_lines() if it.startswith("data:")]
    assert "NodeFinished" in [each["type"] for each in events]
    assert events[-1] == {"type": "RunSeen", "status": "succeeded"}
    assert (ann.get("api/runs/a/b c").json()["output"], bank) == ("Thanks", [5])


def test_schemathesis_finds_no_server_error_and_no_answer_that_the_document_lacks(visit, tmp_path):
    program = require("schemathesis")
    with Runtime(tmp_path / "runs.db", agents=[scripted(["Hi"])]) as rt:
        Office(rt)
        ids = [each.id for each in (*rt.pending(), *rt.runs(status=["failed", "succeeded"]))]
        (tmp_path / "schemathesis.toml").write_text(f"""
            [dictionaries]
            ids = {{ values = {json.dumps([*ids, "exhausted", "chat"])} }}
            agents = {{ values = ["agent"] }}
            [parameters]
            "query.namespace" = "default"
            "path.id" = {{ dictionary = "ids", probability = 0.7 }}
            "body.input" = "Go"
            "body.agent" = {{ dictionary = "agents", probability = 0.7 }}
        """)
        command = [
            program,
            "run",
            f"{visit(rt).base_url}api/openapi.json",
            "-H",
            "Cookie: name=ann",
        ]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "1"]
        command += [
            "--max-examples",
            os.environ.get("EXAMPLES", "15"),
            "--phases",
            "coverage,fuzzing",
        ]
        command += ["--exclude-path", "/api/live/{id}", "-H", "Sec-Fetch-Site: same-origin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "ann" in [it.by for run in rt.runs(limit=None) for it in rt.get(run.id).decisions]


@contextmanager
def ui(path, *options):
    command = [sys.executable, "-m", "exagent", "--db", path, "ui", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(
                r"(http://127.0.0.1:\d+)/\?token=(\S+)", process.stdout.readline()
            ).groups()
        finally:
            process.terminate()


def test_the_ui_command_needs_its_token_and_its_own_host(tmp_path):
    with Runtime(path := tmp_path / "runs.db") as rt:
        (request,) = rt.scoped("acme").call(tool(lambda: 1, name="pay", approval=True)).pending
        with (
            ui(path, "--by", "me") as (address, token),
            httpx2.Client(base_url=address, follow_redirects=True, timeout=60) as browser,
        ):
            bearer = {"authorization": f"Bearer {token}"}
            assert [browser.get(it).status_code for it in ("/", "/?token=wrong")] == [401, 401]
            assert browser.get("/", headers=bearer | {"host": "evil.test"}).status_code == 400
            inbox = browser.get("/", params={"token": token})
            assert (request.id in inbox.text, token in f"{inbox.url}{inbox.text}") == (True, False)
            assert browser.get("/").status_code == 401  # Other ports would get such a cookie too.
            approved = browser.post(f"/api/requests/{request.id}/approve", json={}, headers=bearer)
            assert approved.json()["decisions"][0]["by"] == "me"
            taken = CliRunner().invoke(
                main, ["--db", str(path), "ui", "--port", address.split(":")[2]]
            )
            assert "Choose another with --port" in taken.output
