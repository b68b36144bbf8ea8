"""Llama-3.2-1B's shape, and seeded random weights for it under Hugging Face's names."""

import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

NAME = "llama-3.2-1b"
NUM_LAYERS = 16
HIDDEN_SIZE = 2048
INTERMEDIATE_SIZE = 8192
NUM_HEADS = 32
NUM_KV_HEADS = 8
HEAD_DIM = 64
VOCAB_SIZE = 128_256
MAX_POSITIONS = 131_072
ROPE_THETA = 500_000.0
RMS_NORM_EPS = 1e-5

# The last 256 tokens are special.
BOS_ID = 128_000
EOS_ID = 128_001

NUM_ADAPTERS = 8
LORA_RANK = 16

EMBEDDING = "model.embed_tokens"  # also the head


def projections(hidden: int, intermediate: int, head_dim: int) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each projection in a layer."""
    return {
        "self_attn.q_proj": (NUM_HEADS * head_dim, hidden),
        "self_attn.k_proj": (NUM_KV_HEADS * head_dim, hidden),
        "self_attn.v_proj": (NUM_KV_HEADS * head_dim, hidden),
        "self_attn.o_proj": (hidden, NUM_HEADS * head_dim),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }


PROJECTIONS = projections(HIDDEN_SIZE, INTERMEDIATE_SIZE, HEAD_DIM)


def random_matrix(seed: str, shape: tuple[int, int]) -> Floats:
    """Returns values of deviation 0.02, which keeps every activation near 1 behind a unit norm."""
    values = np.random.default_rng(zlib.crc32(seed.encode())).random(shape, dtype=np.float32)
    values -= 0.5
    values *= 0.02 * 12**0.5
    return values


def embedding() -> Floats:
    return random_matrix(EMBEDDING, (VOCAB_SIZE, HIDDEN_SIZE))


def norms() -> Iterator[tuple[str, Floats]]:
    ones = np.ones(HIDDEN_SIZE, np.float32)
    yield "model.norm", ones
    for layer in range(NUM_LAYERS):
        yield f"model.layers.{layer}.input_layernorm", ones
        yield f"model.layers.{layer}.post_attention_layernorm", ones


def linear_shapes() -> Iterator[tuple[str, tuple[int, int]]]:
    for layer in range(NUM_LAYERS):
        for projection, shape in PROJECTIONS.items():
            yield f"model.layers.{layer}.{projection}", shape


def linears() -> Iterator[tuple[str, Floats]]:
    for module, shape in linear_shapes():
        yield module, random_matrix(module, shape)


def lora_factors(index: int) -> Iterator[tuple[str, Floats, Floats]]:
    """Yields each module with its A, [rank, inputs], and its B, [outputs, rank]."""
    for module, (outputs, inputs) in linear_shapes():
        a = random_matrix(f"{index}/{module}/A", (LORA_RANK, inputs))
        yield module, a, random_matrix(f"{index}/{module}/B", (outputs, LORA_RANK))
