"""Lays out reports for a terminal, where text from files and models must not act as a command."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence

_STYLES = {"bold": "1", "red": "1;31", "green": "1;32", "yellow": "1;33"}
_WIDTHS = range(60, 101)
# Control characters but tab and line feed, overrides of the writing direction, lone surrogates.
_COMMANDS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, is_prose: bool = False) -> str:
    """Escapes the characters that a terminal would obey or could not show.

    Names are escaped wherever a character is invisible. Prose, such as a model's reply, keeps its
    line breaks, tabs and joiners, and loses carriage returns.
    """
    if is_prose:
        return _COMMANDS.sub(lambda found: _escaped(found[0]), text.replace("\r", ""))
    shown = "".join(c if c.isprintable() else _escaped(c) for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def quoted(text: str, limit: int = 60) -> str:
    """In quotes, so that spaces show. A long text loses its middle."""
    if len(text) > limit:
        text = f"{text[: limit // 2 - 2]} ... {text[-(limit // 2 - 3) :]}"
    return json.dumps(text, ensure_ascii=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shown_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    value = size / 1024**power
    return f"{value:.{2 if value < 10 else 0}f} {'KMGT'[power - 1]}iB"


def styled(text: str, style: str) -> str:
    is_plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.getenv("TERM") == "dumb"
    return text if is_plain else f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def hanging(lead: str, text: str, style: str | None = None) -> list[str]:
    """`lead`, and then `text` wrapped beside it. Names are never broken."""
    width = min(max(shutil.get_terminal_size((_WIDTHS[-1], 0)).columns, _WIDTHS[0]), _WIDTHS[-1])
    first, *rest = textwrap.wrap(
        printable(text), width - len(lead), break_long_words=False, break_on_hyphens=False
    ) or [""]
    start = styled(lead, style) if style else lead
    return [start + first, *(" " * len(lead) + line for line in rest)]


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
