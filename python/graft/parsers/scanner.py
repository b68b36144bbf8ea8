"""An incremental scanner for streamed text.

Readers are generators that yield when they need more text. A reader never makes a decision that
later text could change, so the result does not depend on how the text was chunked.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what its reader expects."""


class Scanner:
    def __init__(self) -> None:
        self.is_complete = False
        self._text = ""
        self._position = 0
        self._consumed: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def take_consumed(self) -> str:
        """The text that has been read since the last call."""
        consumed, self._consumed = self._consumed, []
        return "".join(consumed)

    def unread(self, text: str) -> None:
        """Pushes back `text`, which must be a suffix of what has been read."""
        self._consumed = [self.take_consumed().removesuffix(text)]
        self._text, self._position = text + self._text[self._position :], 0

    def peek(self, *markers: str, skip_space: bool = True) -> Reading[str | None]:
        """The first of `markers` that matches next, or None. "" matches any remaining text."""
        for marker in markers:
            while True:
                start = self._end_of(_SPACE) if skip_space else self._position
                ahead = self._text[start : start + max(len(marker), 1)]
                if ahead and ahead.startswith(marker):
                    return marker
                if self.is_complete or not marker.startswith(ahead):
                    break
                yield
        return None

    def accept(self, *markers: str, skip_space: bool = True) -> Reading[str | None]:
        """Like peek(), but consumes the marker. Consumes nothing if no marker matches."""
        marker = yield from self.peek(*markers, skip_space=skip_space)
        if marker is not None:
            self._advance_to((self._end_of(_SPACE) if skip_space else self._position) + len(marker))
        return marker

    def expect(self, *markers: str) -> Reading[str]:
        marker = yield from self.accept(*markers)
        if marker is None:
            raise MalformedError
        return marker

    def word(self, characters: str) -> Reading[str]:
        """Skips whitespace, then reads one or more characters of the regex class `characters`."""
        yield from self.expect("")
        run = re.compile(f"{characters}*")
        while self._end_of(run) == len(self._text) and not self.is_complete:
            yield
        if word := self._advance_to(self._end_of(run)):
            return word
        raise MalformedError

    def match(self, pattern: re.Pattern[str], max_length: int) -> Reading[str]:
        while len(self._text) - self._position < max_length and not self.is_complete:
            yield
        if found := pattern.match(self._text, self._position):
            return self._advance_to(found.end())
        raise MalformedError

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Sends text to `sink` up to the next marker, and returns that marker unconsumed.

        Returns None at the end of the text.
        """
        initials = "".join(re.escape(marker[0]) for marker in markers)
        plain = re.compile(f"[^{initials}]*" if markers else "(?s:.*)")
        while True:
            if text := self._advance_to(self._end_of(plain)):
                sink(text)
            if self._position < len(self._text):
                if marker := (yield from self.peek(*markers, skip_space=False)):
                    return marker
                sink(self._advance_to(self._position + 1))
            elif self.is_complete:
                return None
            else:
                yield

    def _end_of(self, run: re.Pattern[str]) -> int:
        found = run.match(self._text, self._position)
        assert found, "a run may be empty"
        return found.end()

    def _advance_to(self, position: int) -> str:
        text, self._position = self._text[self._position : position], position
        self._consumed.append(text)
        return text
