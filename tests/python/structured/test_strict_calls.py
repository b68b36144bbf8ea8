"""Whatever the grammar of strict calls lets through, the family's parser must read as valid."""

import json
import random

import jsonschema
import pytest

from graft import InvalidRequestError
from graft.parsers import TOOL_FORMATS, Reply, ReplyParser
from graft.structured.calls import strict_calls
from graft.structured.compiler import compile_constraint

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "unit", "count"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["C", "F"]}},
}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
STARTS = [
    ("hermes", '<tool_call>\n{"name": "f", "arguments": {"city": "a"'),
    ("llama3_json", '{"name": "f", "parameters": {"city": "a"'),
    ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"city": "a"'),
    ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=city>\na\n</parameter>\n"),
]


@pytest.mark.parametrize(("parser", "start"), STARTS)
def test_any_way_through_the_grammar_is_a_valid_call(llm, parser, start):
    tokenizer, rng = llm.get_tokenizer(), random.Random(1)
    constraint = strict_calls(parser, {"f": FUNCTION}, ()).constraint
    first = compile_constraint(constraint, tokenizer, 384, [383]).result()
    for _ in range(10):
        matcher, token_ids = first.deep_copy(), tokenizer.encode(start, False)
        assert matcher.consume_tokens(token_ids)
        while not matcher.is_accepting():
            allowed = [i for i, bias in enumerate(matcher.compute_logit_bias()) if bias]
            token_ids.append(rng.choice(allowed))
            assert matcher.consume_token(token_ids[-1])
        reader = ReplyParser(None, TOOL_FORMATS[parser], tools=[{"function": FUNCTION}])
        (call,) = Reply.of(reader.push(tokenizer.decode(token_ids)) + reader.finish()).tool_calls
        jsonschema.validate(json.loads(call.arguments), SCHEMA)


@pytest.mark.parametrize("parser", ["qwen3_coder", "pythonic", "gemma4"])
def test_strict_is_refused_where_it_cannot_be_enforced(parser):
    function = {
        "name": "f",
        "parameters": {"properties": {"a": {"type": "string", "pattern": "a"}}},
    }
    assert strict_calls(parser, {"f": function}, ()) is None
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        strict_calls(parser, {"f": function | {"strict": True}}, ())
