"""Adapters on experts, towers and wrappers. PEFT wrote tests/fixtures/family-peft."""

import re
import shutil

import numpy as np
import pytest
from made_adapters import PREFIX, WEIGHTS
from peft_cases import CASES, EXACT, case_of, engine_for, error_of
from repack import projections, read_tensors
from support import ADAPTERS, FIXTURES, MODELS, edited_copy, read_json

from bench.models.tensor_files import write_tensors
from graft import AdapterError, OptionError
from graft.adapters.excerpt import write_excerpt
from graft.checkpoint.hub import Snapshot

CONFIG = "adapter_config.json"


def rewritten(source, folder, change=lambda tensors: tensors, **config):
    edited_copy(source, folder, {CONFIG: read_json(source / CONFIG) | config})
    tensors = {name: np.ascontiguousarray(t) for name, t in change(read_tensors(source)).items()}
    write_tensors(folder / WEIGHTS, tensors)
    return folder


def renamed(pattern, replacement):
    def change(tensors):
        assert any(re.search(pattern, name) for name in tensors)
        return {re.sub(pattern, replacement, name): value for name, value in tensors.items()}

    return change


def relaid(num_experts, is_transposed=False, is_grouped=False):
    """The same adapter as PEFT 0.18 and Unsloth stored it, from PEFT's order today."""

    def change(tensors):
        for a_key in [key for key in tensors if "experts" in key and "lora_A" in key]:
            b_key = a_key.replace("lora_A", "lora_B")
            a = tensors[a_key].reshape(num_experts, -1, tensors[a_key].shape[1])
            b = tensors[b_key].reshape(len(tensors[b_key]), -1, num_experts)
            if is_transposed:
                a, b = b.transpose(2, 1, 0), a.transpose(2, 1, 0)
            tensors[a_key] = a.reshape(-1, a.shape[2])
            tensors[b_key] = (b.swapaxes(1, 2) if is_grouped else b).reshape(len(b), -1)
        return tensors

    return change


@pytest.mark.parametrize("name", CASES)
def test_matches_peft(name):
    assert error_of(*case_of(name)) < EXACT


@pytest.mark.parametrize(
    ("name", "num_experts"),
    [("experts-patterns", 5), ("experts-square", 5), ("experts-square-transposed", 4)],
)
def test_peft_before_0_19_stored_the_transpose(tmp_path, name, num_experts):
    source, case = case_of(name)
    old = rewritten(source, tmp_path, relaid(num_experts, True), peft_version="0.18.1")
    assert error_of(old, case) < EXACT


@pytest.mark.parametrize("version", [None, "0.18.2.dev0@UNKNOWN"])
def test_only_square_experts_need_the_version(tmp_path, version):
    source, case = case_of("experts-patterns")
    assert (
        error_of(rewritten(source, tmp_path, relaid(5, True), peft_version=version), case) < EXACT
    )
    source, case = case_of("experts-square")
    with pytest.raises(AdapterError, match=r"peft_version.*square"):
        error_of(rewritten(source, tmp_path, peft_version=version), case)


UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
GROUPED = {"lora_B_layout": "grouped_by_expert"}
BY_PARAMETER = {"parameters": {"gate_up_proj": GROUPED, "down_proj": GROUPED}}


@pytest.mark.parametrize(
    ("is_grouped", "config", "flag"),
    [
        (True, GROUPED, None),
        (True, GROUPED, "rank_major"),
        (True, {"unsloth_fused_expert_lora": BY_PARAMETER}, None),
        (True, UNSLOTH, "grouped_by_expert"),
        (True, {}, "grouped_by_expert"),
        (False, UNSLOTH, "rank_major"),
        (False, {"lora_B_layout": "rank_major"}, "grouped_by_expert"),
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_config_or_else_the_flag_gives_the_layout(
    tmp_path, is_transposed, is_grouped, config, flag
):
    source, case = case_of("experts-patterns")
    adapter = rewritten(source, tmp_path, relaid(5, is_transposed, is_grouped), **config)
    assert error_of(adapter, case, expert_lora_layout=flag) < EXACT


def test_an_unknown_layout_is_an_option_error():
    with pytest.raises(OptionError, match="grouped_by_expert"):
        engine_for(MODELS / "qwen3-moe", expert_lora_layout="2d")


def without(pattern):
    return lambda tensors: {k: v for k, v in tensors.items() if not re.search(pattern, k)}


def with_zeros(*names):
    return lambda tensors: tensors | {PREFIX + name: np.zeros((2, 2), "f4") for name in names}


@pytest.mark.parametrize(
    ("name", "change", "config", "cause"),
    [
        ("experts-patterns", None, UNSLOTH, "Unsloth.*--expert-lora-layout"),
        ("experts-patterns", None, {"lora_B_layout": "3d"}, "lora_B_layout"),
        ("experts-patterns", None, {"rank_pattern": {"gate.weight": 1}}, "5 experts of rank 2"),
        ("experts-patterns", without(r"experts\.lora_B"), {}, "half of a LoRA"),
        (
            "experts-patterns",
            with_zeros("model.layers.0.mlp.experts.lora_A.weight"),
            {},
            "neither gate_up_proj nor down_proj",
        ),
        (
            "experts-patterns",
            with_zeros("model.layers.0.mlp.experts.0.up_proj.lora_A.weight"),
            {},
            "different claims",
        ),
        (
            "experts-patterns",
            with_zeros("model.layers.0.mlp.experts.5.up_proj.lora_A.weight"),
            {},
            "matches no module",
        ),
        (
            "deltanet-saved",
            with_zeros("model.layers.0.linear_attn.conv1d.lora_A.weight"),
            {},
            "LoRA on a parameter",
        ),
        ("two-embeddings-added-tokens", without("per_layer"), {}, "embed_tokens_per_layer"),
        ("tower-convolution-3d", None, {"alora_invocation_tokens": [7]}, "tower in an aLoRA"),
        ("tower-saved-clipped", renamed("vision_tower.", "vision."), {}, "matches no module"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_cause(tmp_path, name, change, config, cause):
    source, case = case_of(name)
    adapter = rewritten(source, tmp_path, change or dict, **config)
    with pytest.raises(AdapterError, match=cause):
        engine_for(MODELS / case["model"]).load_adapter(adapter)


@pytest.mark.parametrize(
    ("model", "pattern", "replacement"),
    [
        ("gemma3", r"model\.vision_tower\.", "vision_tower.vision_model."),
        ("gemma3", r"model\.language_model\.", "language_model.model."),
        ("gemma4", r"\.linear\.lora", ".lora"),
        ("qwen3.5", r"model\.visual\.", "visual."),
        ("qwen3.5", r"\.language_model\.", "."),
    ],
)
def test_the_class_that_trained_it_does_not_matter(tmp_path, model, pattern, replacement):
    engine, source = engine_for(MODELS / model), ADAPTERS / f"{model}-all"
    adapters = (
        rewritten(source, tmp_path / "a"),
        rewritten(source, tmp_path / "b", renamed(pattern, replacement)),
    )
    assert len({engine.load_adapter(adapter).digest for adapter in adapters}) == 1


def as_unsloth(tensors):
    """gpt-oss and its adapter, with a linear layer for the router and for each expert."""
    split = {}
    for name, tensor in tensors.items():
        owner, is_expert, rest = name.partition(".experts.")
        if not is_expert:
            split[name.replace(".router.", ".router.linear.")] = tensor
            continue
        if "lora" in rest:  # PEFT wraps the layer twice, and gate_up_proj is the inner parameter
            projection = "gate_up_proj" if rest.startswith("base_layer") else "down_proj"
            leaf = rest.removeprefix("base_layer.")
            experts = np.split(tensor, 4) if "A" in leaf else [tensor[:, i::4] for i in range(4)]
        else:
            projection = rest.removesuffix("_bias")
            leaf, experts = "weight" if projection == rest else "bias", [e.T for e in tensor]
        split |= {f"{owner}.experts.{projection}s.{i}.{leaf}": e for i, e in enumerate(experts)}
    return split


def test_unsloths_gpt_oss_and_its_adapters_mix_with_the_published_layout(tmp_path):
    source, case = case_of("gpt-oss-all", "gpt-oss")
    model = edited_copy(MODELS / "gpt-oss", tmp_path / "model", {})
    write_tensors(model / "model.safetensors", as_unsloth(read_tensors(model)))
    adapter = rewritten(source, tmp_path / "adapter", as_unsloth, target_parameters=None)
    assert error_of(adapter, case, model) < EXACT
    assert error_of(adapter, case) < EXACT
    assert error_of(source, case, model) < EXACT


def test_tensors_for_a_tower_that_is_not_served_are_noted():
    source, case = case_of("gemma3-all", "gemma3")
    assert error_of(source, case, language_model_only=True) < EXACT
    adapter = engine_for(MODELS / "gemma3", language_model_only=True).load_adapter(source)
    (warning,) = adapter.warnings
    assert "no effect because only the language model is served" in warning


READERS = {
    "input_layernorm": r"self_attn\.[qkv]_proj|linear_attn\.in_proj_\w+",
    "mlp_norm": r"(mlp|feed_forward)\.(.*(gate|up)_proj|gate|router|shared_expert_gate)",
}


def rescaled(model, folder):
    """A float32 copy that computes the same, with random scales after the norms and each up."""
    tensors, random = read_tensors(MODELS / model), np.random.default_rng(0)
    matrices = {name.removesuffix(".weight"): t for name, t in tensors.items() if t.ndim == 2}
    for name, tensor in tensors.items():
        matrices |= projections(name, tensor)
    one = model.startswith(("qwen3.5", "gemma3"))
    mlp_norm = "pre_feedforward_layernorm" if "gemma3" in model else "post_attention_layernorm"

    def draw(size):
        return np.exp2(random.uniform(-2, 2, size)).astype("f4")

    for name, weight in tensors.items():
        layer, _, norm = name.removesuffix(".weight").rpartition(".")
        if norm in ("input_layernorm", mlp_norm) and "vis" not in layer:
            scales = draw(len(weight))
            weight[:] = (weight + one) / scales - one
            readers = re.compile(rf"{layer}\.({READERS.get(norm, READERS['mlp_norm'])})")
            for module in filter(readers.fullmatch, matrices):
                matrices[module] *= scales
    for module, up in matrices.items():
        if module.endswith(".up_proj") and "vis" not in module:
            scales = draw(len(up))
            up /= scales[:, None]
            matrices[module.replace("up_proj", "down_proj")] *= scales
    shutil.copytree(MODELS / model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    # Quantizers save under the names of their own version of transformers.
    names = {re.sub(r"^language_model\.model\.", "model.language_model.", k): k for k in tensors}
    write_tensors(folder / "model.safetensors", {new: tensors[old] for new, old in names.items()})
    return folder


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("experts-patterns", None),
        ("experts-saved-transposed", None),
        ("deltanet-saved", None),
        ("qwen3-moe-fused-018", "qwen3-moe"),
        ("qwen3.5-moe-all", "qwen3.5-moe"),
        ("qwen3.5-dora-norms", "qwen3.5"),
        ("llama4-all", "llama4"),
        ("gemma3-all", "gemma3"),
        ("qwen2.5-vl-all", "qwen2.5-vl"),
        ("qwen3-vl-moe-all", "qwen3-vl-moe"),
    ],
)
def test_a_moved_adapter_and_its_export_do_what_peft_did_on_the_original(tmp_path, name, model):
    source, case = case_of(name, model)
    original, served = MODELS / case["model"], rescaled(case["model"], tmp_path / "served")
    source = rewritten(source, tmp_path / "float32")
    engine, export = engine_for(served), tmp_path / "export"
    export.mkdir()
    scales = engine.fit_channel_scales(original)
    moved = engine.write_moved_adapter(source, scales, export, "served")
    assert not moved.warnings
    assert engine.load_adapter(export).digest == moved.digest
    shapes = [{k: v.shape for k, v in read_tensors(each).items()} for each in (source, export)]
    assert shapes[0] == shapes[1]
    assert error_of(export, case, served) < EXACT < 0.1 < error_of(source, case, served)


@pytest.mark.parametrize("name", ["qwen3.5-moe-all", "qwen3.5-moe-separate"])
def test_moving_undoes_what_a_real_awq_did(tmp_path, name):
    source, case = case_of(name, "qwen3.5-moe")
    original = MODELS / case["model"]
    served = edited_copy(FIXTURES / "smoothed/qwen3.5-moe", edited_copy(original, tmp_path, {}), {})
    moved = error_of(source, case, served, lora_base_model=original)
    assert moved < error_of(source, case, served, lora_rebase="off") / 2


def fit_on_excerpt(engine, model, folder):
    folder.mkdir()
    write_excerpt(Snapshot(model, MODELS / model, None), engine.original_parts(), folder)
    return engine.fit_channel_scales(folder)


@pytest.mark.parametrize("model", ["qwen3-moe", "qwen3.5-moe", "gemma3"])
def test_an_excerpt_has_experts_and_wrapped_names(tmp_path, model):
    engine = engine_for(rescaled(model, tmp_path / "served"))
    fits = (
        fit_on_excerpt(engine, model, tmp_path / "part"),
        engine.fit_channel_scales(MODELS / model),
    )
    adapters = [engine.load_adapter(ADAPTERS / f"{model}-all", scales) for scales in fits]
    assert adapters[0].is_moved
    assert adapters[0].digest == adapters[1].digest


def test_a_fold_that_cannot_be_fitted_is_reported_to_the_adapters_that_it_concerns(tmp_path):
    engine = engine_for(rescaled("llama4", tmp_path / "served"))
    fit_on_excerpt(engine, "llama4", tmp_path / "part").save(tmp_path / "scales")
    scales = engine.load_channel_scales(tmp_path / "scales")
    assert "could not be fitted" in scales.summary
    (warning,) = engine.load_adapter(ADAPTERS / "llama4-all", scales).warnings
    assert re.search(r"could not be fitted.*experts\.0\.up_proj.*--lora-base-model", warning)
    assert not engine.load_adapter(ADAPTERS / "llama4-unwrapped", scales).warnings
