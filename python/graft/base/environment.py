"""Reads boolean and integer environment variables."""

import os

from graft.errors import OptionError, brief


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def whole_number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise OptionError(f"{name} must be a whole number, not {brief(text)}.")
    return int(text) if text else default
