"""Four of DeepSeek-V3's 58 layers that route, each with 32 of its 256 experts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.models.coded import Coded, Codes, Config, Shape, Weight, linear, norm, repeating_experts
from bench.models.random_values import random_matrix


def latent_attention(config: Config, index: int) -> Iterator[Weight]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotated, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    yield linear(index, "self_attn.q_a_proj", "attn_q_a", q_rank, hidden)
    yield norm("self_attn.q_a_layernorm", "attn_q_a_norm", q_rank)
    yield linear(index, "self_attn.q_b_proj", "attn_q_b", heads * (plain + rotated), q_rank)
    yield linear(index, "self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", kv_rank + rotated, hidden)
    yield norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", kv_rank)
    yield linear(index, "self_attn.o_proj", "attn_output", hidden, heads * value)

    # llama.cpp keeps kv_b_proj by head, with the keys' part transposed.
    def keys(codes: Codes) -> Codes:
        return codes.reshape(heads, -1, kv_rank)[:, :plain].swapaxes(1, 2)

    def values(codes: Codes) -> Codes:
        return codes.reshape(heads, -1, kv_rank)[:, plain:]

    both = Coded(f"{index}/kv_b_proj", (heads * (plain + value), kv_rank))
    yield Weight("self_attn.kv_b_proj.weight", None, both)
    yield Weight(None, "attn_k_b.weight", replace(both, arrange=keys))
    yield Weight(None, "attn_v_b.weight", replace(both, arrange=values))


def layer(config: Config, index: int) -> Iterator[Weight]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count = config["n_routed_experts"]
    yield norm("input_layernorm", "attn_norm", hidden)
    yield from latent_attention(config, index)
    yield norm("post_attention_layernorm", "ffn_norm", hidden)
    router = random_matrix(f"{index}/router", (count, hidden))
    yield Weight("mlp.gate.weight", "ffn_gate_inp.weight", router)
    corrections = np.zeros(count, np.float32)
    yield Weight("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", corrections)
    for part in ("gate", "up", "down"):
        size = (hidden, width) if part == "down" else (width, hidden)
        experts = repeating_experts(Coded(part, size), count)
        yield Weight(f"mlp.experts.{{}}.{part}_proj.weight", f"ffn_{part}_exps.weight", experts)
        yield linear(index, f"mlp.shared_experts.{part}_proj", f"ffn_{part}_shexp", *size)


SHAPES = {
    "deepseek-v3": Shape(
        {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": "deepseek_v3",
            "num_hidden_layers": 4,
            "first_k_dense_replace": 0,
            "hidden_size": 7168,
            "intermediate_size": 18_432,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 32,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "n_group": 8,
            "topk_group": 4,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "num_attention_heads": 128,
            "num_key_value_heads": 128,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "vocab_size": 8448,
            "tie_word_embeddings": False,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
        },
        "deepseek2",
        {
            "leading_dense_block_count": 0,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": 1536,
            "attention.kv_lora_rank": 512,
            "attention.key_length": 512 + 64,
            "attention.value_length": 512,
            "attention.key_length_mla": 128 + 64,
            "attention.value_length_mla": 128,
            "rope.dimension_count": 64,
            "expert_feed_forward_length": 2048,
            "expert_count": 32,
            "expert_shared_count": 1,
            "expert_used_count": 8,
            "expert_group_count": 8,
            "expert_group_used_count": 4,
            "expert_gating_func": 2,  # sigmoid
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
        },
        layer,
    )
}
