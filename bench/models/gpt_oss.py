"""Four of gpt-oss-20b's 24 layers, stored as OpenAI and llama.cpp's authors publish them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.models.coded import Coded, Coding, Config, Shape, Weight, linear, norm, repeating_experts
from bench.models.random_values import random_matrix


def attention(config: Config, index: int) -> Iterator[Weight]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    for name, gguf_name, outputs, inputs in [
        ("self_attn.q_proj", "attn_q", queries, hidden),
        ("self_attn.k_proj", "attn_k", keys, hidden),
        ("self_attn.v_proj", "attn_v", keys, hidden),
        ("self_attn.o_proj", "attn_output", hidden, queries),
    ]:
        yield linear(index, name, gguf_name, outputs, inputs, Coding.INT8)
        yield Weight(f"{name}.bias", f"{gguf_name}.bias", np.zeros(outputs, np.float32))
    yield Weight("self_attn.sinks", "attn_sinks.weight", np.ones(heads, np.float32))


def experts(config: Config, index: int) -> Iterator[Weight]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    count = config["num_local_experts"]
    router = random_matrix(f"{index}/router", (count, hidden))
    yield Weight("mlp.router.weight", "ffn_gate_inp.weight", router)
    yield Weight("mlp.router.bias", "ffn_gate_inp.bias", np.zeros(count, np.float32))
    both = Coded("gate_up", (2 * width, hidden), Coding.MXFP4)
    yield Weight("mlp.experts.gate_up_proj", None, repeating_experts(both, count))
    yield Weight("mlp.experts.gate_up_proj_bias", None, np.zeros((count, 2 * width), np.float32))
    for part, rows in {"gate": lambda codes: codes[::2], "up": lambda codes: codes[1::2]}.items():
        halves = repeating_experts(replace(both, arrange=rows), count)
        yield Weight(None, f"ffn_{part}_exps.weight", halves)
        yield Weight(None, f"ffn_{part}_exps.bias", np.zeros((count, width), np.float32))
    down = repeating_experts(Coded("down", (hidden, width), Coding.MXFP4), count)
    yield Weight("mlp.experts.down_proj", "ffn_down_exps.weight", down)
    biases = np.zeros((count, hidden), np.float32)
    yield Weight("mlp.experts.down_proj_bias", "ffn_down_exps.bias", biases)


def layer(config: Config, index: int) -> Iterator[Weight]:
    yield norm("input_layernorm", "attn_norm", config["hidden_size"])
    yield from attention(config, index)
    yield norm("post_attention_layernorm", "post_attention_norm", config["hidden_size"])
    yield from experts(config, index)


SHAPES = {
    "gpt-oss": Shape(
        {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 128,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "vocab_size": 33_536,
            "tie_word_embeddings": False,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000.0,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
        "gpt-oss",
        {
            "expert_count": 32,
            "expert_used_count": 4,
            "expert_feed_forward_length": 2880,
            "attention.sliding_window": 128,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
        layer,
        tables=Coding.INT8,
        format="mxfp4",
        gguf_type="MXFP4",
    )
}
