"""Files from llama.cpp's tools, with adapters that PEFT made for the Hugging Face models."""

import os

import gguf
import numpy as np
import pytest
from gguf_cases import EXACT, NAMES, QUANTIZED, errors_of, options_for, rewrite, split
from gguf_patches import unpack
from support import LLAMA, MODELS, edited_copy, read_json

from graft import LLM, EngineArgs, OptionError, _core

# (largest, mean) error of a logprob, with activations rounded to 8 bits.
FAST_QUANTIZED = (0.5, 0.1)


def facts_of(model, reads_values=False, **arguments):
    options = EngineArgs(model=model, **arguments).engine_options(model)
    facts = _core.inspect_checkpoint(options, [], reads_values)
    assert [problem.message for problem in facts.problems] == []
    return facts


def formats_of(model, **arguments):
    return {group.format for group in facts_of(model, **arguments).formats}


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_model_and_its_adapters_match_transformers(name, tmp_path):
    file = unpack(name, tmp_path)
    assert errors_of(file, name).max() < EXACT
    facts_of(file, reads_values=True, hf_overrides=options_for(name)["hf_overrides"])


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_tuned_kernels_stay_close_on_quantized_files(name, tmp_path):
    errors = errors_of(unpack(name, tmp_path), name, dtype="auto")
    assert errors.mean() < FAST_QUANTIZED[1]
    if "next" not in name and "hybrid" not in name:  # rounding can make a router choose otherwise
        assert errors.max() < FAST_QUANTIZED[0]


def test_weights_keep_their_types_and_a_tied_head_stays_tied(tmp_path):
    file = unpack("qwen3.5+q4_k_m", tmp_path)
    stored = {each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    assert formats_of(file) == stored - {"F32"}
    assert facts_of(file).stored_head == ""


@pytest.mark.parametrize("name", ["gemma3", "granite-hybrid-dense", "llama", "gpt-oss-mxfp4"])
def test_hugging_faces_config_replaces_the_metadata(name, tmp_path):
    def forget(metadata, _):
        for key in [key for key in metadata if key.startswith(metadata["general.architecture"])]:
            del metadata[key]

    file = rewrite(unpack(name, tmp_path), forget)
    assert errors_of(file, name, hf_config_path=MODELS / name, hf_overrides={}).max() < EXACT


def test_a_folder_takes_its_config_from_elsewhere(tmp_path):
    folder = edited_copy(LLAMA, tmp_path, {"config.json": None})
    assert errors_of(folder, "llama", hf_config_path=LLAMA / "config.json").max() < EXACT


def experts_one_by_one(_, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        data, kind = tensors.pop(name)
        for index, expert in enumerate(data):
            tensors[name.replace("_exps", f".{index}")] = expert, kind


def without_optional_keys(metadata, _):
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        del metadata[f"llama.{key}"]
    del metadata["llama.vocab_size"], metadata["general.type"]
    metadata |= {"llama.expert_count": 0, "general.alignment": 64}


def delta_net_inputs_apart(metadata, tensors):
    gate_rows = metadata["qwen35.ssm.inner_size"]
    for name in list(tensors):
        for whole, parts, cut in [
            ("attn_qkv_gate", ("attn_qkv", "attn_gate"), [-gate_rows]),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 2),
        ]:
            if whole in name:
                data, kind = tensors.pop(name)
                for part, rows in zip(parts, np.split(data, cut), strict=True):
                    tensors[name.replace(whole, part)] = rows, kind


def latent_projection_whole(metadata, tensors):
    for length in ("key_length", "value_length"):
        key = f"deepseek2.attention.{length}"
        metadata[key] = metadata.pop(f"{key}_mla")
    for name in [name for name in tensors if "attn_k_b" in name]:
        keys = gguf.dequantize(*tensors.pop(name)).swapaxes(1, 2)
        both = np.concatenate([keys, gguf.dequantize(*tensors.pop(name.replace("k_b", "v_b")))], 1)
        whole = both.reshape(-1, both.shape[-1])
        tensors[name.replace("k_b", "kv_b")] = whole, gguf.GGMLQuantizationType.F32


def with_a_draft_layer(metadata, tensors):
    count = metadata["qwen35.block_count"]
    metadata |= {"qwen35.block_count": count + 1, "qwen35.nextn_predict_layers": 1}
    tensors[f"blk.{count}.nextn.enorm.weight"] = tensors["output_norm.weight"]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("mixtral", experts_one_by_one),
        ("llama", without_optional_keys),
        ("qwen3.5", delta_net_inputs_apart),
        ("qwen3.5", with_a_draft_layer),
        ("deepseek-v3", latent_projection_whole),
    ],
)
def test_what_other_versions_of_the_converter_write_gives_the_same(name, edit, tmp_path):
    assert errors_of(rewrite(unpack(name, tmp_path), edit), name).max() < EXACT


def test_a_granite_hybrid_with_no_mamba_layer_keeps_the_hybrids_names(tmp_path):
    def keep_the_attention_layer(metadata, tensors):
        for key in list(metadata):
            metadata[key.replace("granitehybrid", "granite")] = metadata.pop(key)
        metadata |= {"general.architecture": "granite", "granite.block_count": 1}
        metadata["granite.attention.head_count_kv"] = metadata["granite.attention.head_count_kv"][1]
        layers = {name: tensors.pop(name) for name in list(tensors) if name.startswith("blk.")}
        tensors |= {k.replace(".1.", ".0."): v for k, v in layers.items() if ".1." in k}

    facts = facts_of(rewrite(unpack("granite-hybrid-dense", tmp_path), keep_the_attention_layer))
    assert "model.layers.0.shared_mlp.input_linear" in facts.formats[0].modules


def test_a_split_model_loads_from_any_part_or_from_its_folder(tmp_path):
    parts = split(unpack("llama", tmp_path), 8)
    assert len(parts) == 3
    assert facts_of(parts[2]).stored_bytes == facts_of(tmp_path).stored_bytes
    assert errors_of(parts[1], "llama").max() < EXACT


@pytest.mark.parametrize("name", ["llama", "gemma4", "muse-glimmer", "phi3", "qwen3-next+q4_0"])
def test_a_static_check_needs_only_the_header(name, tmp_path):
    file = unpack(name, tmp_path)
    size, formats = file.stat().st_size, formats_of(file)
    os.truncate(file, gguf.GGUFReader(file).data_offset)
    os.truncate(file, size)
    assert formats_of(file) == formats


def test_only_a_file_of_floats_is_quantized_at_load(tmp_path):
    floats, blocks = unpack("llama", tmp_path), unpack("llama+q4_k_m", tmp_path)
    assert "INT8 at load, groups of 128" in formats_of(floats, quantization="int8")
    assert formats_of(floats, quantization="gguf") == {"BF16"}
    assert formats_of(blocks, quantization="gguf") == formats_of(blocks)
    with pytest.raises(OptionError, match=r"int8 contradicts the checkpoint.* gguf"):
        LLM(blocks, tokenizer=LLAMA, quantization="int8")
    with pytest.raises(OptionError, match="gguf needs a checkpoint in that format"):
        LLM(LLAMA, quantization="gguf")


def test_the_end_token_comes_from_the_metadata(tmp_path):
    stored = read_json(LLAMA / "tokenizer_config.json")["eos_token"]
    added = read_json(LLAMA / "tokenizer.json")["added_tokens"]
    (eos,) = [token["id"] for token in added if token["content"] == stored]
    assert eos in facts_of(unpack("llama", tmp_path)).eos_token_ids
