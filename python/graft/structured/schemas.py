"""Walks a JSON schema, and drops the keywords in it that restrict nothing."""

import copy
from collections.abc import Iterator

from graft.base.files import Json

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "$comment", "deprecated", "readOnly"}
    | {"writeOnly", "contentMediaType", "contentEncoding"}
)

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# Formats that describe a string's purpose and do not restrict its syntax.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password", "textarea")


def parts_of(schema: object) -> Iterator[Json]:
    """Yields a schema and all of its subschemas."""
    if isinstance(schema, list):
        for item in schema:
            yield from parts_of(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SCHEMAS:
                yield from parts_of(value)
            elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                yield from parts_of(list(value.values()))


def simplified(schema: Json) -> Json:
    """An equivalent copy without no-op keywords, some of which llguidance would refuse."""
    schema = copy.deepcopy(schema)
    for part in list(parts_of(schema)):
        for key in [key for key in part if _restricts_nothing(key, part)]:
            del part[key]
        if _allows_anything(part.get("not")):  # zod's encoding of "undefined"
            del part["not"]
            part["anyOf"] = [False]
    return schema


def _allows_anything(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= ANNOTATIONS)


def _restricts_nothing(key: str, schema: Json) -> bool:
    value = schema[key]
    match key:
        case "propertyNames" if isinstance(value, dict) and value.get("type") == "string":
            return value.keys() - ANNOTATIONS == {"type"}
        case "propertyNames" | "unevaluatedProperties" | "unevaluatedItems":
            return _allows_anything(value)
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "format":
            return value in _FREE_FORMATS
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return isinstance(value, dict) and all(one in ([], {}, True) for one in value.values())
        case "if" | "then" | "else":
            branches = (schema.get("then", True), schema.get("else", True))
            return "if" not in schema or all(map(_allows_anything, branches))
        case "contains" | "minContains" | "maxContains":
            is_unbounded = schema.get("minContains") == 0 and "maxContains" not in schema
            return "contains" not in schema or is_unbounded
    return False
