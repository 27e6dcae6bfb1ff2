"""A coding agent of 300 turns, with a to-do list, long test logs and a reviewer of its own.

Run it in an empty folder. With --crash it is killed halfway: run it again without, and it goes on
from there.
"""

import os
import signal
import sys
from pathlib import Path

from exagent import Agent, Budget, Context, ModelRetry, Runtime, ToolCall, Window, tool
from exagent.testing import FunctionModel

EDITS = Path("edits.txt")


@tool
def edit(file: str, old: str) -> str:
    """Replace a text in a file."""
    if old != "bug":
        raise ModelRetry(f"{old!r} is not in {file}.")
    with EDITS.open("a") as edits:
        print(file, file=edits)
    return "Edited."


@tool(effect="read", max_result=2000)
def run_tests(file: str) -> str:
    """Run the tests of a file."""
    if "--crash" in sys.argv and file == "file15.py":
        os.kill(os.getpid(), signal.SIGKILL)
    return "".join(f"test_{n} {'FAILED' if n == 7000 else 'passed'}\n" for n in range(15_000))


@tool(effect="read")
def tick_off(ctx: Context, file: str) -> None:
    """Take a file off the to-do list."""
    ctx.state["todo"].remove(file)


@tool(effect="read", final=True)
def finish(ctx: Context) -> str:
    """End the work."""
    return f"{len(ctx.state['todo'])} files are left."


# These two stand in for real models, such as "anthropic:claude-sonnet-5-6".
def coder_model(request):
    file, log = request.instructions.rpartition(" ")[2], f"log{request.step // 10}"
    steps = [
        ToolCall("run_tests", {"file": file}, log),
        ToolCall("read_long_result", {"call_id": log, "search": "failed"}),
        *(ToolCall("edit", {"file": file, "old": old}) for old in ("bag", "big", "bog", "bug")),
        ToolCall("read_long_result", {"call_id": log, "offset": -100}),
        ToolCall("reviewer", {"prompt": file}),
        ToolCall("run_tests", {"file": file}),
        ToolCall("tick_off", {"file": file}),
    ]
    return steps[request.step % 10] if file else ToolCall("finish")


def reviewer_model(request):
    file = request.messages[0].text
    return ToolCall("run_tests", {"file": file}) if file == "file3.py" else "It looks good."


reviewer = Agent("reviewer", FunctionModel(reviewer_model), tools=[run_tests], max_steps=3)
coder = Agent(
    "coder",
    FunctionModel(coder_model),
    instructions=lambda ctx: f"Fix the next file: {next(iter(ctx.state['todo']), '')}",
    tools=[edit, run_tests, tick_off, finish, reviewer.as_tool(on_exhausted="report")],
    compaction=Window(messages=30),
    max_steps=400,
)

with Runtime("runs.db") as rt:
    todo = [f"file{n}.py" for n in range(30)]
    run = rt.run(
        coder, "Fix the bugs.", id="fix", state={"todo": todo}, budget=Budget(tokens=3_000_000)
    )

turns = sum(message.role == "assistant" for message in run.messages)
gave_up = sum(node.reason == "exhausted" for node in run.nodes)
print(f"{run.output} It took {turns} turns, and the reviewer ran out of steps {gave_up} time.")
