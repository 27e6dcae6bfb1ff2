import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, require
from tests.support.manual import blocks, try_the_commands_of_the_kit

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def output_of(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_is_killed_and_pays_once():
    output = output_of(ROOT / "examples/refund_demo.py")
    assert all(text in output for text in ("signal 9", "recover", "status  succeeded"))
    assert re.search(r"has 1 payment:\n\n\S+ A1 4000\n$", output)


def test_the_core_runs_under_another_loop_without_asyncio():
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); print('asyncio' in sys.modules)"
    assert output_of("-c", code, ROOT / "examples/own_loop.py").splitlines() == [
        "Start: needs_human, payments []",
        "Decide: ready, payments []",
        "Claim: succeeded, payments [40]",
        "Refunded.",
        "False",
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_python_of_a_page_runs_and_prints_what_it_says(page, tmp_path):
    """A page's blocks are one program. A `print(...)  # text` must print that text."""
    program = blocks(page, "python")
    (tmp_path / "page.py").write_text(program)
    promised = re.findall(r"^\s*print\(.*\)  # (.*)$", program, re.M)
    assert output_of("page.py", cwd=tmp_path).splitlines() == promised


def test_the_property_tests_that_the_manual_shows_pass(tmp_path):
    (tmp_path / "test_page.py").write_text(blocks(ROOT / "docs/testing.md", "python"))
    assert "2 passed" in output_of("-m", "pytest", "-q", cwd=tmp_path)


def test_the_commands_that_the_page_on_conformance_shows_do_what_it_says(tmp_path):
    require("spin")
    try_the_commands_of_the_kit(tmp_path, Path(sys.executable).parent)


def test_a_support_agent_delegates():
    lines = output_of(ROOT / "examples/delegation.py").splitlines()
    assert lines[0].startswith("support/billing asks to refund")
    assert lines[2:] == ["support: 6 steps", "support/policy: 1 steps", "support/billing: 2 steps"]


def test_a_batch_stops_at_its_cap_is_extended_and_finishes():
    assert output_of(ROOT / "examples/batch.py").splitlines() == [
        "exhausted (cost_budget) after 2499 reviews and $0.9996",
        "succeeded with {'bad': 1000, 'good': 4000} for $2.00",
        "No review was sent more than 1 time.",
    ]


def test_a_draft_is_reviewed_until_it_is_good():
    first, second = output_of(ROOT / "examples/review_loop.py").splitlines()
    assert ("too vague" in first, second.startswith("edit/round[2]"), "OK" in second) == (True,) * 3


def test_a_langgraph_node_that_is_killed_pays_once(tmp_path):
    example, quiet = (
        ROOT / "examples/langgraph_node.py",
        os.environ | {"LANGSMITH_TRACING": "false"},
    )
    assert (
        subprocess.run([sys.executable, example, "--crash"], cwd=tmp_path, env=quiet).returncode
        == -9
    )
    assert output_of(example, cwd=tmp_path, env=quiet) == "paid\n"
    assert len((tmp_path / "bank.txt").read_text().splitlines()) == 1


def killed_and_run_again(name, folder):
    """The lines that the example prints each time."""
    command = [sys.executable, example := ROOT / f"examples/{name}.py", "--crash"]
    first = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert first.returncode == -9, first.stderr
    return first.stdout.splitlines(), output_of(example, cwd=folder).splitlines()


def test_a_background_refund_that_is_killed_pays_once_and_is_told(tmp_path):
    first, second = killed_and_run_again("customer_service", tmp_path)
    assert first == ["billing: I have asked for your refund.", "billing: It still waits."]
    assert second == [*first, "billing: A1 is refunded.", "triage: We open at nine."]
    assert len((tmp_path / "bank.txt").read_text().splitlines()) == 1


def test_a_coding_agent_that_is_killed_halfway_edits_each_file_once(tmp_path):
    assert killed_and_run_again("coding_agent", tmp_path) == (
        [],
        ["0 files are left. It took 301 turns, and the reviewer ran out of steps 1 time."],
    )
    assert (tmp_path / "edits.txt").read_text().split() == [f"file{n}.py" for n in range(30)]


def test_a_chat_that_was_moved_and_is_killed_makes_only_its_new_refund(tmp_path):
    assert killed_and_run_again("moved_chat", tmp_path) == (
        ["Approving {'order_id': 'B2'}"],
        ["You have had refunds for A1 and B2."],
    )
    assert (tmp_path / "bank.txt").read_text() == "B2\n"
