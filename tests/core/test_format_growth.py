"""A later exagent adds a field and an event. It is a copy of this one, with the edits below."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import exagent
from exagent import NewerFormat, Runtime, tool
from exagent._native import measure
from exagent.core import Amount, Returned, decode, encode
from exagent.core.encoding import codec, names

EDITS = [
    # A field: declare it, and set it somewhere.
    (
        "types/events.py",
        "    verdict: Verdict\n",
        "    verdict: Verdict\n    ticket: str | None = field(default=None, kw_only=True)\n",
    ),
    (
        "decide/guests.py",
        "    draft.emit(decided)\n",
        "    if isinstance(verdict, Deny):\n"
        "        decided = __import__('attrs').evolve(decided, ticket='T-7')\n"
        "    draft.emit(decided)\n",
    ),
    # An event: declare it, name it, fold it, and emit it somewhere.
    ("types/events.py", "# Nodes\n", "@frozen\nclass Invented:\n    text: str\n"),
    (
        "encoding/names.py",
        '"halt": events.Halted,',
        '"halt": events.Halted, "invented": events.Invented,',
    ),
    (
        "reduce.py",
        "        case Halted():\n",
        "        case events.Invented():\n            pass\n        case Halted():\n",
    ),
    ("reduce.py", "def reduce(", "from exagent.core.types import events\ndef reduce("),
    ("decide/guests.py", "def cancel(", "from exagent.core.types import events\ndef cancel("),
    (
        "decide/guests.py",
        '    halt(draft, "cancelled"',
        '    draft.emit(events.Invented("x"))\n    halt(draft, "cancelled"',
    ),
]

LATER = """
from exagent import Runtime
with Runtime("runs.db") as rt:
    print(rt.get("old").usage.bytes, rt.get("old").output)
    rt.approve(rt.pending("same")[0].id, by="ops")
    rt.deny(rt.pending("field")[0].id, by="ops")
    rt.cancel("event", by="ops")
    print([each.data["ticket"] for each in rt.events("field") if each.type == "decide"])
    print([each.data for each in rt.events("event") if each.type == "invented"])
"""


def test_new_code_reads_old_data_and_old_code_refuses_new_data_by_name(tmp_path):
    shutil.copytree(Path(exagent.__file__).parent, tmp_path / "later/exagent")
    for name, old, new in EDITS:
        path = tmp_path / "later/exagent/core" / name
        assert path.read_text().count(old) == 1, (name, old)
        path.write_text(path.read_text().replace(old, new))
    pay = tool(lambda: "paid", name="pay", approval=True)
    with Runtime(tmp_path / "runs.db", agents=[pay]) as rt:
        for id in ("old", "same", "field", "event"):
            rt.call(pay, id=id)
        rt.approve(rt.pending("old")[0].id, by="ops")
        old = rt.resume("old")

        def later(*arguments):
            environment = os.environ | {"PYTHONPATH": str(tmp_path / "later")}
            command = [sys.executable, *arguments]
            return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

        assert later("-c", LATER).splitlines() == [
            f"{old.usage.bytes} paid",
            "['T-7']",
            "[{'text': 'x'}]",
        ]
        later("-m", "exagent", "--db", "runs.db", "verify")

        assert rt.resume("same").output == "paid"  # The new field was not set in this one.
        with pytest.raises(NewerFormat, match=r"'field' needs a later .* 'ticket' of 'decide'"):
            rt.resume("field")
        with pytest.raises(NewerFormat, match=r"'event' needs a later .* named 'invented'"):
            rt.events("event")


def test_a_misspelt_effect_that_format_1_stored_is_still_read():
    assert codec.unpack(["intent", 0, 1, "Write", [0] * 12], names.EVENTS).effect == "Write"


@attrs.frozen
class Odd:
    """Its fields have the names that other events use for other types."""

    cost: str
    result: list[str]
    text: Amount
    calls: tuple[Returned, ...]
    hold: Returned | None = attrs.field(default=None, kw_only=True)


@pytest.mark.parametrize("added", [None, Returned({"a": 1})])
def test_a_field_is_stored_by_its_type_and_within_its_measure(monkeypatch, added):
    monkeypatch.setitem(names.NAMES, Odd, "odd")
    event = Odd("x", ["returned", "y"], Amount(steps=1), (Returned(1),), hold=added)
    assert decode(body := encode([event]), {"odd": Odd}) == [event]
    assert len(codec.pack(event)) == (6 if added else 5)
    assert len(body) - 1 <= measure(event)


@attrs.frozen
class Listing:
    results: list[Returned]
    costs: list[Amount] | None = attrs.field(default=None, kw_only=True)


def test_the_items_of_a_list_are_stored_by_their_type_too(monkeypatch):
    monkeypatch.setitem(names.NAMES, Listing, "listing")
    event = Listing([Returned(1), Returned("a")], costs=[Amount(steps=1)])
    assert decode(encode([event]), {"listing": Listing}) == [event]


@pytest.mark.parametrize(
    "row",
    [
        ["tick", 0, None, 7],
        ["tick", 0, None, {}],
        ["tick", 0, None, 7, {"zone": "UTC"}],
        ["stop", "dozing", None, "", None, 0],
        ["outcome", 0, 1, ["slept"], [0] * 12],
        ["outcome", 0, 1, ["refused", "bored", "", None], [0] * 12],
        ["outcome", 0, 1, ["returned", 1, {"units": []}], [0] * 12],
        ["outcome", 0, 1, ["returned", 1], [0] * 13],
    ],
)
def test_whatever_else_a_later_exagent_may_add_is_newer_and_not_damage(row):
    with pytest.raises(NewerFormat):
        codec.unpack(row, names.EVENTS)
