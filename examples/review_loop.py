"""A writer and a critic take turns until the critic is content."""

import exagent
from exagent import Agent, Loop, Pipeline, Step, tool
from exagent.testing import FunctionModel


def write(request):
    brief = request.messages[0].content
    return "Tea, picked this spring." if "too vague" in brief else "Nice tea."


def criticise(request):
    return "OK" if "spring" in request.messages[0].content else "too vague"


@tool(effect="read")
def verdict(draft: str, review: str) -> dict:
    return {"draft": draft, "review": review}


one_round = Pipeline(
    "round",
    [
        Agent("writer", FunctionModel(write)),
        Agent("critic", FunctionModel(criticise)),
        Step(verdict, input=lambda _, outputs: {"draft": outputs["writer"], "review": outputs[-1]}),
    ],
)
edit = Loop("edit", one_round, until=lambda output: output["review"] == "OK", max_rounds=5)

if __name__ == "__main__":
    run = exagent.run(edit, "Write a line about our tea.")
    for node in run.nodes:
        if node.name == "round":
            print(f"{node.path}: {node.output}")
