"""Each family knows the places where AWQ and SmoothQuant can fold channel scales."""

import re

import numpy as np
import pytest
from peft_cases import EXACT, case_of, engine_for, error_of
from repack import CONV1D, read_tensors
from support import MODELS, edited_copy

from bench.models.tensor_files import write_tensors

# A fold divides a module's outputs and multiplies its readers' inputs. Each is a pattern for the
# module, and one for its readers in which \1 is that pattern's group.
QKV = (r"(.*)input_layernorm", r"\1self_attn.[qkv]_proj")
UP = (r"(.*)up_proj", r"\1down_proj")
MLP = (r"(.*)post_attention_layernorm", r"\1mlp.(.*(gate|up)_proj|gate|shared_expert_gate)")
W3 = (r"(.*)w3", r"\1w2")
FOLDS = {
    "deepseek-v3": [
        (r"(.*)input_layernorm", r"\1self_attn.(q_a_proj|kv_a_proj_with_mqa)"),
        (r"(.*_)a_layernorm", r"\1b_proj"),
        MLP,
        UP,
    ],
    "gemma2": [QKV, (r"(.*)pre_feedforward_layernorm", MLP[1]), UP],
    "glm4-moe": [QKV, MLP, UP],
    "gpt2": [(r"(.*)ln_1", r"\1attn.c_attn"), (r"(.*)ln_2", r"\1mlp.c_fc")],
    "gpt-oss": [QKV],
    "granite": [QKV, MLP, UP],
    "granite-hybrid-dense": [
        (r"(.*)input_layernorm", r"\1(self_attn.[qkv]_proj|mamba.in_proj)"),
        (r"(.*)post_attention_layernorm", r"\1shared_mlp.input_linear"),
    ],
    "lfm2": [
        (r"(.*)operator_norm", r"\1(self_attn.[qkv]_proj|conv.in_proj)"),
        (r"(.*)ffn_norm", r"\1feed_forward.w[13]"),
        W3,
    ],
    "mixtral": [QKV, (r"(.*)post_attention_layernorm", r"\1block_sparse_moe.(gate|.*w[13])"), W3],
    "muse-glimmer": [
        (r"(.*)input_layernorm", r"\1self_attn.([qkv]|gate)_proj"),
        (r"(.*)pre_feedforward_layernorm", MLP[1]),
        UP,
    ],
    "nemotron-h": [(r"(.*\d\.)norm", r"\1mixer.(([qkv]|in|.*up)_proj|gate)")],
    "olmo3": [UP],
    "qwen3-next": [
        (r"(.*)input_layernorm", r"\1(self_attn.[qkv]_proj|linear_attn.in_proj_.*)"),
        MLP,
        UP,
    ],
}
OFFSET_NORMS = ("gemma2", "muse-glimmer", "qwen3-next")  # which multiply by 1 + w


def rescaled(model, folder):
    """A float32 copy that computes the same, with random scales in each of its folds."""
    tensors, random = read_tensors(MODELS / model), np.random.default_rng(0)
    weights = {
        name.removesuffix(".weight"): tensor.T if CONV1D.search(name) else tensor
        for name, tensor in tensors.items()
    }
    for source, readers in FOLDS[model]:
        matches = [match for name in weights if (match := re.fullmatch(source, name))]
        assert matches
        for match in matches:
            rows = weights[match[0]].T
            scales = np.exp2(random.uniform(-2, 2, rows.shape[-1])).astype("f4")
            one = rows.ndim == 1 and model in OFFSET_NORMS
            rows[:] = (rows + one) / scales - one
            if f"{match[0]}.bias" in weights:
                weights[f"{match[0]}.bias"] /= scales
            for name in filter(re.compile(match.expand(readers)).fullmatch, weights):
                weights[name] *= scales
    write_tensors(edited_copy(MODELS / model, folder, {}) / "model.safetensors", tensors)
    return folder


ADAPTERS = [(f"{model}-all", model) for model in FOLDS] + [
    ("conv1d-saved", "gpt2"),
    ("gpt2-dora", "gpt2"),
    ("deepseek-v3-dora", "deepseek-v3"),
    ("latent-saved", "deepseek-v3"),
    ("mamba-norms-dora", "nemotron-h"),
    ("mixtral-fused", "mixtral"),
    ("router-saved-corrected", "glm4-moe"),
    ("short-convolution-saved", "lfm2"),
]


@pytest.mark.parametrize(("name", "model"), ADAPTERS)
def test_a_rebased_adapter_does_what_peft_did_on_the_original(tmp_path, name, model):
    source, case = case_of(name, model)
    served, export = rescaled(model, tmp_path / "served"), tmp_path / "export"
    export.mkdir()
    engine = engine_for(served)
    scales = engine.fit_channel_scales(MODELS / model)
    assert not engine.write_moved_adapter(source, scales, export, "served").warnings
    assert error_of(export, case, served) < EXACT < 0.1 < error_of(source, case, served)
