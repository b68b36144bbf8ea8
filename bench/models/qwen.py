"""The shapes of Qwen3.5, which has recurrent layers, and of Qwen3's mixture of experts."""

from collections.abc import Iterator

import numpy as np

from bench.models.coded import Coded, Config, Shape, Weight, linear, norm
from bench.models.random_values import random_matrix


def attention(config: Config, index: int, is_qwen35: bool) -> Iterator[Weight]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield linear(index, "self_attn.q_proj", "attn_q", queries * (2 if is_qwen35 else 1), hidden)
    yield linear(index, "self_attn.k_proj", "attn_k", keys, hidden)
    yield linear(index, "self_attn.v_proj", "attn_v", keys, hidden)
    yield linear(index, "self_attn.o_proj", "attn_output", hidden, queries)
    yield norm("self_attn.q_norm", "attn_q_norm", head, is_qwen35)
    yield norm("self_attn.k_norm", "attn_k_norm", head, is_qwen35)


def delta_net(config: Config, index: int) -> Iterator[Weight]:
    """For as many key heads as value heads, of one size."""
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    width = heads * config["linear_value_head_dim"]
    yield linear(index, "linear_attn.in_proj_qkv", "attn_qkv", 3 * width, hidden)
    yield linear(index, "linear_attn.in_proj_z", "attn_gate", width, hidden)
    yield linear(index, "linear_attn.in_proj_b", "ssm_beta", heads, hidden)
    yield linear(index, "linear_attn.in_proj_a", "ssm_alpha", heads, hidden)
    yield linear(index, "linear_attn.out_proj", "ssm_out", hidden, width)
    yield norm("linear_attn.norm", "ssm_norm", width // heads, is_offset=False)
    taps = 25 * random_matrix(f"{index}/conv", (3 * width, config["linear_conv_kernel_dim"]))
    yield Weight("linear_attn.conv1d.weight", "ssm_conv1d.weight", taps[:, None], taps)
    log_rates = np.linspace(-4, 0, heads, dtype=np.float32)
    yield Weight("linear_attn.A_log", "ssm_a", log_rates, -np.exp(log_rates))
    yield Weight("linear_attn.dt_bias", "ssm_dt.bias", np.zeros(heads, np.float32))


def qwen35_layer(config: Config, index: int) -> Iterator[Weight]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    is_full = (index + 1) % config["full_attention_interval"] == 0
    yield norm("input_layernorm", "attn_norm", hidden, is_offset=True)
    yield from attention(config, index, is_qwen35=True) if is_full else delta_net(config, index)
    yield norm("post_attention_layernorm", "post_attention_norm", hidden, is_offset=True)
    yield linear(index, "mlp.gate_proj", "ffn_gate", width, hidden)
    yield linear(index, "mlp.up_proj", "ffn_up", width, hidden)
    yield linear(index, "mlp.down_proj", "ffn_down", hidden, width)


def moe_layer(config: Config, index: int) -> Iterator[Weight]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    num_experts = config["num_experts"]
    yield norm("input_layernorm", "attn_norm", hidden, is_offset=False)
    yield from attention(config, index, is_qwen35=False)
    yield norm("post_attention_layernorm", "ffn_norm", hidden, is_offset=False)
    router = random_matrix(f"{index}/router", (num_experts, hidden))
    yield Weight("mlp.gate.weight", "ffn_gate_inp.weight", router)
    for part in ("gate", "up", "down"):
        size = (hidden, width) if part == "down" else (width, hidden)
        experts = [Coded(f"{index}/{part}/{expert}", size) for expert in range(num_experts)]
        yield Weight(f"mlp.experts.{{}}.{part}_proj.weight", f"ffn_{part}_exps.weight", experts)


SHAPES = {
    "qwen3.5-0.8b": Shape(
        {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 24,
            "full_attention_interval": 4,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "vocab_size": 248_320,
            "tie_word_embeddings": True,
            "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
        "qwen35",
        {
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 16 * 128,
            "ssm.state_size": 128,
            "ssm.time_step_rank": 16,
            "ssm.group_count": 16,
        },
        qwen35_layer,
        has_offset_norms=True,
    ),
    # Four of Qwen3-30B-A3B's 48 layers, with the vocabulary cut so that the head keeps its share.
    "qwen3-moe": Shape(
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_hidden_layers": 4,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "vocab_size": 12_800,
            "tie_word_embeddings": False,
            "max_position_embeddings": 40_960,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
        },
        "qwen3moe",
        {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768},
        moe_layer,
    ),
}
