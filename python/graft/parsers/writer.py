"""Collects the readers' output as events."""

import dataclasses
from collections.abc import Sequence

from graft.base.files import Json
from graft.parsers.events import CallArguments, CallBroken, CallStart, Content, Event, Reasoning
from graft.parsers.scanner import Scanner


class Writer:
    def __init__(self, scanner: Scanner, tools: Sequence[Json]) -> None:
        functions = [tool["function"] for tool in tools]
        # The JSON schema of each offered tool's parameters, by the tool's name.
        self.schemas: Json = {str(one.get("name")): one.get("parameters") for one in functions}
        self.num_calls = 0
        self._scanner = scanner
        self._events: list[Event] = []
        self._has_content = False
        self._held_space = ""  # trailing whitespace, dropped if only tool calls follow
        self._index = -1
        self._is_in_call = False
        self._held_brace = ""  # withheld until end_call(), so a broken call never looks complete

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def reasoning(self, text: str) -> None:
        self._add(Reasoning(text))

    def content(self, text: str) -> None:
        body = text.rstrip()
        if body:
            is_between_calls = self.num_calls and not self._has_content
            self._add(Content(body.lstrip() if is_between_calls else self._held_space + body))
            self._has_content, self._held_space = True, ""
        self._held_space += text[len(body) :]

    def break_line(self) -> None:
        """Separates later content, if any comes, from earlier content."""
        if self._has_content:
            self._held_space += "\n"

    def start_call(self, name: str) -> None:
        self._index += 1
        self._is_in_call = True
        self._events.append(CallStart(self._index, name))

    def arguments(self, text: str) -> None:
        text = self._held_brace + text
        self._held_brace = "}" if text.endswith("}") else ""
        self._add(CallArguments(self._index, text.removesuffix("}")))

    def end_call(self) -> None:
        self._add(CallArguments(self._index, self._held_brace))
        self._is_in_call, self._held_brace = False, ""
        self.num_calls += 1
        self._scanner.take_consumed()

    def abandon_call(self) -> None:
        if self._is_in_call:
            self._events.append(CallBroken(self._index))
        self._is_in_call, self._held_brace = False, ""

    def finish(self) -> None:
        if not self.num_calls:
            self._add(Content(self._held_space))

    def _add(self, event: Reasoning | Content | CallArguments) -> None:
        # Merge with the previous event of this type. Two calls' arguments are never adjacent, since
        # a CallStart separates them.
        if self._events and isinstance(last := self._events[-1], type(event)):
            self._events[-1] = dataclasses.replace(event, text=last.text + event.text)
        elif event.text:
            self._events.append(event)
