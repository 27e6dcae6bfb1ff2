"""What a request shows of a history. The history itself is never changed.

A window starts at a response or a user's message, so calls stay with their results. The task, and
the newest turn, are always shown.
"""

from collections.abc import Sequence

from attrs import evolve

from exagent.core.decide import attempts
from exagent.core.decide.admission import admit_bytes, compute
from exagent.core.decide.draft import Draft
from exagent.core.rules import byte_budget
from exagent.core.rules.tokens import BYTES_PER_TOKEN, message_bound
from exagent.core.types.events import Compacted
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Refused
from exagent.core.types.state import Job, Node
from exagent.core.types.work import Keep
from exagent.values.log import Concatenated
from exagent.values.messages import Message, ModelResponse, ToolResult, UserMessage
from exagent.values.normalise import as_text

MAX_OVERFLOWS = 5
"""Shorter requests after one that was too long: to a half, and then each to a quarter."""
LEAST_SHOWN = 200
SUMMARY = "A summary of the earlier messages, which are left out:\n\n"
LEFT_OUT = UserMessage("(Earlier messages are left out.)")


def shown(node: Node, policy: NodePolicy) -> Sequence[Message]:
    history = _history(node, policy)
    return history if node.window is None else _project(history, node, node.window, node.summary)


def ask_if_due(draft: Draft, node: Node, job: Job, policy: NodePolicy) -> bool:
    """Once for each length of the history, so a window that cannot shrink holds nothing up."""
    limits, window, length = policy.compaction, _window(node), node.past + len(node.history)
    if limits is None or window.end == length:
        return False
    count = length - window.start + (node.past < window.start)
    tokens = node.counted_tokens + (node.history_tokens - node.counted_tokens) // BYTES_PER_TOKEN
    if count <= (limits.max_messages or count) and tokens <= (limits.max_tokens or tokens):
        return False
    compute(draft, Keep(node.definition, node.id, job.id, _history(node, policy)[window.start :]))
    return True


def record_kept(draft: Draft, node: Node, policy: NodePolicy, kept: int | Refused) -> None:
    if isinstance(kept, Refused):
        attempts.fail_with(draft, node, kept, "compaction_error")
    elif byte_budget.has(draft.state, byte_budget.CLOSE):
        history, window = _history(node, policy), _window(node)
        start = _boundary(history, max(window.start, len(history) - kept))
        clip = window.clip if start == window.start else None
        _emit(draft, node, history, evolve(window, start=start, clip=clip))


def recover(
    draft: Draft, node: Node, policy: NodePolicy, refusal: Refused, *, may_shrink: bool
) -> bool:
    """Change what is shown, after the provider has refused it. True if there is a new request."""
    history, window = _history(node, policy), _window(node)
    changed, reason, advice = window, "model_error", ""
    if refusal.why == "stale":
        changed = evolve(window, bare=len(history))
    elif policy.compaction is None:
        reason, advice = (
            "context_overflow",
            "The history is too long: give the agent a compaction. ",
        )
    else:
        reason, advice = "context_overflow", "The request cannot be made short enough. "
        if may_shrink and node.overflows < MAX_OVERFLOWS:
            changed = _shrunk(history, node, window)
    if changed == window:
        attempts.fail(draft, node, reason, advice + refusal.error)
    elif admit_bytes(draft, byte_budget.CLOSE):
        _emit(draft, node, history, changed)
        return True
    return False


def could_be_shorter(messages: Sequence[Message]) -> bool:
    """Whether these have an older turn to leave out, or a long result to cut."""
    responses = sum(type(each) is ModelResponse for each in messages)
    sizes = (message_bound(each) for each in messages if type(each) is ToolResult)
    return responses > 1 or any(size > 4 * LEAST_SHOWN for size in sizes)


def transcript(node: Node, policy: NodePolicy, overflows: int) -> UserMessage:
    """What the summariser reads: its last summary, and the messages left out since."""
    lines = [*map(_line, _history(node, policy)[node.summarised : _window(node).start])]
    if overflows:
        share = sum(map(len, lines)) // 4**overflows // len(lines)
        lines = [_shorten(line, max(share, LEAST_SHOWN)) for line in lines]
    return UserMessage("\n\n".join([SUMMARY + node.summary, *lines] if node.summary else lines))


def _history(node: Node, policy: NodePolicy) -> Sequence[Message]:
    return Concatenated(policy.past, node.past, node.history) if node.past else node.history


def _window(node: Node) -> Compacted:
    return node.window or Compacted(node.id, 0, 0, None, 0, 0)


def _emit(draft: Draft, node: Node, history: Sequence[Message], window: Compacted) -> None:
    tokens = sum(map(message_bound, _project(history, node, window, "")))
    draft.emit(evolve(window, node=node.id, end=len(history), tokens=tokens))


def _boundary(history: Sequence[Message], position: int) -> int:
    """The first turn that starts at or after it, or else the newest."""
    ahead, behind = range(position, len(history)), range(len(history) - 1, -1, -1)
    return next(i for side in (ahead, behind) for i in side if type(history[i]) is not ToolResult)


def _shrunk(history: Sequence[Message], node: Node, window: Compacted) -> Compacted:
    sizes = {
        position: message_bound(message)
        for position, message in enumerate(_body(history, window), window.start)
        if position != node.past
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
    history: Sequence[Message], node: Node, window: Compacted, summary: str
) -> list[Message]:
    head = [history[node.past]] if node.past < window.start else []
    head += [UserMessage(SUMMARY + summary)] if summary else []
    body = _body(history, window)
    return [*head, *body] if head or type(body[0]) is UserMessage else [LEFT_OUT, *body]


def _body(history: Sequence[Message], window: Compacted) -> list[Message]:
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
