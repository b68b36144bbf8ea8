import functools
import io
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
from support import (
    ADAPTERS,
    LLAMA,
    MODELS,
    edited_copy,
    read_json,
    reference_cases,
    wait_until,
    wait_until_idle,
)
from tqdm import tqdm

from graft import LLM, CheckpointError, LoRARequest, OptionError, SamplingParams
from graft.library.tokenizers import get_tokenizer

R8, R64, QV = (
    LoRARequest(name, i, ADAPTERS / name)
    for i, name in enumerate(["llama-r8", "llama-r64", "llama-qv"], 1)
)
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=2, ignore_eos=True)
PROMPT = {"prompt_token_ids": reference_cases("llama")[0]["prompt"]}
# The tokenizer's own end token.
END_OF_TURN = 383


def run(llm, prompt=PROMPT, params=GREEDY, lora=None):
    return llm.generate(prompt, params, lora_request=lora, use_tqdm=False)[0]


def random_prompts(seed, count, low, high):
    rng = random.Random(seed)
    sizes = [rng.randint(low, high) for _ in range(count)]
    return [{"prompt_token_ids": rng.choices(range(370), k=size)} for size in sizes]


@pytest.fixture(scope="module")
def cold():
    return LLM(LLAMA, enable_prefix_caching=False)


def test_outputs_come_in_order_with_vllms_fields(llm, capsys):
    first, second = llm.generate(["One", {"prompt": "Two"}], GREEDY, lora_request=[None, R8])
    assert "2/2" in capsys.readouterr().err
    assert (first.prompt, second.prompt) == ("One", "Two")
    assert (first.lora_request, second.lora_request) == (None, R8)
    assert first.prompt_token_ids == llm.get_tokenizer().encode("One")
    assert first.finished
    assert first.request_id != second.request_id
    sample = first.outputs[0]
    assert sample.text == llm.get_tokenizer().decode(sample.token_ids, skip_special_tokens=True)
    chosen = [p[t] for p, t in zip(sample.logprobs, sample.token_ids, strict=True)]
    assert {logprob.rank for logprob in chosen} == {1}
    assert sample.cumulative_logprob == pytest.approx(sum(one.logprob for one in chosen))
    assert (sample.finish_reason, sample.stop_reason) == ("length", None)
    assert llm.generate([]) == []


def test_a_program_may_bring_its_own_progress_bar(llm):
    screen = io.StringIO()
    llm.generate(["One", "Two"], GREEDY, use_tqdm=functools.partial(tqdm, file=screen))
    assert re.search(r"2/2 .* tokens/s: [\d.]+ in, [\d.]+ out", screen.getvalue())


def test_the_tokenizer_applies_the_chat_template(llm):
    tokenizer, conversation = llm.get_tokenizer(), [{"role": "user", "content": "Hi"}]
    (output,) = llm.chat(conversation, GREEDY)
    apply = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True)
    assert apply(conversation, tokenize=False) == output.prompt
    assert apply([conversation] * 2) == [output.prompt_token_ids] * 2
    assert tokenizer.decode(tokenizer.bos_token_id) == tokenizer.bos_token


def test_what_only_transformers_has_is_asked_of_it(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(AttributeError, match=r"no pad_token_id\. Install transformers"):
        _ = llm.get_tokenizer().pad_token_id
    with pytest.raises(ImportError, match="Install transformers"):
        get_tokenizer(LLAMA)


@pytest.mark.parametrize(("size", "kept"), [(5, 5), (-1, 1024 - 8)])
def test_truncation_keeps_the_end_of_a_prompt(llm, size, kept):
    (prompt,) = random_prompts(4, 1, 1100, 1100)
    params = SamplingParams(max_tokens=8, truncate_prompt_tokens=size)
    assert run(llm, prompt, params).prompt_token_ids == prompt["prompt_token_ids"][-kept:]


def test_lower_priorities_go_first():
    llm = LLM(LLAMA, max_num_seqs=1, scheduling_policy="priority")
    outputs = llm.generate(["a", "b", "c"], GREEDY, priority=[2, -1, 1])
    outputs.sort(key=lambda output: output.metrics.scheduled_ts)
    assert [output.prompt for output in outputs] == ["b", "c", "a"]


def test_adapters_are_managed_through_the_engine():
    llm = LLM(LLAMA, max_cpu_loras=1)
    engine = llm.llm_engine
    assert engine.add_lora(R8)
    assert engine.pin_lora(1)
    llm.generate(["a"] * 3, GREEDY, lora_request=[R64, R8, QV])
    assert engine.list_loras() == {1, 3}
    assert engine.remove_lora(1)
    assert engine.list_loras() == {3}


def test_a_chat_prompt_has_exactly_one_bos(llm):
    conversation = [{"role": "user", "content": "Hi"}]
    single, batch = llm.chat(conversation, GREEDY), llm.chat([conversation] * 2, GREEDY)
    bos = llm.get_tokenizer().bos_token_id
    assert run(llm, "Hi").prompt_token_ids[0] == bos
    assert single[0].prompt_token_ids.count(bos) == 1
    assert [output.outputs for output in batch] == [single[0].outputs] * 2
    own = llm.chat(conversation, GREEDY, chat_template="{{ messages[0].content }}!")
    assert own[0].prompt == "Hi!"


@pytest.mark.parametrize(("token", "reason"), [(100, 100), (101, 101), (END_OF_TURN, None)])
def test_every_listed_end_token_and_the_tokenizers_own_stops(token, reason, tmp_path):
    llm = LLM(
        edited_copy(LLAMA, tmp_path, {"generation_config.json": {"eos_token_id": [100, 101]}})
    )

    def sample(**fields):
        return run(llm, params=SamplingParams(logit_bias={token: 100}, **fields)).outputs[0]

    ended = sample()
    assert (ended.token_ids, ended.text) == ([token], "")
    assert (ended.finish_reason, ended.stop_reason) == ("stop", reason)
    assert sample(ignore_eos=True).token_ids == [token] * 16
    assert sample(min_tokens=3, temperature=0).token_ids.index(token) == 3


def test_the_generation_config_applies_only_without_params(tmp_path):
    files = {"generation_config.json": {"top_k": 1, "max_new_tokens": 5}}
    llm = LLM(edited_copy(LLAMA, tmp_path, files))
    assert run(llm, params=None).outputs[0].token_ids == reference_cases("llama")[0]["greedy"][:5]
    assert len(run(llm, params=SamplingParams(ignore_eos=True)).outputs[0].token_ids) == 16


def test_ids_beyond_the_tokenizer_have_no_text():
    params = SamplingParams(allowed_token_ids=[319], logprobs=1)
    sample = run(LLM(MODELS / "qwen2"), "a", params).outputs[0]
    assert (sample.text, sample.logprobs[0][319].decoded_token) == ("", "")


def test_the_prefix_cache_keeps_adapters_apart(cold):
    llm, prompt = LLM(LLAMA), random_prompts(1, 1, 300, 300)[0]
    order = [R8, R64, None, R8]
    outputs = [run(llm, prompt, lora=lora) for lora in order]
    assert [o.outputs for o in outputs] == [run(cold, prompt, lora=lora).outputs for lora in order]
    assert [output.num_cached_tokens > 0 for output in outputs] == [False, False, False, True]
    assert run(llm, prompt | {"cache_salt": "other"}).num_cached_tokens == 0
    llm.reset_prefix_cache()
    assert run(llm, prompt, lora=R8).num_cached_tokens == 0


def test_a_reused_id_or_path_gets_the_new_weights(llm, cold, tmp_path):
    wanted = [run(cold, lora=lora).outputs for lora in (R8, QV)]
    assert wanted[0] != wanted[1]
    same_id = [LoRARequest("same", 1, lora.lora_path) for lora in (R8, QV)]
    assert [run(llm, lora=lora).outputs for lora in same_id] == wanted
    assert [o.outputs for o in llm.generate([PROMPT] * 2, GREEDY, lora_request=same_id)] == wanted

    rewritten = LoRARequest("same", 1, tmp_path)
    for lora, outputs in zip((R8, QV), wanted, strict=True):
        shutil.copytree(lora.lora_path, tmp_path, dirs_exist_ok=True)
        assert run(llm, lora=rewritten).outputs == outputs
    shutil.rmtree(tmp_path)
    assert run(llm, lora=rewritten).outputs == wanted[1]


@pytest.mark.parametrize("lora", [None, R8])
@pytest.mark.parametrize("params", [GREEDY, SamplingParams(seed=-7, n=2, top_p=0.9, logprobs=1)])
def test_the_same_answer_alone_and_among_others(llm, cold, params, lora):
    alone = run(cold, params=params, lora=lora).outputs
    assert all(run(llm, params=params, lora=lora).outputs == alone for _ in range(20))
    prompts = [*random_prompts(2, 31, 1, 90), PROMPT]
    loras = [*([None, R8, R64, QV] * 8)[:31], lora]
    assert llm.generate(prompts, params, lora_request=loras)[-1].outputs == alone


def test_preemption_and_one_adapter_slot_change_nothing(cold):
    # 512 tokens of 16-bit keys and values, for 2 layers with 2 heads of 32.
    tight = LLM(LLAMA, kv_cache_memory_bytes=512 * 512, max_model_len=256, max_loras=1)
    prompts, loras = random_prompts(3, 12, 20, 60), [R8] * 10 + [R64, None]
    params = SamplingParams(seed=1, max_tokens=150, ignore_eos=True, logprobs=0)
    got, wanted = (one.generate(prompts, params, lora_request=loras) for one in (tight, cold))
    assert [output.outputs for output in got] == [output.outputs for output in wanted]
    assert tight._model.engine.stats().num_preemptions > 0


def test_ctrl_c_just_as_the_engine_takes_a_batch_leaves_nothing_running():
    llm = LLM(LLAMA, max_num_seqs=1)
    engine = llm._model.engine

    def submit(requests):
        request_ids = engine.submit(requests)
        signal.raise_signal(signal.SIGINT)
        return request_ids

    llm._session.dispatcher._engine = mock.Mock(wraps=engine, submit=submit)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 500, SamplingParams(max_tokens=1000, ignore_eos=True))
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    wait_until_idle(engine)
    assert engine.stats().num_generated_tokens < 250_000


def test_ctrl_c_aborts_the_batch_and_leaves_the_llm_usable(cold):
    llm = LLM(LLAMA, max_num_seqs=1)
    engine = llm._model.engine

    def interrupt():
        wait_until(lambda: engine.stats().num_generated_tokens > 0)
        os.kill(os.getpid(), signal.SIGINT)

    # A test run in the background inherits an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 500, SamplingParams(max_tokens=1000, ignore_eos=True))
    signal.signal(signal.SIGINT, previous)
    wait_until_idle(engine)
    assert engine.stats().num_generated_tokens < 250_000
    assert run(llm).outputs == run(cold).outputs


@pytest.mark.parametrize(
    ("prompt", "fields", "words"),
    [
        ("a " * 2000, {}, "maximum context length is 1024"),
        ("\ud800", {}, "surrogate"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [384]}, {}, "384, which is out of the vocabulary"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "multi_modal_data"),
        (5, {}, "A prompt is a string"),
        ("a", {"logprobs": 21}, "most allowed is 20"),
        ("a", {"logit_bias": {384: 1}}, "logit_bias"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_raises_value_error(llm, prompt, fields, words):
    with pytest.raises(ValueError, match=words):
        llm.generate(["fine", prompt], SamplingParams(**fields))
    assert len(run(llm).outputs[0].token_ids) == 8


def test_the_output_ends_with_the_context():
    llm = LLM(LLAMA, max_model_len=80, max_logprobs=-1)
    sample = run(llm, params=SamplingParams(max_tokens=None, ignore_eos=True, logprobs=-1)).outputs[
        0
    ]
    assert len(PROMPT["prompt_token_ids"]) + len(sample.token_ids) == 80
    assert len(sample.logprobs[0]) == read_json(LLAMA / "config.json")["vocab_size"]


def test_loading_fails_with_the_cause(tmp_path):
    with pytest.raises(CheckpointError, match=r"config\.json"):
        LLM(tmp_path)
    with pytest.raises(OptionError, match="enable_lora is off"):
        run(LLM(LLAMA, enable_lora=False), lora=R8)


def test_importing_graft_loads_no_heavy_library():
    heavy = {"fastapi", "huggingface_hub", "jinja2", "pydantic", "tokenizers", "tqdm", "uvicorn"}
    code = "import sys, graft.commands.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not heavy.intersection(loaded)
