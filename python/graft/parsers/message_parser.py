"""Splits a reply that is a series of messages, as those of gpt-oss and Muse Glimmer are."""

import re
from collections.abc import Sequence

from graft.base.files import Json
from graft.parsers.json_calls import NAME_CHARACTERS
from graft.parsers.reasoning_formats import BODY_START, MESSAGE_START, MessageFormat
from graft.parsers.reply_parser import ReplyParser
from graft.parsers.scanner import Reading
from graft.parsers.tool_formats import ToolFormat, named_format

_RECIPIENT = re.compile(rf"to=(functions\.)?({NAME_CHARACTERS}+)")


class MessageParser(ReplyParser):
    """Several messages of one kind are joined by a line break."""

    def __init__(
        self,
        messages: MessageFormat,
        tool_format: ToolFormat | None,
        prompt: str = "",
        tools: Sequence[Json] = (),
    ) -> None:
        super().__init__(messages, tool_format, prompt, tools)
        self._messages = messages
        self._has_reasoned = False

    def _read(self) -> Reading[None]:
        scanner, messages = self._scanner, self._messages
        # A reply that continues a body may start with any words.
        header_starts = [MESSAGE_START, BODY_START, *messages.header_markers]
        if self._phase == "undecided":
            header_starts.append("to=")
        if self._phase == "open":
            yield from self._read_body(messages.start)
        while (yield from scanner.peek("", skip_space=False)) is not None:
            header: list[str] = []
            if (yield from scanner.peek(*header_starts)):
                yield from scanner.until((BODY_START,), header.append)
                yield from scanner.accept(BODY_START)
            yield from self._read_body("".join(header))
        self._writer.finish()

    def _read_body(self, header: str) -> Reading[None]:
        scanner, writer, ends = self._scanner, self._writer, self._messages.ends
        if name := self._function_in(header):
            yield from self._read_content(named_format(name), ends)
        elif self._messages.is_reasoning(header):
            writer.reasoning("\n" if self._has_reasoned else "")
            self._has_reasoned = True
            yield from scanner.until(ends, writer.reasoning)
        else:
            writer.break_line()
            yield from self._read_content(self._tool_format, ends)
        yield from scanner.accept(*ends)

    def _function_in(self, header: str) -> str | None:
        """The function that a message calls. Other recipients are the model's built-in tools."""
        recipient = _RECIPIENT.search(header)
        if not recipient or not self._tool_format or self._tool_format.read:
            return None
        return recipient[2] if recipient[1] or recipient[2] in self._writer.schemas else None
