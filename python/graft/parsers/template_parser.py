"""Splits a streamed reply as its checkpoint's response template says.

The result is that of transformers' parse_response, with three exceptions that a stream forces.
Text that the prompt holds is left out. A text field that occurs twice keeps both texts. A malformed
or cut-off call comes back as content.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex

from graft.base.files import Json
from graft.parsers.events import Event
from graft.parsers.response_template import Delimiter, Field, ResponseTemplate
from graft.parsers.scanner import Scanner
from graft.parsers.template_values import MAX_MATCH_SECONDS, calls_in
from graft.parsers.writer import Writer


class _Found(NamedTuple):
    match: "regex.Match[str]"
    opens: Field | None  # None for a closing delimiter
    is_certain: bool  # later text cannot change it


class TemplateParser:
    """Parses one reply in pieces of any size. A call's events come once it is complete.

    `tools` is None if calls are not wanted. `end_token` gives the text of the token that ended the
    reply, which a delimiter may need, or "" if the reply was cut off.
    """

    def __init__(
        self,
        template: ResponseTemplate,
        prompt: str = "",
        tools: Sequence[Json] | None = None,
        end_token: Callable[[], str] = str,
    ) -> None:
        self._writer = Writer(Scanner(), tools or ())
        self._reads_calls = tools is not None
        self._end_token = end_token
        self._openable = [field for field in template.fields if field.open]
        self._outside = next((field for field in template.fields if not field.open), None)
        self._too_slow: list[Delimiter] = []
        # The turn's text. The reply is _text[_reply_start:_reply_end].
        self._text = template.turn_in(prompt)
        self._reply_start = self._reply_end = len(self._text)
        self._position = 0
        self._is_complete = False
        # The field being read, the match that opened it, and where its text starts.
        self._field = self._outside
        self._opening: regex.Match[str] | None = None
        self._start = 0
        self._has_text = False  # other than whitespace that is stripped
        self._held_space = ""
        self._kinds_written: set[str] = set()

    @property
    def num_calls(self) -> int:
        return self._writer.num_calls

    def push(self, text: str) -> list[Event]:
        self._text += text
        self._reply_end = len(self._text)
        self._read()
        return self._writer.take_events()

    def finish(self) -> list[Event]:
        self._text += self._end_token()
        self._is_complete = True
        self._read()
        self._close(None)
        self._writer.finish()
        return self._writer.take_events()

    def _read(self) -> None:
        while (found := self._next_delimiter()) and found.is_certain:
            self._write_up_to(found.match.start())
            self._close(None if found.opens else found.match)
            if self._field and self._opening and self._is_spent(found.match):
                self._openable.remove(self._field)
            self._position = self._start = found.match.end()
            self._field = found.opens or self._outside
            self._opening = found.match if found.opens else None
        self._write_up_to(found.match.start() if found else len(self._text))

    def _is_spent(self, closing: "regex.Match[str]") -> bool:
        """Whether looking for the field again could hold back all later text, or never end."""
        assert self._field
        assert self._opening
        looks_ahead = "(?=" in self._opening.re.pattern and not self._field.spec.get("repeats")
        return looks_ahead or closing.end() == self._opening.start()

    def _next_delimiter(self) -> _Found | None:
        """The earliest. Of those that start together, an uncertain one, and then the longest."""
        openable = [] if self._opening else self._openable
        each = [self._search(field.open, field) for field in openable]
        each.append(self._search(self._field.close if self._field else None, None))
        return min(
            filter(None, each),
            key=lambda one: (one.match.start(), one.is_certain, -one.match.end()),
            default=None,
        )

    def _search(self, delimiter: Delimiter | None, opens: Field | None) -> _Found | None:
        if not delimiter or delimiter in self._too_slow:
            return None
        text, pattern, may_grow = self._text, delimiter.pattern, not self._is_complete
        try:
            match = pattern.search(
                text, self._position, partial=may_grow, timeout=MAX_MATCH_SECONDS
            )
        except TimeoutError:
            self._too_slow.append(delimiter)
            return None
        if not match:
            return None
        # `$` also matches before a final line break, so an expression needs text beyond that.
        has_more = delimiter.literal or text[match.end() : match.end() + 2] not in ("", "\n")
        is_certain = self._is_complete or (not match.partial and bool(has_more))
        if is_certain and not (opens or self._opening or match[0]):
            return None  # the outside field would start again at the same place
        return _Found(match, opens, is_certain)

    def _write_up_to(self, position: int) -> None:
        field, start, self._position = self._field, self._position, position
        if not field or field.kind == "tool_calls":
            return
        strips = field.spec.get("content_args", {}).get("strip", True)
        if self._text[start : min(position, self._reply_start)].strip():
            self._has_text = True
        text = self._held_space + self._reply_between(start, position)
        if strips:
            text = text if self._has_text else text.lstrip()
            text, self._held_space = text.rstrip(), text[len(text.rstrip()) :]
        if not text:
            return
        if not self._has_text and field.kind in self._kinds_written:
            text = field.spec.get("join", "\n" if strips else "") + text
        self._has_text = True
        self._kinds_written.add(field.kind)
        (self._writer.reasoning if field.kind == "reasoning" else self._writer.content)(text)

    def _close(self, closing: "regex.Match[str] | None") -> None:
        self._has_text, self._held_space = False, ""
        field, opening, writer = self._field, self._opening, self._writer
        end = closing.end() if closing else self._position
        if not field or field.kind != "tool_calls" or end <= self._reply_start:
            return
        groups = [match.groupdict() for match in (opening, closing) if match]
        captures = {name: text for one in groups for name, text in one.items() if text is not None}
        body = self._text[self._start : min(self._position, self._reply_end)]
        # Only JSON shows by itself that nothing is missing.
        is_whole = closing or self._text[self._reply_end :] or field.spec.get("content") == "json"
        is_read = self._reads_calls and is_whole
        calls = calls_in(body, captures, field.spec, writer.schemas) if is_read else []
        for call in calls:
            writer.start_call(call.name)
            writer.arguments(call.arguments)
            writer.end_call()
        if not calls:
            writer.content(self._reply_between(opening.start() if opening else self._start, end))

    def _reply_between(self, start: int, end: int) -> str:
        return self._text[max(start, self._reply_start) : min(end, self._reply_end)]
