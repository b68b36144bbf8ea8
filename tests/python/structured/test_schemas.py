"""Dropping keywords must change no verdict of jsonschema's, and must let llguidance compile."""

import json

import jsonschema
import pytest

from graft.structured.calls import strict_calls
from graft.structured.compiler import compile_constraint
from graft.structured.params import StructuredOutputsParams
from graft.structured.schemas import simplified

STRING = {"type": "string"}
IDLE = [
    {"type": "object", "propertyNames": STRING | {"title": "Key"}},
    {"type": "object", "propertyNames": True, "unevaluatedProperties": {}},
    {"type": "object", "dependentRequired": {"a": []}, "dependentSchemas": {}},
    {"anyOf": [{"not": {}}, STRING]},
    {"type": "array", "uniqueItems": False, "unevaluatedItems": True},
    {"type": "array", "uniqueItems": True, "maxItems": 1},
    {"type": "array", "contains": STRING, "minContains": 0},
    {"type": "array", "maxContains": 1},
    {"type": "integer", "not": False, "format": "int32"},
    {"type": "integer", "if": {"const": 1}},
    {"type": "integer", "then": {"const": 1}},
    STRING | {"format": "path", "deprecated": True, "contentMediaType": "text/plain"},
]
BINDING = [
    {"propertyNames": STRING | {"minLength": 2}},
    {"dependentRequired": {"a": ["b"]}},
    {"not": STRING},
    {"uniqueItems": True, "maxItems": 2},
    {"contains": STRING, "minContains": 0, "maxContains": 1},
    {"if": {"const": 1}, "else": False},
    {"unevaluatedProperties": False},
    {"format": "uri-reference"},
    {"properties": {"uniqueItems": False, "then": STRING}, "const": {"not": False}},
]
VALUES = [None, 1, 2, "a", [], [1], [1, 1], ["a", "b"], {}, {"a": 1}]


@pytest.mark.parametrize("schema", BINDING, ids=str)
def test_a_keyword_that_restricts_something_stays(schema):
    assert simplified(schema) == schema


@pytest.mark.parametrize("schema", IDLE, ids=str)
def test_a_keyword_that_restricts_nothing_is_accepted(llm, schema):
    tokenizer = llm.get_tokenizer()
    whole = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
    constraint = StructuredOutputsParams(json=whole).constraint
    first = compile_constraint(constraint, tokenizer, 384, [383]).result()
    assert not isinstance(first, str), first
    for value in ({"value": value} for value in VALUES):
        is_allowed = first.deep_copy().consume_tokens(tokenizer.encode(json.dumps(value), False))
        assert is_allowed == jsonschema.Draft202012Validator(whole).is_valid(value), value
    assert strict_calls(
        "qwen3_coder", {"f": {"name": "f", "parameters": whole, "strict": True}}, ()
    )
