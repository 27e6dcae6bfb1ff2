"""What models really send is understood, where it can mean only one thing."""

import json
from typing import Any, Literal

import pytest
from pydantic import BaseModel

import exagent
from exagent import Hooks, ToolCall, tool
from exagent.definitions.mending import mend
from tests.support import results, scripted


class Box(BaseModel):
    side: int
    tags: list[str] = []


@tool(approval=True)
def pack(
    boxes: list[Box],
    speed: Literal[1, 2] = 1,
    note: str | None = "none",
    either: list[int] | str = "",
    free: Any = 0,
):
    return {"boxes": boxes, "speed": speed, "note": note, "either": either, "free": free}


BOXES = [{"side": 2, "tags": []}]
USUAL = {"boxes": BOXES, "speed": 1, "note": "none", "either": "", "free": 0}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"boxes": '[{"side": 2}]'}, {}),
        ({"boxes": ['{"side": 2, "tags": "[]"}']}, {}),
        (json.dumps(json.dumps({"boxes": BOXES})), {}),
        ({"boxes": [{"side": 2, "tags": None}], "speed": None}, {}),
        ({"boxes": BOXES, "speed": "2"}, {"speed": 2}),
        ('{"boxes": [{"side": 2}], "note": "a\nb"}', {"note": "a\nb"}),
        # Each of these is valid as it stands, so it means what it says.
        ({"boxes": BOXES, "note": None, "free": None}, {"note": None, "free": None}),
        ({"boxes": BOXES, "either": "[1]", "free": "{}"}, {"either": "[1]", "free": "{}"}),
    ],
)
def test_the_approver_sees_what_was_meant_and_that_runs(rt, sent, meant):
    run = rt.run(scripted([ToolCall("pack", sent), "ok"], pack), "Go")
    assert run.pending[0].args == USUAL | meant
    rt.approve(run.pending[0].id, by="ops")
    assert results(rt.resume(run.id)) == [("succeeded", USUAL | meant)]


@pytest.mark.parametrize("boxes", [None, "[{", '{"side": 2}', "[" * 5000, '[{"side": NaN}]'])
def test_what_is_still_wrong_is_sent_back(boxes):
    run = exagent.run(scripted([ToolCall("pack", {"boxes": boxes}), "ok"], pack), "Go")
    assert results(run)[0][0] == "validation_error"


def test_a_hook_and_a_predicate_judge_what_was_meant():
    seen = []

    @tool(approval=lambda to: len(to) == 2)
    def send(to: list[str]): ...

    hooks = Hooks(before_tool=lambda call: seen.append(call.args))
    run = exagent.run(scripted([ToolCall("send", {"to": '["a", "b"]'})], send, hooks=hooks), "Go")
    assert seen == [run.pending[0].args] == [{"to": ["a", "b"]}]


def test_a_property_that_a_pattern_covers_is_left_alone():
    schema = {"patternProperties": {"^x": {}}, "additionalProperties": {"type": "integer"}}
    assert mend(schema, {"xa": "12"}) == {"xa": "12"}


def test_a_recursive_union_takes_no_longer_than_its_value():
    branch = {"type": "object", "properties": {"kid": {"$ref": "#"}, "n": {"type": "integer"}}}
    value = {"n": "1"}
    for _ in range(60):
        value = {"kid": value}
    assert '{"n": 1}' in json.dumps(mend({"anyOf": [branch, dict(branch)]}, value))


def answer(reply, output=Box):
    return exagent.run(scripted([reply], output=output, output_retries=0), "Go")


@pytest.mark.parametrize(
    "reply",
    [
        '<think>Maybe {"side": 1}.</think>\n{"side": 2}',
        'Or {"side": 1}? No.</think>{"side": 2}',
        'Sure:\n```json\n{"side": 2}\n```\nAnything else?',
        '```\r\n{"side": 2}\r\n```',
        'Here it is [as asked]: {"side": 2, "tags": null}',
        '**Answer:** {"side": 2} Hope that helps.',
        '<thinking>```json\n{"side": 1}\n```</thinking>{"side": 2}',
        '```sql\nSELECT side\n```\nResult: {"side": 2}',
        'I measured it.\n\n{"side": 2}\n\nThat is all.',
        ToolCall("final_result", {"side": 2, "tags": "[]"}),
    ],
)
def test_an_answer_is_found_after_reasoning_or_a_sentence(reply):
    assert answer(reply).output == Box(side=2)


@pytest.mark.parametrize(
    "reply",
    [
        'Either:\n{"side": 1}\nor:\n{"side": 2}',
        '```json\n{"side": 1}\n```\nor\n```json\n{"side": 2}\n```',
        'It cannot be {"side": 2}',
        '```json\n{"side": 1}\n```\nCorrection:\n{"side": 2}',
        'Wrong: {"side": 2} would be too small.',
        'Here {"outer": {"side": 2}',
        '<think>So:\n{"side": 2}',
    ],
)
def test_an_answer_that_could_mean_something_else_is_not_guessed(reply):
    assert answer(reply).reason == "invalid_output"


def test_a_wrapped_answer_may_be_json_in_a_string_unless_it_may_be_text():
    sent = ToolCall("final_result", {"response": '[{"side": 2}]'})
    assert answer(sent, list[Box]).output == [Box(side=2)]
    assert answer(sent, list[Box] | str).output == '[{"side": 2}]'
    assert answer("Write </think> to end it.", Box | str).output == "Write </think> to end it."
