"""Small rules of the core, each at its edge."""

import pytest

from exagent import ModelResponse, ToolResult, UserMessage
from exagent.core import Amount
from exagent.core.encoding import codec
from exagent.core.rules import authority
from exagent.core.rules.left_out import PARTLY_UNKNOWN, with_other_content
from exagent.core.rules.tokens import could_be_shorter


def test_a_history_can_be_shortened_only_if_it_has_an_older_response():
    task, response = UserMessage("Go"), ModelResponse("Hi.")
    assert not could_be_shorter([task, task, response])
    assert could_be_shorter([task, response, response])


def test_a_call_that_has_succeeded_cannot_pass_for_unknown_by_what_it_returns():
    result = ToolResult(
        call_id="c", name="t", status="succeeded", content=PARTLY_UNKNOWN, wrote=True
    )
    assert with_other_content(result, "Cut.").content == "The call succeeded. Cut."


@pytest.mark.parametrize(("edit", "validated"), [("a", {"name": "a"}), ({}, "a")])
def test_an_edit_that_validation_has_made_into_another_kind_of_value_is_not_the_same(
    edit, validated
):
    assert not authority._same_but_for_defaults(edit, validated, is_deep=True)


def test_a_field_cannot_be_of_two_types_that_are_stored_in_different_ways():
    with pytest.raises(TypeError, match="stored in different ways"):
        codec._form(Amount | int)
