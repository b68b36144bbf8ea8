"""Replies that are a series of messages. Harmony's expected values are openai-harmony's."""

import json

import pytest
from support import TOKENIZERS, read_json

from graft.parsers import TOOL_FORMATS, Reply, ToolCall
from graft.parsers.message_parser import MessageParser
from graft.parsers.reasoning_formats import MESSAGE_FORMATS

EXPECTED = read_json(TOKENIZERS / "expected-replies.json")
TURN = "<|start|>user<|message|>Hi<|end|><|start|>assistant"


def parse(text, prompt=TURN, name="openai", reads_calls=True):
    replies = []
    for pieces in ([text], text):
        calls = TOOL_FORMATS[name] if reads_calls else None
        parser = MessageParser(MESSAGE_FORMATS[name], calls, prompt, EXPECTED["tools"])
        replies.append(Reply.of([e for p in pieces for e in parser.push(p)] + parser.finish()))
    assert replies[0] == replies[1]
    return replies[0]


@pytest.mark.parametrize("case", EXPECTED["harmony"])
def test_equals_openai_harmony(case):
    # The library takes the content type of a final message for its recipient.
    messages = [(c, None if c == "final" else to, text) for c, to, text in case["messages"]]
    texts = [(channel == "analysis", text) for channel, to, text in messages if not to]
    reply = parse(case["reply"])
    assert (reply.reasoning or "") == "\n".join(text for is_thought, text in texts if is_thought)
    assert (reply.content or "") == "\n".join(text for is_thought, text in texts if not is_thought)
    calls = [(f"functions.{call.name}", json.loads(call.arguments)) for call in reply.tool_calls]
    assert calls == [(to, json.loads(text)) for _, to, text in messages if to]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>commentary to=find<|message|>{}", Reply(None, None, [ToolCall("find", "{}")])),
        ("<|channel|>analysis to=python<|message|>1+1<|call|>", Reply("1+1", None, [])),
        (' to=functions.find<|message|>{"city": "a', Reply(None, '{"city": "a', [])),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|chan", Reply("a", None, [])),
        ("today, with no header", Reply(None, "today, with no header", [])),
    ],
)
def test_unusual_harmony_replies(text, expected):
    assert parse(text) == expected


def test_a_call_is_text_if_none_is_wanted():
    assert parse(" to=functions.find<|message|>{}", reads_calls=False) == Reply(None, "{}", [])


def test_a_reply_continues_the_prompts_last_message():
    assert parse(" to=me", f"{TURN}<|channel|>final<|message|>Say") == Reply(None, " to=me", [])
    rest = "m.<|eom|><|start|>assistant to=user<|message|>No."
    assert parse(rest, f"{TURN} to=self<|message|>H", "muse_glimmer") == Reply("m.", "No.", [])


def test_only_the_recipient_self_is_reasoning():
    assert parse(" to=selfie<|message|>a", name="muse_glimmer") == Reply(None, "a", [])
