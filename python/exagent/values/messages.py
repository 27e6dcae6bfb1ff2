"""The history of an agent, and what is sent to a model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar, Literal, TypeAlias, overload

from attrs import Factory, frozen

from exagent.values.budget import Usage
from exagent.values.normalise import Json

Effect: TypeAlias = Literal["read", "idempotent", "write"]
Finish: TypeAlias = Literal["stop", "length", "filter", "dropped"]
CallStatus: TypeAlias = Literal[
    "succeeded", "validation_error", "denied", "failed", "unknown", "not_executed"
]


@frozen
class UserMessage:
    role: ClassVar[str] = "user"
    content: str


@frozen
class ToolCall:
    name: str
    args: Json = Factory(dict)
    """An object, or the model's text where that was not one."""
    id: str = ""


@frozen
class ModelResponse:
    role: ClassVar[str] = "assistant"
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    """What the provider reported. It goes to the ledger, so it is None in a history."""


@frozen
class ToolResult:
    role: ClassVar[str] = "tool"
    call_id: str
    name: str
    status: CallStatus
    content: Json


Message: TypeAlias = UserMessage | ModelResponse | ToolResult


class History(Sequence[Message]):
    """An immutable sequence that grows in constant time.

    Successive histories share one list and each sees a prefix of it. Only a fork copies.
    """

    __slots__ = ("_items", "_length")

    def __init__(self, messages: Sequence[Message] = ()) -> None:
        self._items = list(messages)
        self._length = len(self._items)

    def plus(self, message: Message) -> "History":
        items, length = self._items, self._length
        if len(items) == length:
            items.append(message)
        if items[length] is not message:
            items = [*items[:length], message]
        longer = object.__new__(History)
        longer._items, longer._length = items, length + 1
        return longer

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self._items[i] for i in range(self._length)[index]]
        return self._items[range(self._length)[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


@frozen
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    schema: Json


@frozen
class ModelRequest:
    messages: Sequence[Message]
    step: int = 0
    """How many responses this agent has had in this run."""
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    max_tokens: int | None = None
    """The output cap, which the budget may have lowered."""
    settings: Mapping[str, Any] = Factory(dict)
    input_bound: int = 0
    """The input tokens that were reserved for this request."""
