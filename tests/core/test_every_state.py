import pytest

from tests.core.search import Case, Search
from tests.support import ROOT

CASES = {
    "a write and its reconciler": Case(("reconciled",), faults=3),
    "a gated write across deploys": Case(("gated",), faults=3),
    "an idempotent call": Case(("idempotent",), faults=3),
    "two writes that compete for a budget": Case(("write", "write"), 2, (("effects", 1),)),
    "two identical writes": Case(("write", "write"), faults=2, twins=True),
    "a write after an idempotent call": Case(("idempotent", "reconciled"), faults=2),
    "a read, a gated write and a verifier": Case(("read", "gated"), 2, verifies=True),
}


@pytest.mark.parametrize("name", CASES)
def test_every_reachable_state_keeps_the_invariants_and_can_settle(name, record_property):
    search = Search(CASES[name])
    states = search.run()
    record_property("search", f"{name}: {states} states, {search.transitions} transitions")
    assert states > 100


def test_the_diagram_in_the_docs_is_what_the_core_does():
    changes = set()
    for case in CASES.values():
        search = Search(case._replace(faults=2 if case.tools == ("gated",) else 1))
        search.run()
        changes |= search.status_changes
    lines = [f"    {before} --> {after}" for before, after in sorted(changes)]
    diagram = "\n".join(["```mermaid", "stateDiagram-v2", "    [*] --> running", *lines, "```"])
    assert diagram in (ROOT / "docs/verification.md").read_text(), f"Paste this in:\n{diagram}"
