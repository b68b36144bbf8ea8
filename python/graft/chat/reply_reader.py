"""Turns one choice's text into events: reasoning, content and tool calls."""

from typing import Protocol

from graft.parsers import CallBroken, Content, Event, Reasoning


class Parser(Protocol):
    @property
    def num_calls(self) -> int: ...

    def push(self, text: str) -> list[Event]: ...

    def finish(self) -> list[Event]: ...


class ReplyReader:
    """The events add up to the same reply however the text is cut into pieces."""

    def __init__(
        self, parser: Parser | None, *, with_reasoning: bool, is_single_call: bool
    ) -> None:
        """Without a parser, all text is content. `is_single_call` keeps only the first call."""
        self._parser = parser
        self._with_reasoning = with_reasoning
        self._is_single_call = is_single_call
        self._kept_call: int | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.num_calls)

    def read(self, text: str, *, is_last: bool) -> list[Event]:
        """May be empty, while the parser waits to see whether the text starts a marker."""
        if not self._parser:
            return [Content(text)]
        events = self._parser.push(text) + (self._parser.finish() if is_last else [])
        return [event for event in events if self._keeps(event)]

    def _keeps(self, event: Event) -> bool:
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
