"""Which files and names of a folder count, and what is said of the others."""

import numpy as np
import pytest
from repack import narrowed, read_tensors
from support import ADAPTERS, LLAMA, MODELS, edited_copy, read_json, write_files

from bench.models.tensor_files import write_tensors
from graft import LLM, AdapterError, CheckpointError, LoRARequest, SamplingParams

QWEN = MODELS / "qwen3.5"
R8 = ADAPTERS / "llama-r8"
TEXT = "model.language_model."
INDEX = "model.safetensors.index.json"
ONES = {"weight": np.ones(2, np.float32)}


def tensors_of(folder):
    return {name: narrowed(values) for name, values in read_tensors(folder).items()}


def answer(llm, adapter=None):
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2)
    lora = adapter and LoRARequest(adapter.name, 1, adapter)
    return llm.generate("a b", params, lora_request=lora, use_tqdm=False)[0].outputs


def info_of(llm):
    return llm._model.engine.info


def assert_is_whole(folder):
    llm = LLM(folder)
    assert answer(llm) == answer(LLM(QWEN))
    assert info_of(llm).image_tokens is not None
    assert info_of(llm).warnings == []
    return llm


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.module.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.replace(TEXT, TEXT + "language_model." * 2),
        lambda name: name.replace("model.visual.", TEXT + "visual."),
    ],
)
def test_the_prefixes_of_trainers_change_nothing(rename, tmp_path):
    folder = edited_copy(QWEN, tmp_path, {})
    write_tensors(folder / "model.safetensors", {rename(k): v for k, v in tensors_of(QWEN).items()})
    assert_is_whole(folder)


def test_the_index_says_which_files_and_tensors_count(tmp_path):
    tensors, folder = tensors_of(QWEN), edited_copy(QWEN, tmp_path, {})
    tower = {name: tensors.pop(name) for name in list(tensors) if ".visual." in name}
    write_tensors(folder / "model.safetensors", tensors)
    without_index = info_of(LLM(folder))
    assert any("--language-model-only" in warning for warning in without_index.warnings)

    write_tensors(folder / "visual.safetensors", tower | {TEXT + "norm.weight": ONES["weight"]})
    files = dict.fromkeys(tower, "visual.safetensors") | dict.fromkeys(tensors, "model.safetensors")
    write_files(folder, {INDEX: {"weight_map": files}})
    # Version 0.1 read only model.safetensors, and adapters that it moved carry that fingerprint.
    assert info_of(assert_is_whole(folder)).fingerprint == without_index.fingerprint


@pytest.mark.parametrize("index", [{"weight_map": {"a": "gone.safetensors"}}, "{"])
def test_a_stale_index_does_not_outrank_the_single_file(index, tmp_path):
    assert_is_whole(edited_copy(QWEN, tmp_path, {INDEX: index}))


@pytest.mark.parametrize(
    ("name", "level"),
    [
        ("adapter_model.safetensors", "WARNING"),
        ("model-00001-of-00002.safetensors", "WARNING"),
        ("pytorch_model.bin", "INFO"),
        ("optimizer.pt", None),
    ],
)
def test_a_file_of_weights_that_is_not_read_is_named(name, level, tmp_path, caplog):
    caplog.set_level("INFO", "graft")
    LLM(edited_copy(LLAMA, tmp_path, {name: b"weights"}))
    assert [one.levelname for one in caplog.records if name in one.message] == [level] * bool(level)


def test_a_bad_kv_scale_matters_only_to_a_cache_that_uses_it(tmp_path):
    folder = edited_copy(LLAMA, tmp_path, {})
    scales = {f"model.layers.0.self_attn.{part}_scale": np.zeros(1, np.float32) for part in "kv"}
    write_tensors(folder / "model.safetensors", tensors_of(LLAMA) | scales)
    assert answer(LLM(folder)) == answer(LLM(LLAMA))
    with pytest.raises(CheckpointError, match="not positive"):
        LLM(folder, kv_cache_dtype="fp8")


def test_trained_weights_beside_an_adapter_are_refused_and_others_named(llm, tmp_path, caplog):
    with pytest.raises(AdapterError, match=r"vit\.safetensors"):
        answer(llm, edited_copy(R8, tmp_path / "swift", {"vit.safetensors": b"weights"}))
    files = {"value_head.bin": b"weights", "training_args.bin": b"state"}
    assert answer(llm, edited_copy(R8, tmp_path / "trl", files)) == answer(llm, R8)
    assert [message for message in caplog.messages if ".bin" in message] == [
        f"Adapter 'trl': {tmp_path}/trl/value_head.bin is not read, and so has no effect."
    ]


def test_tinkers_name_for_the_head(llm, tmp_path):
    source = ADAPTERS / "llama-head"
    tensors = {
        k.replace("lm_head", "model.unembed_tokens"): v for k, v in tensors_of(source).items()
    }
    folder = edited_copy(source, tmp_path / "tinker", {})
    write_tensors(folder / "adapter_model.safetensors", tensors)
    assert answer(llm, folder) == answer(llm, source)


def test_an_adapter_that_can_have_no_effect_draws_a_warning(llm, tmp_path, caplog):
    config = read_json(R8 / "adapter_config.json") | {"lora_alpha": 0}
    answer(llm, edited_copy(R8, tmp_path / "no-alpha", {"adapter_config.json": config}))
    assert "'lora_alpha' is 0" in caplog.text
    untrained = edited_copy(R8, tmp_path / "untrained", {})
    zeroed = {k: np.zeros_like(v) if "lora_B" in k else v for k, v in read_tensors(R8).items()}
    write_tensors(untrained / "adapter_model.safetensors", zeroed)
    answer(llm, untrained)
    assert "as before training" in caplog.text


def test_an_adapters_tokenizer_that_ends_every_prompt_draws_a_warning(llm, tmp_path, caplog):
    tokenizer, end = read_json(LLAMA / "tokenizer.json"), "<|eot_id|>"
    rule = tokenizer["post_processor"]
    rule["single"].append({"SpecialToken": {"id": end, "type_id": 0}})
    rule["special_tokens"][end] = {"id": end, "ids": [383], "tokens": [end]}
    answer(llm, edited_copy(R8, tmp_path / "ending", {"tokenizer.json": tokenizer}))
    assert "add_eos_token" in caplog.text
