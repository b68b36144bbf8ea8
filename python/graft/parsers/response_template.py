"""A checkpoint's `response_template`: transformers' declaration of how its replies are parsed.

A template lists fields. A field's text lies between an opening and a closing delimiter, each a
string, a list of strings or a regular expression. One field may have no opening delimiter, and then
gets the text outside all others.
"""

import json
from dataclasses import dataclass
from typing import Literal

import regex

from graft.base.files import Json
from graft.errors import brief
from graft.parsers.template_values import VALUE_PARSERS

Kind = Literal["reasoning", "content", "tool_calls"]

_KINDS: dict[str, Kind] = {
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "thinking": "reasoning",
    "content": "content",
    "tool_calls": "tool_calls",
}
_TEXTS = (str, list)
_TEMPLATE_KEYS = {
    "version": int,
    "defaults": dict,
    "fields": dict,
    "start_anchor": _TEXTS,
    "start_anchor_pattern": str,
}
_FIELD_KEYS = {
    **dict.fromkeys(("open", "close"), _TEXTS),
    **dict.fromkeys(("open_pattern", "close_pattern", "content", "join"), str),
    **dict.fromkeys(("repeats", "optional", "transform_each"), bool),
    "content_args": dict,
    "transform": object,
}


class TemplateError(ValueError):
    """The message is worded to follow "response_template"."""


@dataclass(frozen=True)
class Delimiter:
    pattern: "regex.Pattern[str]"
    literal: str | None  # if it is one string, which later text cannot lengthen


@dataclass(frozen=True)
class Field:
    kind: Kind
    open: Delimiter | None
    close: Delimiter | None
    spec: Json  # as the template has it


class ResponseTemplate:
    """The constructor raises TemplateError."""

    def __init__(self, spec: object) -> None:
        spec = _checked(spec, _TEMPLATE_KEYS, "")
        if spec.get("version", 1) != 1:
            raise TemplateError(f"has version {spec['version']}, and only 1 is known")
        anchor = _delimiter(spec, "start_anchor")
        if not anchor or not spec.get("fields"):
            raise TemplateError("needs fields, and a start_anchor or start_anchor_pattern")
        self._anchor = anchor.pattern
        self.fields = [_field(name, one) for name, one in sorted(spec["fields"].items())]
        if sum(field.open is None for field in self.fields) > 1:
            raise TemplateError("has more than one field with no open or open_pattern")
        self._text = json.dumps(spec, ensure_ascii=False).replace("\\", "")

    def field(self, kind: Kind) -> Field | None:
        return next((field for field in self.fields if field.kind == kind), None)

    def mentions(self, token: str) -> bool:
        return token in self._text

    def turn_in(self, prompt: str) -> str:
        """What the prompt already holds of the model's turn. Empty if it has no anchor."""
        ends = [found.end() for found in self._anchor.finditer(prompt)]
        return prompt[ends[-1] :] if ends else ""


def _field(name: str, given: object) -> Field:
    if name not in _KINDS:
        raise TemplateError(f"has the field {brief(name)}, for which a chat reply has no place")
    spec, kind = _checked(given, _FIELD_KEYS, f" in {name}"), _KINDS[name]
    content = spec.get("content", "text")
    if content not in VALUE_PARSERS:
        raise TemplateError(f"has the unknown content parser {brief(content)} in {name}")
    if kind != "tool_calls" and (content != "text" or "transform" in spec):
        raise TemplateError(f"must have plain text in {name}, with no transform")
    return Field(kind, _delimiter(spec, "open"), _delimiter(spec, "close"), spec)


def _checked(given: object, types: Json, where: str) -> Json:
    """`given` without its nulls."""
    if not isinstance(given, dict):
        raise TemplateError(f"needs an object{where}, not {brief(given)}")
    spec = {key: value for key, value in given.items() if value is not None}
    for key, value in spec.items():
        if key not in types:
            raise TemplateError(f"has the unknown key {brief(key)}{where}")
        if not isinstance(value, types[key]):
            raise TemplateError(f"cannot have {brief(value)} as {key}{where}")
    return spec


def _delimiter(spec: Json, key: str) -> Delimiter | None:
    pattern, literal = spec.get(f"{key}_pattern"), None
    if key in spec:
        texts = [spec[key]] if isinstance(spec[key], str) else spec[key]
        if pattern or not texts or not all(text and isinstance(text, str) for text in texts):
            raise TemplateError(
                f"needs either {key}_pattern or strings that are not empty in {key}"
            )
        pattern = "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
        literal = texts[0] if len(texts) == 1 else None
    try:
        return None if pattern is None else Delimiter(regex.compile(pattern, regex.DOTALL), literal)
    except regex.error as error:
        raise TemplateError(f"has an invalid {key}_pattern: {error}") from error
