"""Splits a streamed reply into reasoning, content and tool calls."""

from collections.abc import Sequence

from graft.base.files import Json
from graft.parsers.events import CallStart, Content, Event
from graft.parsers.reasoning_formats import ReasoningFormat
from graft.parsers.scanner import MalformedError, Reading, Scanner, Sink
from graft.parsers.tool_formats import ToolFormat
from graft.parsers.writer import Writer


class ReplyParser:
    """Parses one reply in pieces of any size. `prompt` and `tools` come from its request."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        prompt: str = "",
        tools: Sequence[Json] = (),
    ) -> None:
        self._reasoning = reasoning
        self._tool_format = tool_format
        self._tools = tools
        self._openers = tool_format.openers if tool_format else ()
        self._scanner = Scanner()
        self._writer = Writer(self._scanner, tools)
        self._phase = reasoning.phase_after(prompt) if reasoning else "closed"
        self._reading = self._read()

    @property
    def num_calls(self) -> int:
        """How many calls have been read to their end."""
        return self._writer.num_calls

    def push(self, text: str) -> list[Event]:
        self._scanner.feed(text)
        next(self._reading, None)
        return self._writer.take_events()

    def finish(self) -> list[Event]:
        self._scanner.is_complete = True
        return self.push("")

    def _read(self) -> Reading[None]:
        scanner, reasoning = self._scanner, self._reasoning
        if reasoning and ((yield from scanner.accept(reasoning.start)) or self._phase == "open"):
            yield from self._read_reasoning(reasoning)
        markers = reasoning.answer_tags if reasoning else ()
        if reasoning and reasoning.may_follow_content:
            markers = reasoning.markers
        marker = yield from self._read_content(self._tool_format, markers)
        while reasoning and marker:
            if (yield from scanner.expect(marker)) == reasoning.start:
                yield from self._read_reasoning(reasoning)
            marker = yield from self._read_content(self._tool_format, markers, is_at_start=False)
        self._writer.finish()

    def _read_content(
        self, tool_format: ToolFormat | None, ends: tuple[str, ...], is_at_start: bool = True
    ) -> Reading[str | None]:
        """Reads content and calls up to one of `ends`, and returns that marker unconsumed."""
        scanner, content = self._scanner, self._writer.content
        leading = tool_format.leading_openers if tool_format and is_at_start else ()
        while (yield from scanner.peek(*leading)):
            if not (yield from self._read_calls(tool_format, content)):
                break
        openers = tool_format.openers if tool_format else ()
        while (marker := (yield from scanner.until((*ends, *openers), content))) in openers:
            yield from self._read_calls(tool_format, content)
        return marker

    def _read_reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        scanner, sink = self._scanner, self._writer.reasoning
        yield from scanner.accept(reasoning.label, skip_space=False)
        openers = [opener for opener in self._openers if opener == reasoning.call_opener]
        if (yield from scanner.until((reasoning.end, *openers), sink)) not in openers:
            yield from scanner.accept(reasoning.end)
            return
        # Only the rest of the reply shows whether this call is real or just part of the reasoning.
        pieces: list[str] = []
        yield from scanner.until((reasoning.end,), pieces.append)
        rest = "".join(pieces)
        is_closed = yield from scanner.accept(reasoning.end)
        if is_closed and ((yield from scanner.peek("")) == "" or not self._ends_with_calls(rest)):
            sink(rest)
            return
        scanner.unread(rest)
        while (yield from scanner.until(openers, sink)):
            if (yield from self._read_calls(self._tool_format, sink)):
                break

    def _ends_with_calls(self, text: str) -> bool:
        """Whether `text` has tool calls, with no content after the first one starts."""
        parser = ReplyParser(None, self._tool_format, tools=self._tools)
        kinds = [type(event) for event in parser.push(text) + parser.finish()]
        return CallStart in kinds and Content not in kinds[kinds.index(CallStart) :]

    def _read_calls(self, tool_format: ToolFormat | None, otherwise: Sink) -> Reading[bool]:
        """Reads calls, starting at an opener. Malformed text goes to `otherwise` verbatim."""
        assert tool_format
        assert tool_format.read
        self._scanner.take_consumed()
        try:
            yield from tool_format.read(self._scanner, self._writer)
        except MalformedError:
            self._writer.abandon_call()
            otherwise(self._scanner.take_consumed())
            return False
        return True
