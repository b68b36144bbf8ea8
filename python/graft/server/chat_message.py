"""One choice's text as the reasoning, content and tool calls of a chat message."""

from collections.abc import Callable

from graft.files import Json
from graft.parsers import (
    CallArguments,
    CallBroken,
    CallStart,
    Content,
    Event,
    Reasoning,
    Reply,
    ReplyParser,
)


class MessageWriter:
    """A stream's deltas and the whole message come from the same events, so they agree."""

    def __init__(
        self,
        parser: ReplyParser | None,
        new_call_id: Callable[[], str],
        *,
        with_reasoning: bool,
        is_single_call: bool,
    ) -> None:
        self._parser = parser
        self._new_call_id = new_call_id
        self._with_reasoning = with_reasoning
        self._is_single_call = is_single_call
        self._kept_call: int | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.num_calls)

    def whole(self, text: str) -> Json:
        reply = Reply.of(self._events(text, is_last=True))
        message: Json = {"content": reply.content, "reasoning": reply.reasoning}
        if reply.tool_calls:
            message["tool_calls"] = [self._call(c.name, c.arguments) for c in reply.tool_calls]
        return message

    def delta(self, text: str, *, is_last: bool) -> Json:
        """Empty while the parser holds text back."""
        delta: Json = {}
        calls: dict[int, Json] = {}
        for event in self._events(text, is_last=is_last):
            match event:
                case Content(piece):
                    delta["content"] = delta.get("content", "") + piece
                case Reasoning(piece):
                    delta["reasoning"] = delta.get("reasoning", "") + piece
                case CallStart(index, name):
                    calls[index] = {"index": index} | self._call(name, "")
                case CallArguments(index, piece):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += piece
        return delta | {"tool_calls": list(calls.values())} if calls else delta

    def _events(self, text: str, *, is_last: bool) -> list[Event]:
        if not self._parser:
            return [Content(text)]
        events = self._parser.push(text) + (self._parser.finish() if is_last else [])
        return [event for event in events if self._is_wanted(event)]

    def _is_wanted(self, event: Event) -> bool:
        if isinstance(event, Reasoning):
            return self._with_reasoning
        if isinstance(event, Content) or not self._is_single_call:
            return True
        if self._kept_call is None:
            self._kept_call = event.index
        is_kept = event.index == self._kept_call
        if is_kept and isinstance(event, CallBroken):
            self._kept_call = None
        return is_kept

    def _call(self, name: str, arguments: str) -> Json:
        function = {"name": name, "arguments": arguments}
        return {"id": self._new_call_id(), "type": "function", "function": function}
