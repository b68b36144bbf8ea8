"""Ten of the 40 layers of Granite 4.0-H Micro, and eight of the 16 of LFM2-1.2B."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.models.coded import Coded, Config, Shape, Weight, linear, norm
from bench.models.random_values import random_matrix

GRANITE_LAYERS = ["mamba"] * 5 + ["attention"] + ["mamba"] * 4
LFM2_LAYERS = ["conv", "conv", "full_attention"] * 2 + ["conv", "full_attention"]


def attention(config: Config, index: int, output_name: str) -> Iterator[Weight]:
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    yield linear(index, "self_attn.q_proj", "attn_q", hidden, hidden)
    yield linear(index, "self_attn.k_proj", "attn_k", keys, hidden)
    yield linear(index, "self_attn.v_proj", "attn_v", keys, hidden)
    yield linear(index, f"self_attn.{output_name}", "attn_output", hidden, hidden)


def convolution(index: int, name: str, gguf_name: str, channels: int, num_taps: int) -> Weight:
    taps = 25 * random_matrix(f"{index}/{name}", (channels, num_taps))
    return Weight(f"{name}.weight", f"{gguf_name}.weight", taps[:, None], taps)


def mamba(config: Config, index: int) -> Iterator[Weight]:
    """For one group."""
    hidden, heads = config["hidden_size"], config["mamba_n_heads"]
    width = heads * config["mamba_d_head"]
    channels = width + 2 * config["mamba_d_state"]
    yield linear(index, "mamba.in_proj", "ssm_in", width + channels + heads, hidden)
    yield convolution(index, "mamba.conv1d", "ssm_conv1d", channels, config["mamba_d_conv"])
    yield Weight("mamba.conv1d.bias", "ssm_conv1d.bias", np.zeros(channels, np.float32))
    yield Weight("mamba.dt_bias", "ssm_dt.bias", np.zeros(heads, np.float32))
    log_rates, ones = np.linspace(-4, 0, heads, dtype=np.float32), np.ones(width, np.float32)
    yield Weight("mamba.A_log", "ssm_a", log_rates, -np.exp(log_rates)[:, None])
    yield Weight("mamba.D", "ssm_d", ones[:heads], ones[:heads, None])
    yield Weight("mamba.norm.weight", "ssm_norm.weight", ones, ones[None])
    yield linear(index, "mamba.out_proj", "ssm_out", hidden, width)


def granite_layer(config: Config, index: int) -> Iterator[Weight]:
    hidden, width = config["hidden_size"], config["shared_intermediate_size"]
    is_mamba = config["layer_types"][index] == "mamba"
    yield norm("input_layernorm", "attn_norm", hidden)
    yield from mamba(config, index) if is_mamba else attention(config, index, "o_proj")
    yield norm("post_attention_layernorm", "ffn_norm", hidden)
    both = Coded(f"{index}/input_linear", (2 * width, hidden))
    yield Weight("shared_mlp.input_linear.weight", None, both)
    yield Weight(None, "ffn_gate.weight", replace(both, arrange=lambda codes: codes[:width]))
    yield Weight(None, "ffn_up.weight", replace(both, arrange=lambda codes: codes[width:]))
    yield linear(index, "shared_mlp.output_linear", "ffn_down", hidden, width)


def lfm2_layer(config: Config, index: int) -> Iterator[Weight]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    yield norm("operator_norm", "attn_norm", hidden)
    if config["layer_types"][index] == "conv":
        yield linear(index, "conv.in_proj", "shortconv.in_proj", 3 * hidden, hidden)
        yield convolution(index, "conv.conv", "shortconv.conv", hidden, config["conv_L_cache"])
        yield linear(index, "conv.out_proj", "shortconv.out_proj", hidden, hidden)
    else:
        yield from attention(config, index, "out_proj")
        head = hidden // config["num_attention_heads"]
        yield norm("self_attn.q_layernorm", "attn_q_norm", head)
        yield norm("self_attn.k_layernorm", "attn_k_norm", head)
    yield norm("ffn_norm", "ffn_norm", hidden)
    yield linear(index, "feed_forward.w1", "ffn_gate", width, hidden)
    yield linear(index, "feed_forward.w3", "ffn_up", width, hidden)
    yield linear(index, "feed_forward.w2", "ffn_down", hidden, width)


SHAPES = {
    "granite-4.0-h": Shape(
        {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "model_type": "granitemoehybrid",
            "num_hidden_layers": len(GRANITE_LAYERS),
            "layer_types": GRANITE_LAYERS,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "shared_intermediate_size": 8192,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "position_embedding_type": "nope",
            "mamba_n_heads": 64,
            "mamba_d_head": 64,
            "mamba_d_state": 128,
            "mamba_n_groups": 1,
            "mamba_d_conv": 4,
            "attention_multiplier": 1 / 64,
            "embedding_multiplier": 12,
            "residual_multiplier": 0.22,
            "logits_scaling": 8,
            "vocab_size": 25_088,
            "tie_word_embeddings": True,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
        },
        "granitehybrid",
        {
            "attention.head_count_kv": [8 * (kind != "mamba") for kind in GRANITE_LAYERS],
            "rope.scaling.finetuned": False,  # which turns RoPE off
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 64 * 64,
            "ssm.state_size": 128,
            "ssm.time_step_rank": 64,
            "ssm.group_count": 1,
            "attention.scale": 1 / 64,
            "embedding_scale": 12.0,
            "residual_scale": 0.22,
            "logit_scale": 8.0,
        },
        granite_layer,
    ),
    "lfm2": Shape(
        {
            "architectures": ["Lfm2ForCausalLM"],
            "model_type": "lfm2",
            "num_hidden_layers": len(LFM2_LAYERS),
            "layer_types": LFM2_LAYERS,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "block_auto_adjust_ff_dim": False,
            "conv_L_cache": 3,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 32_768,
            "tie_word_embeddings": True,
            "max_position_embeddings": 128_000,
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
        },
        "lfm2",
        {
            "attention.head_count_kv": [8 * (kind != "conv") for kind in LFM2_LAYERS],
            "attention.layer_norm_rms_epsilon": 1e-5,
            "shortconv.l_cache": 3,
        },
        lfm2_layer,
        last_norm=("model.embedding_norm", "token_embd_norm"),
    ),
}
