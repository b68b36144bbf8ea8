"""Weighted sums of adapters, against PEFT's `cat` combination."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from made_adapters import (
    PROMPT,
    QV,
    R8,
    R64,
    WEIGHTS,
    answer,
    ask,
    body_for,
    cards,
    in_memory,
    load,
    unload,
    updatable_server,
    variant,
)
from support import FIXTURES, LLAMA, MODELS, edited_copy, read_json

from graft import (
    LLM,
    AdapterError,
    AsyncLLM,
    EngineArgs,
    InvalidRequestError,
    LoRAMix,
    LoRARequest,
    SamplingParams,
)
from graft.adapters.mix import parse_mix

CASES = {case["name"]: case for case in read_json(FIXTURES / "mixes.json")["cases"]}
SCORE = SamplingParams(max_tokens=1, prompt_logprobs=0)
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=3)
IDS = {"prompt_token_ids": PROMPT}
A, B = LoRARequest("a", 1, R8), LoRARequest("b", 2, QV)


def mix_of(weights):
    return LoRAMix(
        (LoRARequest(folder, 10 + index, FIXTURES / folder), weight)
        for index, (folder, weight) in enumerate(weights.items())
    )


def run(llm, lora, prompt=IDS, params=GREEDY):
    return llm.generate(prompt, params, lora_request=lora, use_tqdm=False)


def distance_from_peft(case, **arguments):
    llm, prompt = LLM(MODELS / case["model"], **arguments), case["prompt"]
    (output,) = run(llm, mix_of(case["weights"]), {"prompt_token_ids": prompt}, SCORE)
    pairs = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
    return np.abs([each[token].logprob for each, token in pairs] - np.array(case["logprobs"])).max()


@pytest.fixture(scope="module")
def mixing():
    with updatable_server("--lora-modules", f"a={R8}", f"b={QV}", f"c={R64}") as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_a_mix_matches_peft(name):
    assert distance_from_peft(CASES[name], dtype="float32") < 2e-4
    if not CASES[name]["has_experts"]:  # whose routers may be near a tie on these prompts
        assert distance_from_peft(CASES[name], int8_rounding=False) < 0.03


def test_a_mix_in_a_batch_has_the_bits_that_it_has_alone():
    loras = [LoRAMix({A: 0.5, B: -1}), A, None, LoRAMix({A: 0.5, B: 1}), B]
    together = run(LLM(MODELS / "llama-awq", max_num_batched_tokens=64), loras, [IDS] * len(loras))
    assert len({str(output.outputs[0].logprobs) for output in together}) == len(loras)
    fresh = LLM(MODELS / "llama-awq", enable_prefix_caching=False)
    for lora, output in zip(loras, together, strict=True):
        assert run(fresh, lora)[0].outputs == output.outputs
        assert output.lora_request == lora


def test_the_server_and_both_python_apis_agree(mixing, llm):
    async def stream():
        engine = AsyncLLM(EngineArgs(LLAMA))
        outputs = [one async for one in engine.generate(IDS, GREEDY, "id", mix)]
        assert await engine.list_loras() == set()  # only the mix is in memory
        assert await engine.remove_lora(A.adapter_id)
        engine.shutdown()
        return outputs[-1]

    mix = LoRAMix({A: 0.7, B: -0.3})
    served = mixing.post("completions", **body_for(mix.name))
    assert served["model"] == "0.7*a+-0.3*b"
    for output in (run(llm, mix)[0], asyncio.run(stream())):
        sample = output.outputs[0]
        pairs = zip(sample.logprobs, sample.token_ids, strict=True)
        logprobs = [each[token].logprob for each, token in pairs]
        assert logprobs == served["choices"][0]["logprobs"]["token_logprobs"]
        assert output.adapter_version == served["adapter_version"]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    reply = mixing.client.chat.completions.create(model=mix.name, **chat)
    assert reply.adapter_version == served["adapter_version"]


@pytest.mark.parametrize(
    ("one", "other"),
    [("1*a", "a"), ("a+0*b", "a"), ("0*a", "base"), ("b + .5 * a", "0.5*a+1e0*b")],
)
def test_equal_sums_have_equal_bits(mixing, one, other):
    assert answer(mixing, one) == answer(mixing, other)


def test_a_prefix_is_cached_under_the_mix(mixing):
    def num_cached(name):
        return ask(mixing, name).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    load(mixing, "alias", R8).raise_for_status()
    names = ["c", "2*a+c", "2*a+c", "c+2*alias", "2*a+1.001*c"]
    assert [num_cached(name) > 0 for name in names] == [False, False, True, True, False]


def test_a_mix_follows_a_swap_and_an_unload_of_a_member(mixing):
    load(mixing, "moving", R8).raise_for_status()
    assert answer(mixing, "moving+c") == answer(mixing, "a+c")
    load(mixing, "moving", QV, load_inplace=True).raise_for_status()
    assert answer(mixing, "moving+c") == answer(mixing, "b+c") != answer(mixing, "a+c")
    unload(mixing, "moving")
    refusal = ask(mixing, "moving+c")
    assert refusal.status_code == 404
    assert "member 'moving'" in refusal.json()["error"]["message"]


def test_a_name_that_reads_as_a_mix_stays_a_name(mixing):
    load(mixing, "3*a", QV).raise_for_status()
    assert answer(mixing, "3*a") == answer(mixing, "b")


def test_a_mix_never_uses_files_other_than_those_loaded(mixing, tmp_path):
    load(mixing, "edited", folder := variant(tmp_path / "edited")).raise_for_status()
    before = answer(mixing, "edited+b")
    variant(folder, lora_alpha=1)
    assert answer(mixing, "edited+b") == before
    assert "files have changed" in ask(mixing, "edited+c").json()["error"]["message"]
    shutil.rmtree(folder)
    assert ask(mixing, "edited+c").status_code == 400


def test_a_mix_takes_one_place_in_the_budget(mixing, tmp_path):
    for name, source in {"a": R8, "b": QV, "c": R64}.items():
        shutil.copytree(source, tmp_path / name)
    edited_copy(R8, tmp_path / "broken", {WEIGHTS: b"0"})
    names = ["a+b", "b+c", "a", "c+a+b", "c"] * 3
    flags = ["--lora-dir", tmp_path, "--max-cpu-loras", 1, "--max-loras", 1]
    with updatable_server(*flags) as server, ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: answer(server, name), names))
        assert answers == [answer(mixing, name) for name in names]
        answer(server, "a")
        assert in_memory(server) == {"a"}
        answer(server, "a+b")
        assert in_memory(server) == set()
        assert ask(server, "a+broken").status_code == 400
        shutil.rmtree(tmp_path / "broken")
        assert cards(server).keys() == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("dora", "uses DoRA"),
        ("alora", "is an aLoRA"),
        ("classifier", "is a classifier"),
        ("saved-modules", "replaces the weight of"),
        ("added-tokens", "resizes the tokens"),
        ("tokens", "replaces tokens' rows"),
    ],
)
def test_a_member_that_does_not_add_up_is_refused(llm, folder, cause):
    with pytest.raises(AdapterError, match=f"{folder}: this adapter {cause}"):
        run(llm, mix_of({"adapters/llama-r8": 1, f"peft/{folder}": 0.5}))


def test_a_trained_bias_is_refused():
    with pytest.raises(AdapterError, match="replaces the bias of"):
        run(LLM(MODELS / "llama-odd"), mix_of({"peft/lora-only-biases": 0.5}))


def test_members_must_agree_on_the_tokenizer_and_the_template(mixing, tmp_path):
    tokenizer = read_json(LLAMA / "tokenizer.json")
    load(mixing, "resaved", variant(tmp_path / "1", files={"tokenizer.json": tokenizer}))
    assert answer(mixing, "resaved+b") == answer(mixing, "a+b")
    load(mixing, "templated", variant(tmp_path / "2", files={"chat_template.jinja": "Hi"}))
    assert "different chat templates" in ask(mixing, "templated+b").json()["error"]["message"]
    other = {"tokenizer.json": read_json(MODELS / "qwen2/tokenizer.json")}
    load(mixing, "other", variant(tmp_path / "3", files=other))
    assert "different tokenizers" in ask(mixing, "other+b").json()["error"]["message"]


def test_the_summed_rank_counts_against_the_limit():
    with pytest.raises(AdapterError, match=r"add up to 13 .* --max-lora-rank"):
        run(LLM(LLAMA, max_lora_rank=8), LoRAMix({A: 1, B: 1}))


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("1e99*a", 400, "finite"),
        ("3e38*a+b", 400, "overflows"),
        ("+".join("a" * 17), 400, "at most 16"),
        ("a+", 404, "member ''"),
        ("nan*a", 404, "member 'nan*a'"),
        ("a+base", 404, "member 'base'"),
    ],
)
def test_a_bad_spelling_is_explained(mixing, name, status, words):
    reply = ask(mixing, name)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, "model")
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "members",
    [{}, {A: float("nan")}, {A: "1"}, {"a": 1}, [A], {A: 1, LoRARequest("a", 3, QV): 1}],
)
def test_bad_members_are_refused(members):
    with pytest.raises(InvalidRequestError):
        LoRAMix(members)


@pytest.mark.parametrize("weight", [1e-7, -2.5, 1e20, 0.1 + 0.2])
def test_a_mixs_name_spells_it(weight):
    assert parse_mix(LoRAMix({A: weight, B: 1}).name) == [("a", weight), ("b", 1)]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("responses", {"input": "Hi", "max_output_tokens": 16}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
    ],
)
def test_every_api_takes_a_mix_and_says_its_version(mixing, route, body):
    reply = mixing.http.post(f"/v1/{route}", json=body | {"model": "a+0.5*b"}).raise_for_status()
    assert reply.headers["x-adapter-version"] == ask(mixing, "0.5*b+a").json()["adapter_version"]
