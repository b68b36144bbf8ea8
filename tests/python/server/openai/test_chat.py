import pytest

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
RENDERED = (
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nHello<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
GREEDY = {"model": "llama-r8", "temperature": 0, "max_tokens": 12}
ENDLESS = {"ignore_eos": True}


def test_chat_is_a_completion_of_the_rendered_prompt(server):
    extra = ENDLESS | {"return_token_ids": True, "prompt_logprobs": 0}
    reply = server.client.chat.completions.create(messages=MESSAGES, **GREEDY, extra_body=extra)
    plain = server.complete(prompt=RENDERED, add_special_tokens=False, **GREEDY, **extra)
    assert (reply.object, reply.model, reply.id[:9]) == ("chat.completion", "llama-r8", "chatcmpl-")
    assert reply.prompt_token_ids == plain["prompt_token_ids"]
    assert reply.prompt_logprobs == plain["prompt_logprobs"]
    message = reply.choices[0].message
    assert (message.role, message.content) == ("assistant", plain["text"])


def test_the_openai_client_streams_the_same_reply(server):
    arguments = GREEDY | {"temperature": 1, "seed": 3, "n": 2, "logprobs": True, "top_logprobs": 2}
    create = server.client.chat.completions.create
    whole = create(messages=MESSAGES, **arguments, extra_body=ENDLESS)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, closing = create(
        messages=MESSAGES, **arguments, extra_body=ENDLESS, stream=True, stream_options=options
    )
    assert (closing.choices, closing.usage.completion_tokens) == ([], 24)
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.choices[0].index == choice.index]
        opening, *pieces = [chunk.choices[0] for chunk in own]
        assert (opening.delta.role, opening.delta.content) == ("assistant", "")
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [e for piece in pieces for e in piece.logprobs.content] == choice.logprobs.content
        assert (pieces[-1].finish_reason, own[-1].usage.completion_tokens) == ("length", 12)


@pytest.mark.parametrize("count", [0, 1, 20])
def test_logprobs_list_the_chosen_token_first(server, count):
    body = {"messages": MESSAGES, "temperature": 2, "seed": 1, "max_tokens": 30} | ENDLESS
    body |= {"logprobs": True, "top_logprobs": count, "skip_special_tokens": False}
    choice = server.post("chat/completions", **body)["choices"][0]
    content = choice["logprobs"]["content"]
    for entry in content:
        top = entry.pop("top_logprobs")
        assert len(top) == count
        assert top[:1] == [entry][:count]
    data = bytes(byte for entry in content for byte in entry["bytes"])
    assert data.decode(errors="replace") == choice["message"]["content"]


def test_how_long_a_reply_may_be(server):
    def usage(**fields):
        return server.post("chat/completions", messages=MESSAGES, **ENDLESS, **fields)["usage"]

    assert usage(max_tokens=9, max_completion_tokens=3)["completion_tokens"] == 3
    assert usage(max_tokens=None)["total_tokens"] == 1024


def test_parts_and_unused_tools_change_nothing(server):
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    idle = {"tools": [{"type": "function"}], "tool_choice": "none", "user": "x", "unknown": 1}
    idle |= {"response_format": {"type": "text"}, "stop": None, "use_beam_search": False}
    plain = server.post("chat/completions", messages=MESSAGES, **GREEDY)
    assert (
        server.post("chat/completions", messages=parts, **GREEDY, **idle)["choices"]
        == plain["choices"]
    )


def test_continuing_the_final_message(server):
    messages = [*MESSAGES, {"role": "assistant", "content": "Well,"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    reply = server.post("chat/completions", messages=messages, **GREEDY, **fields)
    plain = server.complete(prompt=RENDERED + "Well,", add_special_tokens=False, **GREEDY)
    assert reply["choices"][0]["message"]["content"] == "Well," + plain["text"]
