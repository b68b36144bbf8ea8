"""Text for a terminal that must not be able to command it."""

import re

# Control characters but tab and line feed, overrides of the writing direction, lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Drops carriage returns, and spells out every other character that a terminal obeys."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))
