"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back just the end of the text that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str], include_in_output: bool) -> None:
        self._stops = stops
        self._include_in_output = include_in_output
        self._held = ""

    def push(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that can be sent, and the stop string that `piece` completed, if any."""
        if not self._stops:
            return piece, None
        text = self._held + piece
        if may_stop and (match := self._first_match(text)):
            end, start = match
            self._held = ""
            return text[: end if self._include_in_output else start], text[start:end]
        cut = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """(end, start) of the match that ends first beyond the held text; of two, the longer."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)


def _start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that is a proper prefix of `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
