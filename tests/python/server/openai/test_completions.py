import itertools
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LLAMA, Server, edited_copy, reference_cases

from graft.structured import trial

CASES = reference_cases("llama")
PROMPT = CASES[0]["prompt"]
FIXED = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def joined(events, index=0):
    """A choice's chunks, put together as an unstreamed choice."""
    pieces = [c for event in events for c in event["choices"] if c["index"] == index]
    assert [piece["finish_reason"] for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    whole = pieces[0] | pieces[-1] | {"text": "".join(piece["text"] for piece in pieces)}
    whole["token_ids"] = [token for piece in pieces for token in piece["token_ids"]]
    if whole["logprobs"]:
        whole["logprobs"] = {
            key: [item for piece in pieces for item in piece["logprobs"][key]]
            for key in whole["logprobs"]
        }
    return whole | {"routed_experts": None, "weight_versions": None}


def test_the_openai_client_gets_each_adapters_answer(server):
    served = {model.id for model in server.client.models.list()}
    cases = [case for case in CASES if (case["adapter"] or "base") in served]
    assert len(cases) >= 4
    for case in cases:
        name, size = case["adapter"] or "base", len(case["prompt"])
        reply = server.client.completions.create(
            model=name, prompt=case["prompt"], temperature=0, max_tokens=8, logprobs=1
        )
        choice = reply.choices[0]
        assert (reply.model, reply.object, reply.id[:5]) == (name, "text_completion", "cmpl-")
        assert choice.text == server.model.tokenizer.decode(case["greedy"], True)
        assert choice.logprobs.token_logprobs == pytest.approx(case["greedy_logprobs"], abs=0.1)
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (size, size + 8)


def test_a_stream_joins_up_to_the_unstreamed_reply(server):
    rng = random.Random(4)
    for seed in range(40):
        body = FIXED | {
            "prompt": [rng.choices(range(370), k=5) for _ in range(2)],
            "temperature": 1.5,
            "seed": seed,
            "n": 2,
            "max_tokens": rng.randint(1, 40),
            "stop": rng.sample(["e", "th", "a", " ", "\ufffd\ufffd", "in"], rng.randint(0, 2)),
            "include_stop_str_in_output": rng.random() < 0.5,
            "echo": rng.random() < 0.5,
            "logprobs": rng.choice([None, 0, 3]),
        }
        whole = server.post("completions", **body)
        events = server.stream("completions", **body, stream_options={"include_usage": True})
        assert [joined(events, index) for index in range(4)] == whole["choices"]
        assert events[-1]["choices"] == []
        assert events[-1]["usage"] == whole["usage"]


def test_choices_are_numbered_by_prompt_then_sample(server):
    body = FIXED | {"temperature": 1, "seed": 5, "n": 2}
    both = server.post("completions", **body | {"prompt": ["one", "two"]})["choices"]
    second = server.post("completions", **body | {"prompt": "two"})["choices"]
    assert [choice["index"] for choice in both] == [0, 1, 2, 3]
    assert [c["token_ids"] for c in both[2:]] == [c["token_ids"] for c in second]
    assert second[0]["token_ids"] != second[1]["token_ids"]


@pytest.fixture(scope="module")
def spelling(server):
    """A request whose every token is one letter, and its text."""
    letters = [server.model.tokenizer.encode(letter, False)[0] for letter in "abcdefghijklmnop"]
    body = FIXED | {"allowed_token_ids": letters, "temperature": 2, "seed": 0, "max_tokens": 200}
    return body, server.complete(**body)["text"]


def test_a_stop_string_cuts_text_ids_logprobs_and_usage(server, spelling):
    body, text = spelling
    stop = text[10:13]
    end = text.index(stop) + 3
    reply = server.post("completions", **body, stop=stop, logprobs=0)
    choice = reply["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (text[: end - 3], "stop")
    assert choice["stop_reason"] == stop
    assert len(choice["token_ids"]) == len(choice["logprobs"]["tokens"]) == end
    assert reply["usage"]["completion_tokens"] == end
    assert server.complete(**body, stop=stop, include_stop_str_in_output=True)["text"] == text[:end]
    assert len(server.complete(**body, stop=stop, min_tokens=end)["token_ids"]) > end


def test_a_mere_prefix_of_a_stop_string_is_sent(server, spelling):
    body, text = spelling
    choice = joined(server.stream("completions", **body, stop=text[-2:] + "!"))
    assert (choice["text"], choice["finish_reason"]) == (text, "length")


def test_a_stop_token_is_counted_but_not_shown(server, spelling):
    body, text = spelling
    (token,) = server.model.tokenizer.encode(text[5], False)
    choice = server.complete(**body, stop_token_ids=[token])
    assert (choice["text"], choice["stop_reason"]) == (text.partition(text[5])[0], token)
    assert choice["token_ids"][-1] == token


def test_a_character_of_four_tokens_is_sent_whole_or_replaced(server):
    def texts(**fields):
        events = server.stream("completions", **FIXED | {"guided_choice": ["🦜"]} | fields)
        return [choice["text"] for event in events for choice in event["choices"] if choice["text"]]

    assert texts(max_tokens=4) == ["🦜"]
    assert texts(max_tokens=3) == ["\ufffd"]


def test_bad_words_are_never_completed(server, spelling):
    body, text = spelling
    tokenizer = server.model.tokenizer
    pairs = (text[i : i + 2] for i in range(5, 100))
    word = next(pair for pair in pairs if len(tokenizer.encode(pair, False)) == 2)
    without = server.complete(**body, bad_words=[word])["text"]
    assert word not in without
    assert without.startswith(text[: text.index(word[0]) + 1])
    (spaced,) = tokenizer.encode(" the", False)
    eager = FIXED | {"logit_bias": {spaced: 100}}
    assert spaced in server.complete(**eager)["token_ids"]
    assert spaced not in server.complete(**eager, bad_words=["the"])["token_ids"]


def test_a_reply_that_repeats_itself_is_ended(server):
    detection = {"max_pattern_size": 2, "min_count": 3}
    choice = server.complete(**FIXED, allowed_token_ids=[64], repetition_detection=detection)
    assert (choice["text"], choice["finish_reason"]) == ("aaa", "repetition")


def test_chosen_logprobs_and_scores_are_those_of_the_whole_distribution(server):
    body = FIXED | {"max_tokens": 1, "return_tokens_as_token_ids": True}
    top = server.complete(**body, logprobs=20)["logprobs"]["top_logprobs"][0]
    best, *_, first, second = top
    labels = [int(name.removeprefix("token_id:")) for name in (first, second)]
    chosen = server.complete(**body, logprobs=1, logprob_token_ids=labels)["logprobs"]
    assert chosen["top_logprobs"] == [{name: top[name] for name in (best, first, second)}]

    def scores(**fields):
        fields = {"query": PROMPT[:2], "items": [PROMPT[2:]], "label_token_ids": labels} | fields
        return [
            one["score"]
            for one in server.http.post("/generative_scoring", json=fields).json()["data"]
        ]

    p, q = math.exp(top[first]), math.exp(top[second])
    assert scores() == [pytest.approx(p / (p + q))]
    assert scores(apply_softmax=False) == [p]
    assert scores(query=PROMPT[2:], items=[PROMPT[:2]] * 2, item_first=True) == scores() * 2
    assert scores(model="llama-r8") != scores()


def test_a_grammar_that_is_compiling_holds_up_no_other_request(server, monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        trial,
        "compile_in_subprocess",
        lambda text, *_: started.set() or (release.wait(60) and text),
    )
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.complete, prompt="a", guided_regex="slow")
        assert started.wait(60)
        assert server.complete(**FIXED, max_tokens=2)["token_ids"] == CASES[0]["greedy"][:2]
        assert not slow.done()
        release.set()
        assert slow.result()["text"] == "slow"


def test_echo_scores_a_prompt_as_lm_eval_reads_it(server):
    choice = server.complete(**FIXED, echo=True, max_tokens=1, logprobs=1)
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(server.model.tokenizer.decode(PROMPT))
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:-1] == pytest.approx(CASES[0]["prompt_logprobs"], abs=0.1)
    assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())
    assert logprobs["text_offset"] == [0, *itertools.accumulate(map(len, logprobs["tokens"][:-1]))]

    only = server.complete(prompt="Some text", echo=True, max_tokens=0, logprobs=0)
    assert (only["text"], only["finish_reason"]) == ("Some text", "length")
    assert len(only["logprobs"]["tokens"]) == len(server.model.tokenizer.encode("Some text"))


def test_prompt_logprobs_hold_the_real_token_and_the_best(server):
    first, *positions = server.complete(**FIXED, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    for token, position in zip(PROMPT[1:], positions, strict=True):
        real = position[str(token)]
        assert {entry["rank"] for entry in position.values()} == {1, 2, real["rank"]}
        assert real["decoded_token"] == server.model.tokenizer.decode([token])


def test_neither_more_logprobs_nor_filters_change_a_value(server):
    body = FIXED | {"max_tokens": 1, "return_tokens_as_token_ids": True}
    few = server.complete(**body | {"temperature": 1}, logprobs=5, top_k=1)["logprobs"]
    many = server.complete(**body, logprobs=20)["logprobs"]
    assert few["tokens"] == [f"token_id:{CASES[0]['greedy'][0]}"]
    assert list(few["top_logprobs"][0].items()) == list(many["top_logprobs"][0].items())[:5]


def test_candidates_that_a_filter_removed_have_the_floor():
    with Server(LLAMA, "--logprobs-mode", "processed_logprobs") as server:
        body = FIXED | {"max_tokens": 1, "temperature": 1, "return_tokens_as_token_ids": True}
        (top,) = server.complete(**body, logprobs=5, top_k=1)["logprobs"]["top_logprobs"]
    assert list(top.values()) == [0, *[-9999.0] * 4]


def test_cached_tokens_are_reported_per_salt(server):
    def cached(salt):
        usage = server.post("completions", prompt=[7] * 300, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in ("a", "b", "a")] == [False, False, True]


def test_truncation(server):
    def kept(**fields):
        return server.complete(**FIXED | fields)["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=3) == PROMPT[-3:]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == PROMPT[:3]
    assert kept(truncate_prompt_tokens=-1, prompt=[1] * 2000, max_tokens=4) == [1] * 1020


def test_the_servers_defaults(tmp_path):
    folder = edited_copy(LLAMA, tmp_path, {"generation_config.json": {"top_k": 1}})
    flags = [
        "--override-generation-config",
        '{"max_new_tokens": 6}',
        "--return-tokens-as-token-ids",
    ]
    with Server(folder, *flags) as server:
        reply = server.post("completions", prompt=PROMPT, max_tokens=50, logprobs=0, top_k=None)
        greedy = [f"token_id:{token}" for token in CASES[0]["greedy"][:6]]
        assert reply["choices"][0]["logprobs"]["tokens"] == greedy
        assert reply["usage"]["prompt_tokens_details"] is None
        own = server.complete(prompt=PROMPT, top_k=0, temperature=2, seed=1, logprobs=0)
        assert own["logprobs"]["tokens"] != greedy
