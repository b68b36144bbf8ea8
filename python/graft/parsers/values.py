"""Converts tool arguments from JSON, Python or Gemma notation to JSON, incrementally."""

import codecs
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from graft.parsers.scanner import MalformedError, Reading, Scanner, Sink

GEMMA_QUOTE = '<|"|>'

_MAX_DEPTH = 64
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_JSON_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PYTHON_ESCAPE = re.compile(
    r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-3]?[0-7]{1,2}|[^xuU])"
)


def _json_escape(scanner: Scanner) -> Reading[str]:
    return scanner.match(_JSON_ESCAPE, len(r"\u0000"))


def _python_escape(scanner: Scanner) -> Reading[str]:
    escape = yield from scanner.match(_PYTHON_ESCAPE, len(r"\U00000000"))
    is_known = escape[1] in "\n\\'\"abfnrtvxuU01234567"
    # Written in ASCII, because an escape can stand for half of a surrogate pair.
    return json.dumps(codecs.decode(escape, "unicode_escape") if is_known else escape)[1:-1]


@dataclass(frozen=True)
class Notation:
    # Maps each quote, longest first, to the reader of its escapes, or to None if it has none.
    quotes: Mapping[str, Callable[[Scanner], Reading[str]] | None]
    brackets: Mapping[str, str]
    has_bare_keys: bool = False


JSON = Notation({'"': _json_escape}, {"[": "]"})
PYTHON = Notation(dict.fromkeys(('"""', "'''", '"', "'"), _python_escape), {"[": "]", "(": ")"})
# Gemma's own quote comes first. Quantized models sometimes write the other two instead.
GEMMA = Notation(
    {GEMMA_QUOTE: None, '"': _json_escape, "'": _python_escape}, {"[": "]"}, has_bare_keys=True
)


def escaped(text: str) -> str:
    """`text` as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_items(
    scanner: Scanner, closer: str, read_item: Callable[[str], Reading[None]]
) -> Reading[None]:
    """Reads items up to `closer`. `read_item` gets the separator to emit before its item."""
    separator = ""
    while not (yield from scanner.accept(closer)):
        yield from read_item(separator)
        separator = ", "
        if (yield from scanner.expect(",", closer)) == closer:
            break


def read_value(scanner: Scanner, notation: Notation, sink: Sink, depth: int = 0) -> Reading[None]:
    def member(separator: str) -> Reading[None]:
        sink(f"{separator}{(yield from _read_key(scanner, notation))}: ")
        yield from scanner.expect(*(":=" if notation.has_bare_keys else ":"))
        yield from read_value(scanner, notation, sink, depth + 1)

    def element(separator: str) -> Reading[None]:
        sink(separator)
        yield from read_value(scanner, notation, sink, depth + 1)

    if depth > _MAX_DEPTH:
        raise MalformedError
    opener = yield from scanner.accept("{", *notation.brackets, *notation.quotes)
    if opener is None:
        sink(_constant((yield from scanner.word(r"[-+.\w]"))))
    elif opener == "{":
        sink("{")
        yield from read_items(scanner, "}", member)
        sink("}")
    elif opener in notation.brackets:
        sink("[")
        yield from read_items(scanner, notation.brackets[opener], element)
        sink("]")
    else:
        yield from _read_string(scanner, notation, opener, sink)


def read_whole_value(scanner: Scanner, notation: Notation) -> Reading[str]:
    pieces: list[str] = []
    yield from read_value(scanner, notation, pieces.append)
    return "".join(pieces)


def as_json(text: str, notation: Notation) -> str | None:
    """Converts `text` to JSON. None unless it is exactly one value."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text.rstrip())
    scanner.is_complete = True
    try:
        next(read_value(scanner, notation, pieces.append), None)
    except MalformedError:
        return None
    return "".join(pieces) if scanner.take_consumed() == text.rstrip() else None


def _read_string(scanner: Scanner, notation: Notation, quote: str, sink: Sink) -> Reading[None]:
    def read_until(*stops: str) -> Reading[str | None]:
        return scanner.until(stops, lambda text: sink(escaped(text)))

    sink('"')
    if read_escape := notation.quotes[quote]:
        while (yield from read_until(quote, "\\")) == "\\":
            sink((yield from read_escape(scanner)))
        yield from scanner.expect(quote)
    else:
        # A quote ends the string only if punctuation follows. Otherwise it opens a nested pair of
        # quotes.
        for is_within_pair in itertools.cycle((False, True)):
            yield from read_until(quote)
            yield from scanner.expect(quote)
            if not is_within_pair and (yield from scanner.peek(*",:=]}")):
                break
            sink(escaped('"'))
    sink('"')


def _read_key(scanner: Scanner, notation: Notation) -> Reading[str]:
    if quote := (yield from scanner.accept(*notation.quotes)):
        pieces: list[str] = []
        yield from _read_string(scanner, notation, quote, pieces.append)
        return "".join(pieces)
    key = yield from scanner.word("[^:,{}<]" if notation.has_bare_keys else "[0-9]")
    name, equals, value = key.partition("=")
    if equals and (
        value.lstrip().startswith(("[", '"', "'")) or not (yield from scanner.peek(":"))
    ):
        scanner.unread(equals + value)
        key = name
    return f'"{escaped(key.rstrip())}"'


def _constant(word: str) -> str:
    if _JSON_NUMBER.fullmatch(word):
        return word
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    for number_type in (int, float):
        try:
            if math.isfinite(number := number_type(word)):
                return json.dumps(number)
        except (ValueError, OverflowError):
            continue
    raise MalformedError
