"""Mistral's own layout, against the same weights in Hugging Face's."""

import json

import numpy as np
import pytest
from PIL import Image
from repack import E4M3, narrowed, read_tensors, signed_codes
from stub_hub import StubHub, files_of
from support import (
    ADAPTERS,
    FIXTURES,
    MODELS,
    TOKENIZERS,
    answer_with,
    edited_copy,
    read_json,
    run_graft,
    write_files,
)

from bench.models.tensor_files import Stored, write_tensors
from graft import LLM, CheckpointError, LoRARequest, SamplingParams

# In the order in which they are applied.
NAMES = {
    "language_model.": "",
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn": "attention",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "block_sparse_moe": "feed_forward",
    "mlp": "feed_forward",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
    **{f"{word}_proj": f"w{i}" for i, word in enumerate(("gate", "down", "up"), 1)},
    "weight_scale": "qscale_weight",
    "input_scale": "qscale_act",
    "vision_tower": "vision_encoder",
    "multi_modal_projector.norm": "pre_mm_projector_norm",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
    "multi_modal_projector.": "",
}
HEAD_DIM = 16
SIZES = {"dim": 64, "n_layers": 2, "head_dim": HEAD_DIM, "n_heads": 4, "n_kv_heads": 2}
SIZES |= {"vocab_size": 320, "max_position_embeddings": 1024, "q_lora_rank": None}
LENGTH = {"original_max_position_embeddings": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_channels": 3}
TOWER |= {"num_attention_heads": 2, "image_size": 48, "patch_size": 4, "rope_theta": 1e4}
TOWER |= {"image_token_id": 315, "adapter_bias": False, "spatial_merge_size": 2}
PARAMS = {
    "mistral": SIZES
    | {"dim": 48, "hidden_dim": 96, "n_heads": 16, "n_kv_heads": 8, "vocab_size": 288}
    | {"norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 24},
    "mixtral": SIZES
    | {"hidden_dim": 32, "norm_eps": 1e-4, "rope_theta": 500}
    | {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    "ministral3": SIZES
    | {"hidden_dim": 96, "norm_eps": 1e-4, "rope_theta": 500}
    | {"yarn": LENGTH | {"factor": 32, "beta": 32, "alpha": 1, "apply_scale": False}}
    | {"llama_4_scaling": LENGTH | {"beta": 0.4}},
    "mistral3": SIZES
    | {"hidden_dim": 64, "norm_eps": 1e-5, "rope_theta": 1000, "tied_embeddings": True}
    | {"vision_encoder": TOWER | {"mm_projector_id": "patch_merge"}},
}
ADAPTER_OF = {name: ADAPTERS / f"{name}-all" for name in PARAMS} | {
    "mistral": ADAPTERS / "mistral-r4"
}
OWN_FILES = ("config.json", "model.safetensors")
FLAGS = {"load_format": "mistral", "config_format": "mistral", "tokenizer_mode": "mistral"}
TEKKEN = read_json(TOKENIZERS / "mistral/tekken.json")


def tensors_of(model):
    stored = read_tensors(MODELS / model).items()
    return {name: v.astype("<f2") if model == "mistral" else narrowed(v) for name, v in stored}


def as_mistral(tensors):
    renamed = {}
    for name, tensor in tensors.items():
        bits = tensor.bits if isinstance(tensor, Stored) else tensor
        if ("q_proj" in name or "k_proj" in name) and bits.ndim == 2:
            halves = bits.reshape(-1, 2, HEAD_DIM // 2, bits.shape[1])
            bits = halves.swapaxes(1, 2).reshape(bits.shape)
        for usual, own in NAMES.items():
            name = name.replace(usual, own)
        renamed[name] = Stored(tensor.dtype, bits) if isinstance(tensor, Stored) else bits
    return renamed


def write_native(model, folder, tensors=None, without=OWN_FILES, **changes):
    edited_copy(MODELS / model, folder, {"params.json": PARAMS[model] | changes})
    write_tensors(folder / "consolidated.safetensors", as_mistral(tensors or tensors_of(model)))
    return write_files(folder, dict.fromkeys(without))


@pytest.mark.parametrize("model", PARAMS)
def test_the_answers_are_those_of_hugging_faces_layout(model, tmp_path):
    llm, twin = LLM(write_native(model, tmp_path)), LLM(MODELS / model)
    for adapter in (None, ADAPTER_OF[model]):
        assert answer_with(llm, adapter) == answer_with(twin, adapter)


def test_the_tower_needs_no_processor_file(tmp_path):
    write_native("mistral3", tmp_path, without=(*OWN_FILES, "processor_config.json"))
    part = {"type": "image_pil", "image_pil": Image.open(FIXTURES / "images/wide.png")}
    native, usual = (
        LLM(folder).chat(
            [{"role": "user", "content": [part, {"type": "text", "text": "a"}]}],
            SamplingParams(temperature=0, max_tokens=3, logprobs=2),
            lora_request=LoRARequest("a", 1, ADAPTER_OF["mistral3"]),
            use_tqdm=False,
        )[0]
        for folder in (tmp_path, MODELS / "mistral3")
    )
    assert (native.prompt_token_ids, native.outputs) == (usual.prompt_token_ids, usual.outputs)


def test_a_tower_with_no_patch_merger_leaves_the_text(tmp_path, caplog):
    caplog.set_level("INFO", "graft")
    llm = LLM(write_native("mistral3", tmp_path, vision_encoder=TOWER))
    assert "images are refused" in caplog.text
    assert answer_with(llm) == answer_with(LLM(MODELS / "mistral3"))


def test_a_list_of_windows_repeats_over_the_layers(tmp_path):
    llm = LLM(write_native("mistral", tmp_path, sliding_window=[None, 24]))
    types = {"layer_types": ["full_attention", "sliding_attention"]}
    assert answer_with(llm) == answer_with(LLM(MODELS / "mistral", hf_overrides=types))
    assert answer_with(llm) != answer_with(LLM(MODELS / "mistral"))


@pytest.mark.parametrize("axis", [None, 1])
def test_fp8_with_a_scale_for_a_tensor_or_a_row(axis, tmp_path):
    tensors = tensors_of("ministral3")
    for name, weight in read_tensors(MODELS / "ministral3").items():
        if name.endswith("_proj.weight"):
            scale = np.asarray(abs(weight).max(axis, keepdims=bool(axis)) / 448, "<f4")
            tensors[name] = Stored("F8_E4M3", signed_codes(E4M3, weight / scale)[0])
            tensors[f"{name}_scale"] = scale
            tensors[name.replace("weight", "input_scale")] = np.ones((), "<f4")
    usual = edited_copy(MODELS / "ministral3", tmp_path / "usual", {})
    write_tensors(usual / "model.safetensors", tensors)
    twin = LLM(usual, hf_overrides={"quantization_config": {"quant_method": "fp8"}})
    fp8 = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    llm = LLM(write_native("ministral3", tmp_path / "native", tensors, quantization=fp8))
    adapter = ADAPTER_OF["ministral3"]
    assert answer_with(llm, adapter) == answer_with(twin, adapter)


def test_each_flag_chooses_mistrals_file_where_there_are_both(tmp_path):
    tensors = tensors_of("mistral")
    tensors["model.norm.weight"] *= 2
    write_native("mistral", tmp_path, tensors, without=(), sliding_window=None)
    sizes = TEKKEN["config"] | {"default_vocab_size": 288}
    write_files(tmp_path, {"tekken.json": TEKKEN | {"config": sizes}})
    usual = LLM(MODELS / "mistral")
    assert answer_with(LLM(tmp_path)) == answer_with(usual)
    assert answer_with(LLM(tmp_path, load_format="mistral")) != answer_with(usual)
    no_window = LLM(MODELS / "mistral", hf_overrides={"sliding_window": None})
    assert answer_with(LLM(tmp_path, config_format="mistral")) == answer_with(no_window)
    hello = [{"role": "user", "content": "a"}]
    reply = LLM(tmp_path, tokenizer_mode="mistral").chat(hello, SamplingParams(max_tokens=1))[0]
    assert reply.prompt_token_ids == [1, 3, 30 + ord("a"), 4]
    with pytest.raises(CheckpointError, match=r"no consolidated\.safetensors"):
        LLM(MODELS / "mistral", **FLAGS)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dim": None}, r"params\.json: 'dim'"),
        ({"kv_lora_rank": 16}, "'kv_lora_rank'.*Hugging Face files"),
        ({"moe": {"num_shared_experts": 1}}, "'moe.num_shared_experts'"),
        ({"sliding_window": [8, 16]}, "'sliding_window'"),
        ({"quantization": {"qformat_weight": "int3"}}, "qformat_weight"),
        ({"n_kv_heads": 4}, r"layers\.\d\.attention\.wk\.weight"),
        ({"n_layers": 3}, r"'layers\.2\.\S*' is missing"),
    ],
)
def test_params_that_cannot_be_honoured_are_named(changes, words, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        LLM(write_native("mistral", tmp_path, **changes))


@pytest.mark.parametrize("has_both", [False, True])
def test_a_check_of_a_hub_model_reads_only_the_shards_in_mistrals_layout(has_both, tmp_path):
    tensors = list(as_mistral(tensors_of("mistral")).items())
    shards = [f"consolidated-0000{i}-of-00002.safetensors" for i in (1, 2)]
    for first, name in enumerate(shards):
        write_tensors(tmp_path / name, dict(tensors[first::2]))
    tekken = TEKKEN | {"config": TEKKEN["config"] | {"default_vocab_size": 288}}
    files = files_of(
        write_files(tmp_path, {"params.json": PARAMS["mistral"], "tekken.json": tekken})
    )
    files |= files_of(MODELS / "mistral") if has_both else {}
    flags = [f"--{name}={value}" for name, value in FLAGS.items()] if has_both else []
    with StubHub({"o/m": {"main": files}}) as hub:
        for mode, weights in ((["--static"], []), ([], shards)):
            result = run_graft("check", "o/m", "--json", *flags, *mode, **hub.environment(tmp_path))
            assert json.loads(result.stdout)["verdict"] != "error", result.stdout + result.stderr
            assert sorted(n for n in hub.downloads if n.endswith(".safetensors")) == weights
    assert "tekken.json" in hub.downloads
