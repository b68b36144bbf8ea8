"""The calls of DeepSeek and Kimi K2: a section in which each call has a name and a JSON object."""

import re
from dataclasses import dataclass

from graft.parsers.json_calls import NAME_CHARACTERS, read_arguments
from graft.parsers.scanner import Reading, Scanner
from graft.parsers.writer import Writer


@dataclass(frozen=True)
class Section:
    begin: str
    call_begin: str
    separator: str  # comes before the arguments
    call_end: str
    end: str

    @property
    def inner_markers(self) -> tuple[str, ...]:
        return (self.call_begin, self.separator, self.call_end, self.end)

    def read(self, scanner: Scanner, writer: Writer) -> Reading[None]:
        yield from scanner.expect(self.begin)
        yield from scanner.expect(self.call_begin)
        while True:
            yield from self.read_call(scanner, writer)
            yield from scanner.accept(self.call_end)
            if (yield from scanner.accept(self.call_begin, self.end)) != self.call_begin:
                return

    def read_call(self, scanner: Scanner, writer: Writer) -> Reading[None]:
        """f SEPARATOR {"a": 1}"""
        name = yield from scanner.word(NAME_CHARACTERS)
        yield from scanner.expect(self.separator)
        yield from read_arguments(scanner, writer, name)


class _FencedSection(Section):
    def read_call(self, scanner: Scanner, writer: Writer) -> Reading[None]:
        """function SEPARATOR f ```json {"a": 1} ```"""
        yield from scanner.expect("function")
        yield from scanner.expect(self.separator)
        name = yield from scanner.word(NAME_CHARACTERS)
        yield from scanner.accept("```json")
        yield from read_arguments(scanner, writer, name)
        yield from scanner.accept("```")


class _NumberedSection(Section):
    def read_call(self, scanner: Scanner, writer: Writer) -> Reading[None]:
        """functions.f:0 SEPARATOR {"a": 1}"""
        yield from scanner.accept("functions.")
        name = yield from scanner.word(NAME_CHARACTERS)
        yield from scanner.expect(self.separator)
        yield from read_arguments(scanner, writer, re.sub(r"(?<=.):\d+$", "", name))


_DEEPSEEK_MARKERS = [
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
]
DEEPSEEK_V3 = _FencedSection(*_DEEPSEEK_MARKERS)
DEEPSEEK_V31 = Section(*_DEEPSEEK_MARKERS)
KIMI_K2 = _NumberedSection(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
