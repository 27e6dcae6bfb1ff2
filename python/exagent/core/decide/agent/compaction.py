"""Chooses the window of a history that requests show. The history itself is never changed.

A window starts at a response or at a user's message, so that calls stay with their results. The
task and the newest step are always shown.
"""

from collections.abc import Sequence

from attrs import evolve

from exagent.core.decide import endings
from exagent.core.decide.admission import compute, emit_if_fits, emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.rules.left_out import condensed, note_about, writes_in
from exagent.core.rules.tokens import BYTES_PER_TOKEN, LEAST_SHOWN, MAX_OVERFLOWS, message_bound
from exagent.core.types.events import Compacted
from exagent.core.types.job import Job
from exagent.core.types.node import AgentNode
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Refused
from exagent.core.types.work import Keep
from exagent.values.log import Concatenated
from exagent.values.messages import Message, ModelResponse, ToolResult, UserMessage
from exagent.values.normalise import Json, as_text

SUMMARY = "A summary of the earlier messages, which are left out:\n\n"
LEFT_OUT = UserMessage("(Earlier messages are left out.)")


def shown(node: AgentNode, policy: NodePolicy, *, with_writes: bool = True) -> Sequence[Message]:
    history = _history(node, policy)
    if node.window is None:
        return history
    return _project(history, node, node.window, node.summary, node.left_out if with_writes else ())


def ask_if_due(draft: Draft, node: AgentNode, job: Job, policy: NodePolicy) -> bool:
    """Ask for `Keep` if the window is over its limits. Returns whether it did.

    It asks only once for each length of the history, so a window that cannot shrink holds nothing
    up.
    """
    limits, window, length = policy.compaction, _window(node), node.past + len(node.history)
    if limits is None or window.end == length:
        return False
    count = length - window.start + (node.task < window.start)
    count += bool(node.left_out and not node.summary)
    tokens = node.counted_tokens + (node.history_tokens - node.counted_tokens) // BYTES_PER_TOKEN
    if count <= (limits.max_messages or count) and tokens <= (limits.max_tokens or tokens):
        return False
    messages = _history(node, policy)[window.start :]
    compute(draft, Keep(definition=node.definition, node=node.id, token=job.id, messages=messages))
    return True


def record_kept(draft: Draft, node: AgentNode, policy: NodePolicy, kept: int | Refused) -> None:
    if isinstance(kept, Refused):
        endings.fail_for_computation(draft, node, kept, "compaction_error")
    else:
        history, window = _history(node, policy), _window(node)
        start = _boundary(history, max(window.start, len(history) - kept))
        clip = window.clip if start == window.start else None
        emit_if_fits(draft, _measured(node, history, evolve(window, start=start, clip=clip)))


def recover(
    draft: Draft, node: AgentNode, policy: NodePolicy, refusal: Refused, *, may_shrink: bool
) -> bool:
    """Change the window after the provider has refused it. Returns whether there is a new one."""
    history, window = _history(node, policy), _window(node)
    changed, reason, advice = window, "model_error", ""
    if refusal.why == "stale":
        changed = evolve(window, bare=len(history))
    elif policy.compaction is None:
        reason = "context_overflow"
        advice = "The history is too long: give the agent a compaction. "
    else:
        reason, advice = "context_overflow", "The request cannot be made short enough. "
        if may_shrink and node.overflows < MAX_OVERFLOWS:
            changed = _shrunk(history, node, window)
    if changed == window:
        endings.fail(draft, node, reason, advice + refusal.error)
        return False
    return emit_or_stall(draft, _measured(node, history, changed))


def transcript(node: AgentNode, policy: NodePolicy, overflows: int) -> UserMessage:
    """The message that the summariser reads: its last summary, and all that was left out since."""
    lines = [*map(_line, _history(node, policy)[node.summarised : _window(node).start])]
    if overflows:
        share = sum(map(len, lines)) // 4**overflows // len(lines)
        lines = [_shorten(line, max(share, LEAST_SHOWN)) for line in lines]
    return UserMessage("\n\n".join([SUMMARY + node.summary, *lines] if node.summary else lines))


def _history(node: AgentNode, policy: NodePolicy) -> Sequence[Message]:
    return Concatenated(policy.past, node.past, node.history) if node.past else node.history


def _window(node: AgentNode) -> Compacted:
    return node.window or Compacted(node=node.id, start=0, end=0, clip=None, bare=0, tokens=0)


def _measured(node: AgentNode, history: Sequence[Message], window: Compacted) -> Compacted:
    """The event for this window, with the size of the history and of what is shown."""
    writes = writes_in(history[_window(node).start : window.start])
    messages = _project(history, node, window, "", condensed([*node.left_out, *writes]))
    tokens = sum(map(message_bound, messages))
    return evolve(window, node=node.id, end=len(history), tokens=tokens, writes=writes or None)


def _boundary(history: Sequence[Message], position: int) -> int:
    """The first position from this one on where a window may start, or else the last before it."""
    ahead, behind = range(position, len(history)), range(len(history) - 1, -1, -1)
    return next(i for side in (ahead, behind) for i in side if type(history[i]) is not ToolResult)


def _shrunk(history: Sequence[Message], node: AgentNode, window: Compacted) -> Compacted:
    """A window half as large as this one, or a quarter if that has been tried already."""
    sizes = {
        position: message_bound(message)
        for position, message in enumerate(_body(history, window), window.start)
        if position != node.task
    }
    left = sum(sizes.values())
    target, start = left // (4 if node.overflows else 2), window.start
    while left > target:
        left, start = left - sizes.get(start, 0), start + 1
    start = _boundary(history, start)
    kept = [size for position, size in sizes.items() if position >= start]
    clip = window.clip if start == window.start else None
    if sum(kept) > target and type(history[-1]) is ToolResult:
        share = max(target // len(kept), LEAST_SHOWN)
        clip = share if max(kept[1:]) > share else clip
    return evolve(window, start=start, clip=clip)


def _project(
    history: Sequence[Message], node: AgentNode, window: Compacted, summary: str, writes: Json
) -> list[Message]:
    """The messages that a request shows: the task, what stands for the rest, and the window."""
    head = [history[node.task]] if node.task < window.start else []
    if notes := "\n\n".join(filter(None, [summary and SUMMARY + summary, note_about(writes)])):
        head.append(UserMessage(notes))
    body = _body(history, window)
    return [*head, *body] if head or type(body[0]) is UserMessage else [LEFT_OUT, *body]


def _body(history: Sequence[Message], window: Compacted) -> list[Message]:
    """The messages in the window, with stale reasoning dropped and long results cut."""
    body = list(history[window.start :])
    for index, message in enumerate(body[: max(0, window.bare - window.start)]):
        if type(message) is ModelResponse and message.native:
            body[index] = evolve(message, native=None)
    if window.clip and type(first := body[0]) is ModelResponse:
        for index, result in enumerate(body[1 : 1 + len(first.calls)], 1):
            if message_bound(result) > window.clip:
                body[index] = evolve(result, content=_shorten(result.text, window.clip))
    return body


def _shorten(text: str, size: int) -> str:
    data, half = text.encode(), size // 2
    if len(data) <= size:
        return text
    head, tail = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    return f"{head}\n[{len(data) - 2 * half} bytes are left out, to fit the context]\n{tail}"


def _line(message: Message) -> str:
    if type(message) is ToolResult:
        return f"{message.name} {message.status}: {message.text}"
    calls = message.calls if type(message) is ModelResponse else ()
    said = [message.text, *(f"calls {call.name} {as_text(call.args)}" for call in calls)]
    return f"{message.role}: " + "\n".join(filter(None, said))
