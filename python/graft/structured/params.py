"""Structured output parameters, with vLLM's class names."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graft.errors import InvalidRequestError, brief

MAX_CONSTRAINT_CHARACTERS = 2**18

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "json": ((str, dict), "a JSON schema, as an object or as text"),
    "regex": ((str,), "a string"),
    "choice": ((list, tuple), "a list of strings"),
    "grammar": ((str,), "a string"),
    "json_object": ((bool,), "true"),
    "structural_tag": ((str, dict), "JSON, as an object or as text"),
}


class Constraint(NamedTuple):
    """Everything that determines a grammar. It is the key of the compiled grammar cache."""

    kind: str
    text: str  # JSON, unless it is a regex or a grammar
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    param: str = "structured_outputs"  # the field that errors name
    forces_tokens: bool = True


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Exactly one of json, regex, choice, grammar, json_object and structural_tag is set."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    # The request field that this came from.
    param: str = field(default="structured_outputs", kw_only=True, repr=False, compare=False)
    # Whether text that a structural tag fully determines must use its canonical tokenization.
    forces_tokens: bool = field(default=True, kw_only=True, repr=False)
    # The headers of messages with which a structural tag can start, if it describes them itself.
    headers: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    constraint: Constraint = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        given = {k: value for k in _TYPES if (value := getattr(self, k)) not in (None, False)}
        if len(given) != 1:
            raise self._invalid(
                f"needs exactly one of {', '.join(_TYPES)}, but has {' and '.join(given) or 'none'}"
            )
        ((kind, value),) = given.items()
        types, expected = _TYPES[kind]
        is_right = isinstance(value, types)
        if is_right and kind == "choice":
            is_right = len(value) > 0 and all(isinstance(option, str) for option in value)
        if not is_right:
            raise self._invalid(f"needs {kind} to be {expected}, not {brief(value)}")
        constraint = Constraint(
            kind,
            self._text(value),
            bool(self.disable_any_whitespace),
            bool(self.disable_additional_properties),
            None if self.whitespace_pattern is None else self._text(self.whitespace_pattern),
            self.param,
            self.forces_tokens,
        )
        object.__setattr__(self, "constraint", constraint)

    def _text(self, value: object) -> str:
        """Serializes `value`, stopping at the size limit: shared sub-objects can expand hugely."""
        encoder, text = json.JSONEncoder(ensure_ascii=False), ""
        try:
            for piece in [value] if isinstance(value, str) else encoder.iterencode(value):
                text += piece
                if len(text) > MAX_CONSTRAINT_CHARACTERS:
                    break
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise self._invalid(f"cannot be written as JSON in UTF-8: {error}") from error
        if len(text) > MAX_CONSTRAINT_CHARACTERS:
            raise self._invalid(
                f"is too long: the most allowed is {MAX_CONSTRAINT_CHARACTERS} characters"
            )
        return text

    def _invalid(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self.param} {cause}.", self.param)


@dataclass(frozen=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """The older name. Its choice of backend has no effect."""

    backend: str | None = None
    disable_fallback: bool = False
