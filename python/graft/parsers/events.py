"""What a parser finds in a reply, piece by piece and as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of JSON text. The pieces are valid JSON only once the call is known to be whole."""

    index: int
    text: str


@dataclass(frozen=True)
class CallBroken:
    """The call was malformed or cut off. All of its text follows as the model wrote it."""

    index: int


Event = Reasoning | Content | CallStart | CallArguments | CallBroken


@dataclass
class ToolCall:
    name: str
    arguments: str  # a JSON object


@dataclass
class Reply:
    reasoning: str | None
    content: str | None  # None only beside reasoning or calls
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Reply":
        reasoning, content = "", ""
        calls: dict[int, ToolCall] = {}
        for event in events:
            match event:
                case Reasoning(text):
                    reasoning += text
                case Content(text):
                    content += text
                case CallStart(index, name):
                    calls[index] = ToolCall(name, "")
                case CallArguments(index, text):
                    calls[index].arguments += text
                case CallBroken(index):
                    del calls[index]
        is_absent = not content and bool(reasoning or calls)
        return cls(reasoning or None, None if is_absent else content, list(calls.values()))
