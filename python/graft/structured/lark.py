"""Building blocks in llguidance's Lark dialect, shared by every kind of constraint."""

import json

from graft.base.files import Json
from graft.structured.params import Constraint
from graft.structured.schemas import parts_of, simplified

# Enough for any indentation. Without a bound, a weak model writes blanks until max_tokens.
_WHITESPACE = r"[ \t\r\n]{1,64}"
_OF_OBJECTS = {"properties", "patternProperties", "required", "minProperties", "enum", "const"}


class GrammarError(ValueError):
    """An invalid grammar. The message is worded to follow the request field's name and a colon."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """As in JSON Schema, \\d and \\w are ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def json_value(schema: object, style: Constraint | None = None) -> str:
    """A Lark expression for `schema`. It fails to compile if llguidance lacks a keyword."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise GrammarError("a JSON schema must be an object")
    options: Json = {"whitespace_pattern": _WHITESPACE}
    if style and style.disable_any_whitespace:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    elif style and style.whitespace_pattern is not None:
        options = {"whitespace_pattern": style.whitespace_pattern}
    schema = simplified(schema)
    parts = list(parts_of(schema))
    # As in vLLM, additionalProperties defaults to false. In combined schemas (allOf and the like)
    # that could change what is valid, so there it needs disable_additional_properties.
    if (style and style.disable_additional_properties) or not any(map(_combines, parts)):
        for part in filter(_lists_its_properties, parts):
            part.setdefault("additionalProperties", False)
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _combines(schema: Json) -> bool:
    keys = schema.keys()
    return bool(keys & {"allOf", "oneOf"} or (keys & {"anyOf", "$ref"} and keys & _OF_OBJECTS))


def _lists_its_properties(schema: Json) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or "minProperties" in schema:
        return False
    return all(isinstance(name, str) and name in listed for name in required)
