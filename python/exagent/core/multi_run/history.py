"""What a run adds to its conversation's history, and what the next turn takes over from it."""

from collections.abc import Sequence

from attrs import evolve

from exagent.core.rules.call_results import open_results, screened_history, shown_result
from exagent.core.rules.left_out import PARTLY_UNKNOWN, note_about
from exagent.core.rules.tokens import message_bound, token_bound
from exagent.core.types.events import Compacted, Recalled
from exagent.core.types.job import ModelJob
from exagent.core.types.node import ROOT, AgentNode
from exagent.core.types.state import State
from exagent.values.messages import Message, ModelResponse, ToolResult, UserMessage
from exagent.values.runs import FINAL

REFUSED = ("model_error", "context_overflow", "hook_error", "safety_violation", "input_guard")
UNGUARDED = UserMessage("(Left out.)")
LEFT_OUT = "(This is left out, because the turn failed on it.)"


def messages_of(run: State) -> list[Message]:
    """The run's messages. Every call has a result, and a final run ends with a response."""
    root = run.agent(ROOT)
    if run.status not in FINAL:
        return [*screened_history(run, root), *_results_so_far(run)]
    messages = [*screened_history(run, root), *open_results(run, root)]
    if root.found_out or root.found_out_below:
        messages = [_as_found_out(root, each) for each in messages]
    if type(messages[-1]) is not ModelResponse:
        ending = "Done." if run.status == "succeeded" else f"This turn ended early: {run.reason}."
        messages.append(ModelResponse(f"({ending})"))
    return messages


def refused(run: State, messages: Sequence[Message]) -> range:
    """The positions of the messages that a provider or a hook failed on.

    They would fail every later turn in the same way, so requests leave their content out.
    """
    root, start = run.agent(ROOT), len(messages) - 1
    ended_early = len(messages) > len(root.history) + len(open_results(run, root))
    if run.reason in REFUSED and ended_early:
        while start > root.imported and type(messages[start - 1]) is not ModelResponse:
            start -= 1
    return range(start, len(messages) - 1)


def unguarded(run: State) -> range:
    """The positions of the user's messages that the run was stopped before it had sent to a model.

    An input guard may not have judged those, so an agent that has one is not shown them later.
    """
    root = run.agent(ROOT)
    start = end = len(root.history)
    job = run.jobs[root.jobs[0]] if root.jobs else None
    if not (isinstance(job, ModelJob) and job.attempts):
        while start > root.imported and type(root.history[start - 1]) is UserMessage:
            start -= 1
    return range(start, end)


def recalls(last: State, past: Sequence[Message]) -> tuple[Compacted | Recalled, ...]:
    """The events that link the next turn to the history `past`, given the last turn's run."""
    root = last.agent(ROOT)
    window = root.window
    if last.reason in REFUSED or (last.halt and screened_history(last, root) is not root.history):
        notes = root.summary + note_about(root.left_out)
        shown = past[window.start if window else 0 :]
        tokens, counted = token_bound(notes) + sum(map(message_bound, shown)), 0
    else:
        added = past[root.past + len(root.history) :]
        tokens, counted = root.history_tokens + sum(map(message_bound, added)), root.counted_tokens
    recalled = Recalled(
        node=ROOT,
        past=len(past),
        tokens=tokens,
        counted_tokens=counted,
        summary=root.summary,
        summarised=root.summarised,
    )
    return (evolve(window, writes=[*root.left_out] or None), recalled) if window else (recalled,)


def first_needed(last: State, *, summarises: bool) -> int:
    """The position before which the next turn will read nothing of the history."""
    root = last.agent(ROOT)
    start = root.window.start if root.window else 0
    return min(root.past, start, root.summarised if summarises else start)


def _as_found_out(root: AgentNode, message: Message) -> Message:
    """An unknown result as it has since been resolved. The text is no longer than it was."""
    if type(message) is not ToolResult:
        return message
    if message.call_id in root.found_out_below and PARTLY_UNKNOWN in message.text:
        news = "worked" if root.found_out_below[message.call_id] else "no effect"
        found = f"It had begun a write, which was later found to have {news}."
        return evolve(message, content=message.text.replace(PARTLY_UNKNOWN, found))
    if message.call_id not in root.found_out:
        return message
    if root.found_out[message.call_id]:
        return evolve(message, status="succeeded", content="This was later found to have worked.")
    return evolve(message, status="failed", content="This was later found to have no effect.")


def _results_so_far(run: State) -> list[ToolResult]:
    root, waiting = run.agent(ROOT), "This has not finished yet."
    if root.output_call and type(last := root.history[-1]) is ModelResponse:
        return [ToolResult(call.id, call.name, "not_executed", waiting) for call in last.calls]
    return [
        shown_result(job)
        or ToolResult(
            job.call.id, job.call.name, "unknown" if job.attempts else "not_executed", waiting
        )
        for job in run.calls(root)
    ]
