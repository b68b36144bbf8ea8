"""The events that a parser emits while streaming, and the complete Reply built from them."""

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
    """A fragment of a call's JSON arguments. The fragments form valid JSON only once it ends."""

    index: int
    text: str


@dataclass(frozen=True)
class CallBroken:
    """The call was malformed or cut off. Its raw text follows as content or reasoning."""

    index: int


Event = Reasoning | Content | CallStart | CallArguments | CallBroken


@dataclass
class ToolCall:
    name: str
    arguments: str  # a JSON object


@dataclass
class Reply:
    reasoning: str | None
    content: str | None  # None only if there is reasoning or a tool call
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
