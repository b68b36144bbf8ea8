"""/v1/responses. Every reply and event is checked against the openai client's types."""

import base64
import json

import openai
import pydantic
import pytest
from actor import CITY, call_text, named_events
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent
from support import FIXTURES, LLAMA, MODELS, Server

from graft.server.responses import history, store

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
ITEM = pydantic.TypeAdapter(ResponseItem)
WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": CITY}
NOW = {"type": "function", "name": "now"}
SHORT = {"input": "Hi", "max_output_tokens": 2}


def create(server, **fields):
    return Response.model_validate(server.post("responses", **fields))


def refusal(server, status=400, **fields):
    response = server.http.post("/v1/responses", json=SHORT | fields)
    assert response.status_code == status, response.text
    return response.json()["error"]


def summary(reply):
    """What the model wrote, without the ids."""
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in reply.output
    ]


def ask(server, actor, text, **fields):
    """The whole reply, once the same request has streamed the same items."""
    actor.will_say(text, text)
    fields = {"input": "Rain?", "seed": 1} | fields
    whole = create(server, **fields)
    raw = named_events(server.http.post("/v1/responses", json=fields | {"stream": True}))
    events = list(map(EVENT.validate_python, raw))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [events[0].type, events[-1].type] == ["response.created", f"response.{whole.status}"]
    last = events[-1].response
    assert summary(last) == summary(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == last.output
    for index, (item, (_, written)) in enumerate(zip(last.output, summary(last), strict=True)):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert {event.item_id for event in own[1:-1]} == {item.id}
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == written
    assert server.client.responses.retrieve(last.id).output == last.output
    return whole


def test_reasoning_text_and_calls_are_items_in_order(qwen_server, actor):
    text = f"<think>Hm.</think>I will look.\n{call_text('weather', city='Łódź')}{call_text('now')}"
    reply = ask(qwen_server, actor, text, tools=[WEATHER, NOW])
    *said, first, second = summary(reply)
    assert said == [("reasoning", "Hm."), ("message", "I will look.")]
    assert (first[0], json.loads(first[1]), second) == ("weather", {"city": "Łódź"}, ("now", "{}"))
    assert reply.output[2].call_id != reply.output[3].call_id
    encode = qwen_server.model.tokenizer.encode
    assert reply.usage.output_tokens == len(encode(text, False)) + 1
    assert reply.usage.output_tokens_details.reasoning_tokens == len(encode("Hm.", False))
    assert reply.usage.input_tokens == len(encode(actor.prompts[0], False))

    single = ask(qwen_server, actor, text, tools=[WEATHER, NOW], parallel_tool_calls=False)
    assert summary(single) == [*said, first]
    assert single.usage.input_tokens_details.cached_tokens > 0


def test_a_call_that_is_cut_off_is_only_text(qwen_server, actor):
    text = call_text("weather", city="a" * 100)
    reply = ask(qwen_server, actor, text, tools=[WEATHER], max_output_tokens=60)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in reply.output] == [("message", "incomplete")]
    assert text.startswith(reply.output_text)


def test_a_reply_with_no_text_has_no_items(qwen_server, actor):
    assert ask(qwen_server, actor, "").output == []


@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("required", '[{"name": "weather", "parameters": {"city": "Oslo"}}]'),
        ({"type": "function", "name": "weather"}, '{"city": "Oslo"}'),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [WEATHER]},
            call_text("weather", city="Oslo"),
        ),
    ],
)
def test_tool_choice(qwen_server, actor, choice, text):
    reply = ask(qwen_server, actor, text, tools=[WEATHER, NOW], tool_choice=choice)
    assert summary(reply) == [("weather", '{"city": "Oslo"}')]
    assert ('"now"' in actor.prompts[0]) == ("allowed_tools" not in str(choice))


def test_text_fits_its_schema(qwen_server):
    class Answer(pydantic.BaseModel):
        is_wet: bool

    reply = qwen_server.client.responses.parse(model="base", input="Rain?", text_format=Answer)
    assert isinstance(reply.output_parsed, Answer)
    assert Response.model_validate(reply.to_dict(warnings=False)).text.format.name == "Answer"


def test_the_prompt_is_that_of_the_same_chat(qwen_server, actor):
    arguments = '{"city": "Oslo"}'
    items = [
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "a", "output": "wet", "status": None},
    ]
    fields = {"instructions": "Be brief.", "tools": [WEATHER], "reasoning": {"effort": "none"}}
    reply = create(qwen_server, **SHORT | fields | {"input": items})
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "system", "content": "Be brief.\nUse tools."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "wet"},
    ]
    function = {key: WEATHER[key] for key in ("name", "description", "parameters")}
    tools = [{"type": "function", "function": function}]
    chat = {"messages": messages, "tools": tools, "reasoning_effort": "none", "max_tokens": 1}
    qwen_server.post("chat/completions", **chat)
    assert actor.prompts[0] == actor.prompts[1]
    count = qwen_server.client.responses.input_tokens.count(input=items, **fields)
    assert count.input_tokens == reply.usage.input_tokens

    listed = qwen_server.http.get(f"/v1/responses/{reply.id}/input_items?order=asc").json()["data"]
    assert [ITEM.validate_python(one).id for one in listed] == [one["id"] for one in listed]
    create(qwen_server, **SHORT | fields | {"input": listed})
    assert actor.prompts[-1] == actor.prompts[0]


def test_model_names_an_adapter_as_in_chat(qwen_server):
    def answers(model):
        common = {"model": model, "temperature": 0}
        reply = create(qwen_server, input="Hi", max_output_tokens=12, **common)
        messages = [{"role": "user", "content": "Hi"}]
        chat = qwen_server.post("chat/completions", messages=messages, max_tokens=12, **common)
        assert (reply.model, reply.output_text) == (model, chat["choices"][0]["message"]["content"])
        message = qwen_server.post("messages", messages=messages, max_tokens=12, **common)
        assert message["content"][0]["text"] == reply.output_text
        versions = {one.get("adapter_version") for one in (chat, reply.model_extra, message)}
        assert [bool(version) for version in versions] == [model != "base"]
        return reply.output_text

    assert answers("base") != answers("llama-r8")
    assert refusal(qwen_server, 404, model="absent")["param"] == "model"


def test_an_image_gives_the_answer_that_it_gives_in_chat():
    data = base64.b64encode((FIXTURES / "images/wide.png").read_bytes()).decode()
    url = f"data:image/png;base64,{data}"
    text = {"type": "text", "text": "What?"}
    source = {"type": "base64", "media_type": "image/png", "data": data}
    with Server(MODELS / "qwen3.5", "--reasoning-parser=none") as server:

        def post(route, key, *content, **fields):
            return server.post(route, temperature=0, **fields, **{key: [user(*content)]})

        def user(*content):
            return {"role": "user", "content": content}

        chat = post("chat/completions", "messages", text, {"image_url": url}, max_tokens=6)
        expected = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
        parts = [text | {"type": "input_text"}, {"type": "input_image", "image_url": url}]
        reply = Response.model_validate(post("responses", "input", *parts, max_output_tokens=6))
        assert (reply.output_text, reply.usage.input_tokens) == expected
        blocks = [text, {"type": "image", "source": source}]
        message = post("messages", "messages", *blocks, max_tokens=6)
        count = post("messages/count_tokens", "messages", *blocks)
        assert (message["content"][0]["text"], count["input_tokens"]) == expected

        later = create(server, **SHORT, previous_response_id=reply.id)
        assert later.usage.input_tokens > reply.usage.total_tokens
        broken = parts[1] | {"image_url": url[:60]}
        error = refusal(server, input=[user(parts[0], broken)])
        assert (error["param"], error["message"].split()[0]) == ("input", "input.0.content.1")


def test_a_stored_response_is_continued_listed_and_deleted(qwen_server, actor):
    responses = qwen_server.client.responses
    actor.will_say("One.", "Two.", "Three.", "Four.")
    first = create(qwen_server, input="First", instructions="Be brief.", metadata={"a": "b"})
    second = create(qwen_server, input="Second", previous_response_id=first.id)
    assert "Be brief." not in actor.prompts[1], "instructions are not carried over"
    assert responses.retrieve(first.id).to_dict() == first.to_dict()
    responses.delete(first.id)
    for call in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            call(first.id)
    error = refusal(qwen_server, 404, previous_response_id=first.id)
    assert error["param"] == "previous_response_id"

    third = create(qwen_server, input="Third", previous_response_id=second.id)
    said = ["First", "One.", "Second", "Two.", "Third"]
    assert sorted(said, key=actor.prompts[2].index) == said
    pages = responses.input_items.list(third.id, limit=2)
    assert (len(pages.data), [item.content[0].text for item in pages]) == (2, said[::-1])
    for query in ("input_items?limit=0", "input_items?after=a", "?stream=true"):
        path = f"/v1/responses/{third.id}/{query}".replace("/?", "?")
        assert qwen_server.http.get(path).status_code == 400

    reference = {"type": "item_reference", "id": third.output[0].id}
    items = [{"role": "user", "content": "A"}, reference, {"role": "user", "content": "B"}]
    unstored = create(qwen_server, input=items, store=False)
    assert "assistant\nThree.<|im_end|>" in actor.prompts[3]
    refusal(qwen_server, 404, previous_response_id=unstored.id)
    refusal(qwen_server, 404, input=[{"id": f"{reference['id']}0"}])
    assert "twice" in refusal(qwen_server, input=[reference, reference])["message"]


def test_an_incomplete_message_is_continued(qwen_server, actor):
    start = {"role": "assistant", "content": "It is", "status": "incomplete"}
    create(qwen_server, **SHORT | {"input": [{"role": "user", "content": "Rain?"}, start]})
    assert actor.prompts[0].endswith("It is")


def test_the_store_keeps_within_its_limits(monkeypatch):
    def add(size=0):
        return create(server, **SHORT, metadata={"padding": "a" * size})

    def kept(*replies):
        return [server.http.get(f"/v1/responses/{one.id}").is_success for one in replies]

    with Server(LLAMA, "--response-store-bytes", "25k") as server:
        first, second = add(10_000), add(10_000)
        assert kept(second, first) == [True, True]
        third, huge = add(10_000), add(25_000)
        assert kept(first, second, third, huge) == [True, False, True, False]
        assert (third.store, huge.store) == (True, False)
        monkeypatch.setattr(store, "MAX_RESPONSES", 2)
        assert kept(first, third, add()) == [False, True, True]
        monkeypatch.setattr(history, "MAX_BODY_BYTES", 10_000)
        assert "new one" in refusal(server, previous_response_id=third.id)["message"]


def test_a_client_cannot_choose_the_id_of_a_response(qwen_server):
    assert len({create(qwen_server, **SHORT, request_id="mine").id for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools.1 has the type 'web_search'"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "'mcp'"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "'custom'"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"tool_choice": {"type": "function", "name": "absent"}, "tools": [NOW]}, "'absent'"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "'web_search_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]},
            "file_id",
        ),
        ({"input": [{"role": "tool", "content": "a"}]}, "input.0.message.role"),
        ({"input": []}, "input is empty"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "a"}}, "prompt"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "n: "),
        ({"response_format": {"type": "json_object"}}, "not a field of this API"),
        ({"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"metadata": dict.fromkeys(map(str, range(17)), "a")}, "at most 16"),
        ({"truncation": "auto", "input": "a b " * 4096}, "maximum context length"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(qwen_server, fields, words):
    error = refusal(qwen_server, **fields)
    assert error["param"] == next(iter(fields))
    assert words in error["message"]


def test_a_schema_that_cannot_be_used_is_refused(qwen_server):
    form = {"type": "json_schema", "name": "a", "schema": {"not": {"type": "string"}}}
    error = refusal(qwen_server, text={"format": form})
    assert (error["param"], error["message"].split()[0]) == ("text.format", "text.format")
    body = json.dumps(SHORT | {"tools": [NOW | {"parameters": {"maximum": 1.5}}]})
    headers = {"content-type": "application/json"}
    huge = body.replace("1.5", "1e999")
    assert qwen_server.http.post("/v1/responses", content=huge, headers=headers).status_code == 400


def test_hints_are_accepted(qwen_server):
    hints = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "medium"},
        "truncation": "auto",
        **dict.fromkeys(("prompt_cache_key", "user", "safety_identifier"), "a"),
    }
    assert create(qwen_server, **SHORT, **hints).reasoning.effort == "low"
