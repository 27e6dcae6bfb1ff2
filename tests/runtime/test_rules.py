"""A permission must match something, and also applies to steps that are agents or flows."""

from decimal import Decimal

import pytest

from exagent import Agent, Context, DefinitionError, Pipeline, Step, tool
from exagent.testing import ScriptedModel
from tests.support import scripted

DELETE = tool(lambda: None, name="delete_user")


@pytest.mark.parametrize("rules", [{"delete_users": "deny"}, {"delete-*": "ask"}])
def test_a_rule_that_matches_nothing_names_the_nearest_tool(rules):
    other, clerk = (
        tool(lambda: None, name="list"),
        Agent("clerk", ScriptedModel([]), tools=[DELETE]),
    )
    for define in (
        lambda: scripted([], other, DELETE, permissions=rules),
        lambda: scripted([], clerk, permissions=rules),
        lambda: Pipeline("p", [other, DELETE], permissions=rules),
    ):
        with pytest.raises(DefinitionError, match=r"nearest tool is 'delete_user'.* if present"):
            define()


def test_a_rule_for_tools_that_are_not_known_yet_applies_when_they_come(rt):
    @tool(effect="read", retries=0)
    async def clean(ctx: Context):
        await ctx.run(DELETE, {})

    flow = Pipeline("p", [clean], permissions={"delete_*": " Deny  if present"})
    assert "denied" in rt.run(flow, "Go").detail


@pytest.mark.parametrize("through", ["a step", "ctx.run"])
def test_a_rule_denies_or_asks_for_a_flow_and_its_values_keep_their_types(rt, through):
    doubled = []
    inner = Pipeline("double", [Step(tool(lambda x: doubled.append(x) or x * 2, name="x"))])

    @tool(effect="read", retries=0)
    async def outer(ctx: Context, x):
        return await ctx.run(inner, x)

    def flow(action):
        step = inner if through == "a step" else outer
        return Pipeline("p", [step], permissions={"double": f"{action} if present"})

    assert "permissions deny" in rt.run(flow("deny"), Decimal(12)).detail
    (request,) = rt.run(flow("ask"), Decimal(12), id="r").pending
    assert (request.tool, request.args, doubled) == ("double", {"input": "12"}, [])
    rt.approve(request.id, by="ops")
    assert rt.resume("r").output == Decimal(24)


def test_a_star_alone_is_only_about_tools(rt):
    assert rt.run(Pipeline("p", [scripted(["ok"])], permissions={"*": "deny"}), "Go").output == "ok"
