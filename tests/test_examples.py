import re
import subprocess
import sys

import pytest

from tests.support import ROOT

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
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    (tmp_path / "page.py").write_text(program)
    promised = re.findall(r"^\s*print\(.*\)  # (.*)$", program, re.M)
    assert output_of("page.py", cwd=tmp_path).splitlines() == promised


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
