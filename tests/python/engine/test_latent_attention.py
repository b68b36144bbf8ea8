"""What is particular to DeepSeek's latent attention. test_reference.py has its usual answers."""

import numpy as np
import pytest
from support import ADAPTERS, MODELS, edited_copy, read_json, reference_cases

from graft import LLM, LoRARequest, SamplingParams
from graft.errors import AdapterError, CheckpointError, OptionError

MODEL = MODELS / "deepseek-v3"
ADAPTER = ADAPTERS / "deepseek-v3-all"
CASE = next(case for case in reference_cases("deepseek-v3") if case["adapter"] == ADAPTER.name)


def logprobs(model=MODEL, adapter=ADAPTER, **options):
    (output,) = LLM(model, num_threads=1, **options).generate(
        {"prompt_token_ids": CASE["prompt"]},
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        lora_request=LoRARequest("a", 1, adapter),
        use_tqdm=False,
    )
    pairs = zip(output.prompt_logprobs[1:], CASE["prompt"][1:], strict=True)
    return [each[token].logprob for each, token in pairs]


def with_keys(source, file, folder, **keys):
    return edited_copy(source, folder, {file: read_json(source / file) | keys})


def test_kimi_k2_is_the_same_family(tmp_path):
    assert logprobs(with_keys(MODEL, "config.json", tmp_path, model_type="kimi_k2")) == logprobs()


def test_an_fp8_cache_stays_near_transformers_and_keeps_its_bits_in_any_steps():
    rounded = logprobs(kv_cache_dtype="fp8")
    assert rounded != logprobs()
    wanted = CASE["prompt_logprobs"]
    # E4M3 rounds a value by up to 1/16.
    assert np.abs(np.array(rounded[-len(wanted) :]) - wanted).mean() < 1 / 16
    assert logprobs(kv_cache_dtype="fp8", max_num_batched_tokens=7, max_num_seqs=1) == rounded


def test_an_int8_cache_is_refused():
    with pytest.raises(OptionError, match=r"int8_per_token_head.*latent attention"):
        logprobs(kv_cache_dtype="int8_per_token_head")


def test_an_alora_on_the_up_projection_is_refused(tmp_path):
    adapter = with_keys(ADAPTER, "adapter_config.json", tmp_path, alora_invocation_tokens=[7])
    with pytest.raises(AdapterError, match=r"kv_b_proj.*aLoRA"):
        logprobs(adapter=adapter)


def test_experts_in_only_some_layers_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="moe_layer_freq"):
        logprobs(with_keys(MODEL, "config.json", tmp_path, moe_layer_freq=2))
