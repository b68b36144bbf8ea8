import openai
import pytest
from support import (
    ADAPTERS,
    FIXTURES,
    LLAMA,
    Server,
    open_request,
    read_json,
    scrape,
    wait_until,
    wait_until_idle,
)

CASES = read_json(FIXTURES / "searches.json")["cases"]
BEAMS = {"use_beam_search": True, "n": 3, "max_tokens": 6, "return_token_ids": True}
MESSAGES = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module")
def exact():
    flags = ["--dtype", "float32", "--override-generation-config", '{"repetition_penalty": 2}']
    flags += ["--tool-call-parser", "hermes"]
    with Server(LLAMA, *flags, "--lora-modules", f"llama-r8={ADAPTERS / 'llama-r8'}") as server:
        yield server


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['adapter']}-{CASES.index(case)}")
def test_the_choices_are_the_best_sequences_under_transformers(exact, case):
    params = dict(case["params"])
    fields = BEAMS | {"n": params.pop("beam_width"), "prompt": case["prompt"], "temperature": 0}
    reply = exact.post("completions", **fields | params, model=case["adapter"], logprobs=20)
    for choice, wanted in zip(reply["choices"], case["sequences"], strict=True):
        assert choice["token_ids"] == wanted["tokens"]
        total = sum(choice["logprobs"]["token_logprobs"])
        assert total == pytest.approx(wanted["logprob"], abs=1e-3)
        assert choice["finish_reason"] == "stop" or len(wanted["tokens"]) == params["max_tokens"]
    assert reply["usage"]["completion_tokens"] == sum(len(x["tokens"]) for x in case["sequences"])


def test_chat_a_stream_and_a_list_of_prompts_give_the_same_beams(server):
    before = scrape(server)("vllm:generation_tokens_total")
    chat = server.post("chat/completions", messages=MESSAGES, **BEAMS)
    counted = scrape(server)("vllm:generation_tokens_total") - before
    assert counted == chat["usage"]["completion_tokens"]
    wanted = [(one["token_ids"], one["message"]["content"]) for one in chat["choices"]]
    assert len({tuple(ids) for ids, _ in wanted}) == 3

    both = server.post("completions", prompt=[[5, 6], chat["prompt_token_ids"]], **BEAMS)
    assert [(one["token_ids"], one["text"]) for one in both["choices"][3:]] == wanted
    events = server.stream("completions", prompt=chat["prompt_token_ids"], **BEAMS)
    assert [(x["choices"][0]["token_ids"], x["choices"][0]["text"]) for x in events] == wanted


def test_a_search_ends_with_the_context_or_once_it_is_settled():
    with Server(LLAMA, "--max-model-len", "40") as server:
        fields = BEAMS | {"messages": MESSAGES, "max_tokens": None}
        reply = server.post("chat/completions", **fields, ignore_eos=True)
        room = 40 - reply["usage"]["prompt_tokens"]
        assert [len(one["token_ids"]) for one in reply["choices"]] == [room] * 3
        before = server.engine.stats().num_steps
        server.post("chat/completions", **fields, stop_token_ids=list(range(0, 384, 2)))
        assert server.engine.stats().num_steps - before < room


def test_a_search_is_dropped_when_its_client_leaves(server):
    fields = BEAMS | {"prompt": ["a"] * 16, "n": 64, "max_tokens": 1000, "ignore_eos": True}
    before = server.engine.stats().num_steps
    with open_request(server.address, **fields):
        wait_until(lambda: server.engine.stats().num_steps > before + 2)
    wait_until(lambda: server.http.get("/load").json()["server_load"] == 0)
    wait_until_idle(server.engine)
    assert server.complete(prompt="a", max_tokens=1)["finish_reason"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 65}, "n"),
        ({"length_penalty": 1e9}, "length_penalty"),
        ({"stop": "a"}, "stop"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"guided_regex": "a+"}, "structured_outputs"),
        ({"allowed_token_ids": list(range(129))}, "allowed_token_ids"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
            "use_beam_search",
        ),
    ],
)
def test_what_a_search_cannot_honour_is_refused(exact, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        exact.client.chat.completions.create(
            model="base", messages=MESSAGES, extra_body=BEAMS | fields
        )
    assert raised.value.param == param
