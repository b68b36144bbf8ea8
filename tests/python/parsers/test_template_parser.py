"""Replies read by a response template, against transformers' parse_response."""

import json

import pytest
from support import TOKENIZERS, read_json

from graft import OptionError
from graft.parsers import Reply, ToolCall
from graft.parsers.detection import detect_formats
from graft.parsers.response_template import ResponseTemplate
from graft.parsers.template_parser import TemplateParser

EXPECTED = read_json(TOKENIZERS / "expected-replies.json")
TOOLS = EXPECTED.pop("tools")
del EXPECTED["harmony"]
TURN = "<|im_start|>assistant\n"


def parse(name, text, prompt=TURN, end="", tools=TOOLS):
    template = ResponseTemplate(EXPECTED[name]["template"] if isinstance(name, str) else name)
    replies = []
    for pieces in ([text], text):
        parser = TemplateParser(template, prompt, tools, lambda: end)
        replies.append(Reply.of([e for p in pieces for e in parser.push(p)] + parser.finish()))
    assert replies[0] == replies[1]
    return replies[0]


@pytest.mark.parametrize("name", EXPECTED)
def test_equals_transformers(name):
    assert EXPECTED[name]["cases"]
    for case in EXPECTED[name]["cases"]:
        reply = parse(name, case["reply"], case["prompt"], case["end"])
        calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in reply.tool_calls]
        assert calls == case["calls"]
        assert (reply.reasoning, reply.content) == (case["reasoning"], case["content"])


@pytest.mark.parametrize(
    ("name", "prompt"), [("qwen3_5_think", f"{TURN}<think>\n"), ("glm4_7", "<|assistant|><think>")]
)
def test_the_answer_is_streamed_as_it_comes(name, prompt):
    parser = TemplateParser(ResponseTemplate(EXPECTED[name]["template"]), prompt)
    assert Reply.of(parser.push("Hm.</think>It is dry")) == Reply("Hm.", "It is dry", [])


def test_only_the_continuation_of_a_message_is_returned():
    assert parse("qwen3_5_think", " dry.", f"{TURN}<think>a</think>It is") == Reply(
        None, " dry.", []
    )
    assert parse("qwen3_5_think", "dry.", "A <think> with no anchor") == Reply(None, "dry.", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "find", "arguments": {"city": "a'),
        ("qwen3", '<tool_call>{"name": "find", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": 1}</tool_call>'),
        ("qwen3", f"<tool_call>{'[' * 3000}</tool_call>"),
        ("qwen3_5_think", "<tool_call><function=find><parameter=city>a</parameter>"),
    ],
)
def test_a_malformed_or_cut_off_call_comes_back_as_text(name, text):
    assert parse(name, text) == Reply(None, text, [])


def test_calls_are_text_if_none_are_wanted():
    text = '<tool_call>{"name": "find"}</tool_call>'
    assert parse("qwen3", text).tool_calls == [ToolCall("find", "{}")]
    assert parse("qwen3", text, tools=None) == Reply(None, text, [])


def test_delimiters_of_no_width_do_not_loop():
    empty = {"open_pattern": "x*", "close_pattern": "y*", "repeats": True}
    template = {
        "start_anchor": "A",
        "fields": {"thinking": empty, "content": {"close_pattern": ""}},
    }
    assert parse(template, "abc") == Reply(None, "abc", [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "has version 2"),
        ({"start_anchor": None}, "needs fields, and a start_anchor"),
        ({"fields": {"score": {}}}, "has the field 'score'"),
        ({"fields": {"content": {}, "thinking": {}}}, "more than one field"),
        ({"fields": {"content": {"open": [""]}}}, "not empty in open"),
        ({"fields": {"content": {"close_pattern": "("}}}, "invalid close_pattern"),
        ({"fields": {"content": {"content": "json"}}}, "plain text in content"),
        ({"fields": {"tool_calls": {"content": "yaml"}}}, "unknown content parser"),
        ({"fields": {"content": {"join": 1}}}, "cannot have 1 as join"),
    ],
)
def test_an_unusable_template_is_warned_of_and_refused_only_by_name(changes, words, caplog):
    formats = detect_formats("<tool_call>", EXPECTED["qwen3"]["template"] | changes, ())
    assert (formats.template, formats.tool_parser) == (None, "hermes")
    assert words in caplog.text
    with pytest.raises(OptionError, match=words):
        formats.require_template("tool_call_parser", "tool_calls")
