import codecs
import json
import random

import openai
import pytest

from graft.server.openai.protocol import ChatRequest, CompletionRequest
from graft.server.transport.body import MAX_BODY_BYTES

JSON = {"content-type": "application/json"}
USER = {"role": "user", "content": "a"}
VALID = {"completions": {"prompt": "a"}, "chat/completions": {"messages": [USER]}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    assert len(error["message"]) < 600
    return error


def send(server, route, fields):
    return server.http.post(f"/v1/{route}", json=VALID[route] | fields)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[1]",
        b"{}",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "seed": ' + b"9" * 100_000 + b"}",
        b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"prompt": [1, "a"]}',
        b'{"prompt": [true]}',
        b'{"prompt": "a", "max_tokens": 1.5}',
        b'{"prompt": "a", "stop": 5}',
        '{"prompt": "a"}'.encode("utf-16"),
    ],
    ids=lambda body: ascii(body[:36]),
)
def test_a_malformed_body(server, body):
    response = server.http.post("/v1/completions", content=body, headers=JSON)
    assert error_of(response)["type"] == "Bad Request"


def test_a_byte_order_mark_is_skipped(server):
    body = codecs.BOM_UTF8 + b'{"prompt": "a"}'
    assert server.http.post("/v1/completions", content=body, headers=JSON).status_code == 200


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 2**31},
        {"temperature": 2.5},
        {"top_k": 10**30},
        {"seed": -(10**30)},
        {"n": 10**6},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1, "stream": True},
        {"stream_options": {"include_usage": True}},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": [384], "stream": True},
        {"allowed_token_ids": [383], "min_tokens": 1},
        {"logit_bias": {"384": 1}},
        {"logit_bias": {"1": "much"}},
        {"truncate_prompt_tokens": 0},
        {"response_format": {"type": "json_schema"}},
        {"guided_json": {"not": {}}, "stream": True},
        {"guided_choice": ["7"], "allowed_token_ids": [1]},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {}},
        {"thinking_token_budget": 1},
        {"logprob_token_ids": [1]},
        {"bad_words": [""]},
        {"priority": 2**63},
    ],
    ids=str,
)
def test_a_bad_or_unsupported_field_is_named(server, route, fields):
    error, name = error_of(send(server, route, fields)), next(iter(fields))
    assert (error["type"], error["param"]) == ("BadRequestError", name)
    assert name in error["message"]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("completions", {"prompt": []}, "empty"),
        ("completions", {"prompt": [[]]}, "empty"),
        ("completions", {"prompt": [-1]}, "out of the vocabulary"),
        ("completions", {"prompt": [2**70]}, "out of the vocabulary"),
        ("completions", {"prompt": ["a"] * 5, "n": 1000}, "at most 4096"),
        ("completions", {"prompt": [1] * 1000, "max_tokens": 25}, "maximum context length"),
        ("completions", {"prompt": "\n" * 200_000}, "maximum context length"),
        ("completions", {"suffix": "a"}, "suffix"),
        ("chat/completions", {"messages": []}, "at least one"),
        ("chat/completions", {"messages": [{"content": "a"}]}, "messages[0] must be"),
        ("chat/completions", {"messages": [{"role": "user", "text": "a"}]}, "messages[0].content"),
        ("chat/completions", {"messages": [USER | {"content": 5}]}, "messages[0].content"),
        ("chat/completions", {"messages": [USER | {"content": [IMAGE]}]}, "image_url"),
        ("completions", {"prompt": "a" * 2**23, "truncate_prompt_tokens": 1}, "at most"),
        ("completions", {"guided_regex": "a", "guided_choice": ["a"]}, "exactly one"),
        ("completions", {"structured_outputs": {"regexp": "a"}}, "structured_outputs"),
        ("chat/completions", {"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools[0] must be"),
        ("chat/completions", {"tools": [TOOL]}, "--enable-auto-tool-choice"),
        ("chat/completions", {"tools": [TOOL], "tool_choice": "required"}, "--tool-call-parser"),
        ("chat/completions", {"tools": [TOOL], "tool_choice": "any"}, "must be"),
        ("chat/completions", {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "'g'"),
        ("chat/completions", {"tool_choice": "required"}, "needs tools"),
        ("chat/completions", {"top_logprobs": 2}, "needs logprobs"),
        ("chat/completions", {"continue_final_message": True}, "add_generation_prompt"),
        ("chat/completions", {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_that_cannot_be_served(server, route, fields, words):
    assert words in error_of(send(server, route, fields))["message"]


def test_other_statuses(server):
    with pytest.raises(openai.NotFoundError) as raised:
        server.client.completions.create(model="nobody", prompt="a")
    assert (raised.value.type, raised.value.param) == ("NotFoundError", "model")
    error_of(server.http.get("/v1/nothing"), 404)
    error_of(server.http.get("/v1/completions"), 405)
    error_of(server.http.post("/v1/completions", data={"prompt": "a"}), 400)
    huge = b" " * (MAX_BODY_BYTES + 1)
    error_of(server.http.post("/v1/completions", content=huge, headers=JSON), 413)


def test_no_value_in_any_field_gives_a_server_error(server):
    scalars = [None, True, 0, -1, 1, 2, 2**31, 2**64, 1e-320, 1e308, "", "a", "nan", "\0", "²"]
    values = [*scalars, [], {}, [[]], [{}], *([v] for v in scalars), *({"1": v} for v in scalars)]
    values += [[{"role": "user", key: v}] for v in values for key in ("content", "tool_calls")]
    schemas = {"completions": CompletionRequest, "chat/completions": ChatRequest}
    probe = {"prompt": "a", "temperature": 0, "logprobs": 1}
    before, rng = server.complete(**probe), random.Random(5)
    for route, schema in schemas.items():
        for name in schema.model_fields:
            for value in values if name == "messages" else rng.sample(values[:49], 7):
                body = json.dumps(VALID[route] | {"max_tokens": 2, name: value})
                response = server.http.post(f"/v1/{route}", content=body, headers=JSON)
                assert response.status_code in (200, 400, 404), body
    assert server.complete(**probe) == before


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/load_lora_adapter", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ("/v1/embed", "Use /v1/embeddings"),
        ("/v1/audio/transcriptions", "no audio"),
        ("/chat/completions", "Did you mean /v1/chat/completions"),
        ("/v1/v1/models", "Did you mean /v1/models"),
        ("/x", "/health"),
    ],
)
def test_a_missing_route_says_what_is_missing(server, path, words):
    assert words in error_of(server.http.post(path, json={}), 404)["message"]
