"""Finds stop strings in a text that arrives in pieces."""

import bisect
import copy
from collections.abc import Sequence


class StopStrings:
    """Holds back just the end of the text that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str], include_in_output: bool) -> None:
        self._stops = sorted(stops)
        self._include_in_output = include_in_output
        self._held = ""

    def fork(self) -> "StopStrings":
        return copy.copy(self)

    def push(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that can be sent, and the stop string that `piece` completed, if any."""
        if not self._stops:
            return piece, None
        text = self._held + piece
        if may_stop and (match := self._first_match(text)):
            end, start = match
            self._held = ""
            return text[: end if self._include_in_output else start], text[start:end]
        cut = next((i for i in range(len(text)) if self._may_grow(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """(end, start) of the earliest-ending match past the held text. The longer wins a tie."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)

    def _may_grow(self, ending: str) -> bool:
        """Whether `ending` is a proper prefix of a stop string.

        The stops are sorted, so only the first one after `ending` needs to be checked.
        """
        index = bisect.bisect_right(self._stops, ending)
        return index < len(self._stops) and self._stops[index].startswith(ending)
