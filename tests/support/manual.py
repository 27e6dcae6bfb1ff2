"""Runs what the manual shows."""

import os
import re
import subprocess

from tests.support import ROOT


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


def try_the_commands_of_the_kit(folder, programs):
    """A tampered trace is refused, and the benchmark runs."""
    page = ROOT / "docs/conformance.md"
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    script = blocks(page, "sh").replace("exagent bench", "exagent bench --seconds 0")
    output = subprocess.check_output(["sh", "-ec", script], cwd=folder, env=environment, text=True)
    checked, _, measured = output.partition("SQLite in")
    assert "refused" in checked
    assert checked in blocks(page, "text")
    assert "record commits" in measured
