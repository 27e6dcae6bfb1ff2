import json

import pytest

from exagent import Agent, InvalidInput, Runtime
from exagent.journal import MemoryStore
from exagent.journal import export as transfer
from exagent.journal.audit import audit_store
from exagent.journal.store import Key
from exagent.testing import FunctionModel

AGENT = Agent("a", FunctionModel(lambda request: str(len(request.messages))))


def test_an_export_that_is_made_while_a_conversation_goes_on_is_whole(rt, store):
    chat, lines, copy = rt.conversation(AGENT, "c"), [], MemoryStore()
    for line in transfer.export_lines(store, None, print):
        lines.append(line)
        chat.chat(line[:20])
    assert all(transfer.restore(copy, transfer.read_lines(lines)))
    assert [problem for _, problem in audit_store(copy)] == [None, None]
    with Runtime(copy) as restored:
        assert restored.conversation(AGENT, "c").chat("more").output == "3"


def test_a_damaged_run_is_left_out_and_its_conversation_can_be_reset():
    store, copy, damaged = MemoryStore(), MemoryStore(), []
    with Runtime(store) as rt:
        lost = Key("default", rt.conversation(AGENT, "c").chat("hi").id)
    store._commits[lost].pop()
    lines = transfer.export_lines(store, None, lambda key, why: damaged.append(key))
    assert (list(transfer.restore(copy, transfer.read_lines(lines))), damaged) == ([True], [lost])
    assert "1 runs of its history are missing" in next(audit_store(copy))[1]
    with Runtime(copy) as rt:
        rt.conversation(AGENT, "c").reset()
        assert rt.conversation(AGENT, "c").chat("afresh").output == "1"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda row: "[1]", "it is not a JSON object."),
        (lambda row: json.dumps(row)[:50], "it is not whole JSON."),
        (lambda row: json.dumps({"id": "r"}), "it lacks the field 'namespace'."),
        (lambda row: json.dumps(row | {"fence": None}), "its field 'fence' has the wrong kind"),
        (lambda row: json.dumps(row | {"alarm": 2**70}), "its field 'alarm' has the wrong kind"),
        (lambda row: json.dumps(row | {"commits": [7]}), "its commits are not base64"),
        (lambda row: json.dumps(row | {"tip": "xyz"}), "its commits are not base64, or its tip"),
        (lambda row: json.dumps({"exagent": "1"}), "its field 'exagent' has the wrong kind"),
    ],
)
def test_a_bad_line_is_refused_in_a_sentence(damage, cause):
    with Runtime(store := MemoryStore()) as rt:
        rt.run(AGENT, "hi")
    first, record, last = transfer.export_lines(store, None, print)
    with pytest.raises(InvalidInput) as raised:
        list(transfer.read_lines([first, damage(json.loads(record)), last]))
    assert str(raised.value).startswith(f"Line 2 is no line of an exagent export: {cause}")
