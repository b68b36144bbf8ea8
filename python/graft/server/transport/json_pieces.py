"""Writes a reply as JSON: a small one at once, a large one piece by piece.

The standard encoder holds the GIL until it is done, and needs the whole reply in memory. So a reply
may hold iterators in place of lists, and their items exist only while they are written.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pydantic_core

# ASCII only: some clients split a stream at U+2028 and the other Unicode line breaks.
encode = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=list
).encode
_SCALARS_PER_PIECE = 8192


@dataclass(frozen=True)
class Rows:
    """A long array of small items, each encoded as one piece. It can be iterated only once."""

    items: Iterable[object]

    def __iter__(self) -> Iterator[object]:
        return iter(self.items)


class NumberRows(Rows):
    """Rows of finite numbers and ASCII text. pydantic writes a float ten times as fast as json."""


def pieces(value: object) -> Iterator[str]:
    """Yields short strings that concatenate to the JSON of `value`. Keys must be strings."""
    match value:
        case dict():
            yield "{"
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else ''}{encode(key)}:"
                yield from pieces(item)
            yield "}"
        case NumberRows():
            yield from _array([pydantic_core.to_json(row).decode()] for row in value)
        case Rows():
            yield from _array([encode(row)] for row in value)
        case Iterator() | [dict(), *_]:
            yield from _array(map(pieces, value))
        case list():
            starts = range(0, len(value), _SCALARS_PER_PIECE)
            yield from _array([encode(value[i : i + _SCALARS_PER_PIECE])[1:-1]] for i in starts)
        case _:
            yield encode(value)


def _array(items: Iterable[Iterable[str]]) -> Iterator[str]:
    yield "["
    for index, item in enumerate(items):
        if index:
            yield ","
        yield from item
    yield "]"
