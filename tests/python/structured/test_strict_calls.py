"""Whatever the grammar of strict calls lets through, the family's parser must read as valid."""

import json
import random

import jsonschema
import pytest

from graft import InvalidRequestError
from graft.parsers import TOOL_FORMATS, Reply, ReplyParser, ToolCall
from graft.structured.calls import calls_or_answer, strict_calls
from graft.structured.compiler import compile_constraint
from graft.structured.params import StructuredOutputsParams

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
    ("glm47", "<tool_call>f<arg_key>city</arg_key><arg_value>a</arg_value>"),
]


@pytest.mark.parametrize("has_answer", [False, True])
@pytest.mark.parametrize(("parser", "start"), STARTS)
def test_any_way_through_the_grammar_is_a_valid_call(llm, parser, start, has_answer):
    tokenizer, rng = llm.get_tokenizer(), random.Random(1)
    constraint = strict_calls(parser, {"f": FUNCTION}, ()).constraint
    if has_answer:
        answer = StructuredOutputsParams(json={"type": "array"})
        constraint = calls_or_answer(parser, {"f": FUNCTION}, (), answer).constraint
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


@pytest.mark.parametrize("parser", ["qwen3_coder", "pythonic", "gemma4", "glm45", "lfm2", "olmo3"])
def test_strict_is_refused_where_it_cannot_be_enforced(parser):
    function = {
        "name": "f",
        "parameters": {"properties": {"a": {"type": "string", "pattern": "a"}}},
    }
    assert strict_calls(parser, {"f": function}, ()) is None
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        strict_calls(parser, {"f": function | {"strict": True}}, ())


CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>',
    "llama3_json": '{"name": "f", "parameters": {"a": "x"}}',
    "mistral": '[TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}}]',
    "qwen3_coder": "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>",
    "pythonic": '[f(a="x")]',
    "gemma4": '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>',
    "glm45": "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
    "granite": '<|tool_call|>[{"name": "f", "arguments": {"a": "x"}}]',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12"
    '<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|><|tool_calls_section_end|>',
    "lfm2": '<|tool_call_start|>[f(a="x")]<|tool_call_end|>',
    "nemotron_json": '<TOOLCALL>[{"name": "f", "arguments": {"a": "x"}}]</TOOLCALL>',
    "olmo3": '<function_calls>f(a="x")</function_calls>',
    "phi4_mini_json": 'functools[{"name": "f", "arguments": {"a": "x"}}]',
}
ANSWERS = [
    '{"name": "Ada"}',
    '{\n  "note": "<function=f></function>"\n}',
    '{"type": "function"}',
    '["f"]',
]


@pytest.mark.parametrize("parser", CALLS)
def test_beside_a_schema_a_reply_is_calls_or_an_answer(llm, parser):
    tokenizer, function = llm.get_tokenizer(), {"name": "f"}
    schema = {"type": ["object", "array"], "additionalProperties": {"type": "string"}}
    either = calls_or_answer(parser, {"f": function}, (), StructuredOutputsParams(json=schema))
    first = compile_constraint(either.constraint, tokenizer, 384, [383]).result()

    def read(text):
        matcher = first.deep_copy()
        if not (matcher.consume_tokens(tokenizer.encode(text, False)) and matcher.is_accepting()):
            return None
        reader = ReplyParser(
            None, TOOL_FORMATS[parser].only_at_start(), "", [{"function": function}]
        )
        return Reply.of(reader.push(text) + reader.finish())

    call = ToolCall("f", '{"a": "x"}')
    assert read(CALLS[parser]) == Reply(None, None, [call])
    assert read(f"{CALLS[parser]}\n{CALLS[parser]}") == Reply(None, None, [call, call])
    for answer in ANSWERS:
        assert read(answer) == Reply(None, answer, [])
    for text in ("Sure", '{"name": 1}', CALLS[parser] + "Done"):
        assert read(text) is None
