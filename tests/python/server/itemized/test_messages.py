"""/v1/messages. Every reply, event and error is checked against the anthropic client's types."""

import json

import anthropic
import pydantic
import pytest
from actor import CITY, call_text, named_events
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from support import LLAMA, Server, edited_copy, published_template

from graft.server.itemized import exchange

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
WEATHER = {"name": "weather", "description": "Today's.", "input_schema": CITY}
RAIN = {"role": "user", "content": "Rain?"}
SHORT = {"messages": [RAIN], "max_tokens": 2}


def create(server, **fields):
    return Message.model_validate(server.post("messages", **SHORT | fields))


def stream(server, **fields):
    return named_events(server.http.post("/v1/messages", json=SHORT | fields | {"stream": True}))


def error_of(response, status):
    assert response.status_code == status, response.text
    return ErrorResponse.model_validate(response.json()).error


def ask(server, actor, text, **fields):
    """The whole reply, once the client has built the same from a stream of valid events."""
    actor.will_say(text, text)
    fields = {"model": "base", "max_tokens": 500, "messages": [RAIN]} | fields
    whole = create(server, **fields, seed=1)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    with client, client.messages.stream(**fields, extra_body={"seed": 1}) as events:
        for event in events:
            if event.type.startswith(("message_", "content_block_")):
                EVENT.validate_python(event.to_dict(warnings=False))
        built = events.get_final_message()

    def comparable(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert comparable(built) == comparable(whole)
    return whole


def test_thinking_text_and_tool_use_are_blocks_in_order(qwen_server, actor):
    text = f"<think>Hm.</think>I will look.\n{call_text('weather', city='Łódź') * 2}"
    reply = ask(qwen_server, actor, text, tools=[WEATHER])
    thinking, said, first, second = reply.content
    assert (thinking.thinking, said.text) == ("Hm.", "I will look.")
    assert (first.name, first.input, reply.stop_reason) == ("weather", {"city": "Łódź"}, "tool_use")
    assert thinking.signature
    assert first.id != second.id
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(qwen_server, actor, text, tools=[WEATHER], tool_choice=choice).content) == 3


def test_the_order_of_events_with_pings_while_a_call_is_held(qwen_server, actor, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0)
    actor.will_say(call_text("weather", city="Oslo"))
    events = stream(qwen_server, tools=[WEATHER], max_tokens=500)
    kinds = [event["type"] for event in events]
    assert "ping" in kinds
    assert [kind for kind in kinds if kind != "ping"] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize(
    ("choice", "text", "kind"),
    [
        ({"type": "any"}, '[{"name": "weather", "parameters": {"city": "Oslo"}}]', "tool_use"),
        ({"type": "tool", "name": "weather"}, '{"city": "Oslo"}', "tool_use"),
        ({"type": "none"}, call_text("weather", city="Oslo"), "text"),
        ({"type": "auto"}, '<tool_call>\n{"name": "weather", "arguments": {"city" 1}}', "text"),
    ],
)
def test_tool_choice_and_a_malformed_call(qwen_server, actor, choice, text, kind):
    reply = ask(qwen_server, actor, text, tools=[WEATHER], tool_choice=choice)
    assert [block.type for block in reply.content] == [kind]
    assert reply.stop_reason == ("tool_use" if kind == "tool_use" else "end_turn")


def test_a_number_beyond_a_float_stays_text(qwen_server, actor):
    actor.will_say(call_text("weather", a=1.5, b=2, c=0.25).replace("1.5", "1e999"))
    (call,) = create(qwen_server, tools=[WEATHER], max_tokens=500).content
    assert json.dumps(call.input) == '{"a": "1e999", "b": 2, "c": 0.25}'


def test_stop_reasons(qwen_server, server, actor):
    stopped = ask(qwen_server, actor, "One. Two.", stop_sequences=["no", " Tw"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " Tw")
    assert stopped.content[0].text == "One."
    assert ask(qwen_server, actor, "One. Two.", max_tokens=3).stop_reason == "max_tokens"

    long = {"messages": [{"role": "user", "content": "a" * 950}], "ignore_eos": True}
    full = create(server, **long, max_tokens=32000)
    assert full.stop_reason == "model_context_window_exceeded"
    usage = full.usage
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == 1024


def test_a_prompt_beyond_the_context_is_counted_and_refused(server):
    body = SHORT | {"messages": [{"role": "user", "content": "a" * 2000}]}
    count = server.post("messages/count_tokens", **body)["input_tokens"]
    assert count == server.http.post("/tokenize", json=body).json()["count"] > 1024
    error = error_of(server.http.post("/v1/messages", json=body), 400)
    assert error.message.startswith("prompt is too long")


def test_thinking_is_switched_and_has_a_budget(qwen_server, server, actor):
    create(qwen_server, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert actor.prompts[0].endswith("<think>\n\n</think>\n\n")
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = ask(qwen_server, actor, f"<think>{'a' * 50}", thinking=thinking, max_tokens=40)
    assert 0 < len(reply.content[0].thinking) <= 5
    assert create(server, thinking=thinking).usage.output_tokens, "this model does not reason"


def test_output_fits_its_schema(qwen_server):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    config = {"format": {"type": "json_schema", "schema": schema}}
    reply = create(qwen_server, output_config=config, max_tokens=500)
    assert json.loads(reply.content[0].text) == {"a": 1}


def test_the_prompt_is_that_of_the_same_chat(qwen_server, actor):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "any"}
    document = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Dry."}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No city", "is_error": True}
    messages = [
        {"role": "user", "content": [document]},
        RAIN,
        {"role": "assistant", "content": [thinking, {"type": "redacted_thinking"}, call]},
        {"role": "user", "content": [{"type": "text", "text": "Go on."}, result]},
        {"role": "assistant", "content": "It is"},
    ]
    create(qwen_server, system="Be brief.", messages=messages, tools=[WEATHER])
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Log\nDry.\nRain?"},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "Error:\nNo city"},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "It is"},
    ]
    tool = {"name": "weather", "description": "Today's.", "parameters": CITY}
    fields = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 1}
    fields |= {"tools": [{"type": "function", "function": tool}]}
    qwen_server.post("chat/completions", messages=chat, **fields)
    assert actor.prompts[0] == actor.prompts[1]


def test_what_a_coding_agent_sends(qwen_server, actor):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def send(stamp):
        actor.will_say("Dry.")
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}
        body = {
            "system": [billing, {"type": "text", "text": "You write code.", **cached}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Rain?", **cached}]},
                {"role": "system", "content": "The date has changed."},
            ],
            "tools": [WEATHER | cached | {"eager_input_streaming": True}],
            "max_tokens": 32000,
            "metadata": {"user_id": stamp},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "xhigh"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
        reply = qwen_server.http.post("/v1/messages?beta=true", json=body, headers=headers)
        return Message.model_validate(reply.json()).usage

    first, second = send("one"), send("two")
    assert actor.prompts[0] == actor.prompts[1]
    assert "<|im_start|>system\nThe date has changed." in actor.prompts[0]
    num_input = first.input_tokens + first.cache_read_input_tokens
    assert second.input_tokens + second.cache_read_input_tokens == num_input
    assert second.input_tokens <= 16


def test_a_later_system_message_joins_its_neighbour_if_the_template_refuses_it(actor, tmp_path):
    files = {"chat_template.jinja": published_template("gemma3")}
    with Server(edited_copy(LLAMA, tmp_path, files)) as server:
        create(server, messages=[RAIN, {"role": "system", "content": "Be brief."}])
    assert "<start_of_turn>user\nRain?\nBe brief.<end_of_turn>" in actor.prompts[0]


def user(**block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"messages": []}, "messages is empty"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"tool_choice": {"type": "tool", "name": "absent"}, "tools": [WEATHER]}, "'absent'"),
        ({"mcp_servers": [{"url": "a"}]}, "mcp_servers"),
        ({"container": "a"}, "container"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"stop_sequences": ["a"] * 257}, "stop_sequences"),
        (user(type="server_tool_use"), "'server_tool_use'"),
        (user(type="document", source={"type": "base64", "data": "a"}), "'base64'"),
        (user(type="image", source={"type": "file", "file_id": "a"}), "'file'"),
        (
            user(type="image", source={"type": "url", "url": "a"}),
            "messages.0.content.0 is an image",
        ),
        (user(type="tool_use", id="a", name="a", input={}), "cannot hold"),
        (user(type="text"), "messages.0.content.0.text.text: Field required"),
    ],
)
def test_a_bad_request_is_refused_by_name(qwen_server, fields, words):
    error = error_of(qwen_server.http.post("/v1/messages", json=SHORT | fields), 400)
    assert error.type == "invalid_request_error"
    assert words in error.message


def test_every_failure_has_anthropics_shape(server):
    absent = server.http.post("/v1/messages", json=SHORT | {"model": "absent"})
    assert error_of(absent, 404).type == "not_found_error"
    assert "run-batch" in error_of(server.http.post("/v1/messages/batches"), 404).message
    error_of(server.http.get("/v1/messages"), 405)
    assert "Content-Type" in error_of(server.http.post("/v1/messages/count_tokens"), 400).message
