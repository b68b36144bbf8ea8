"""The shapes of Llama models: their config, seeded random weights, and the work of running them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bench.models.random_values import Floats, random_matrix

EMBEDDING = "model.embed_tokens"
NUM_ADAPTERS = 8
LORA_RANK = 16
GROUP_SIZE = 128
BYTES_PER_WEIGHT = (4 + (16 + 4) / GROUP_SIZE) / 8  # in AWQ, with a group's scale and zero point
CACHE_BYTES_PER_VALUE = 2


@dataclass(frozen=True)
class Llama:
    name: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    head_dim: int
    is_tied: bool
    vocab_size: int = 128_256
    num_heads: int = 32
    num_kv_heads: int = 8
    max_positions: int = 131_072
    rope_theta: float = 500_000.0
    rms_norm_eps: float = 1e-5

    def cut(self, num_layers: int | None) -> "Llama":
        """Cuts the vocabulary in proportion, so that the head keeps its share of the work."""
        if num_layers is None or num_layers >= self.num_layers:
            return self
        name = f"{self.name}-{num_layers}-layers"
        vocab_size = self.vocab_size * num_layers // self.num_layers
        return replace(self, name=name, num_layers=num_layers, vocab_size=vocab_size)

    @property
    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "float16",
            "num_hidden_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.max_positions,
            "rope_theta": self.rope_theta,
            "rms_norm_eps": self.rms_norm_eps,
            "hidden_act": "silu",
            "tie_word_embeddings": self.is_tied,
        }

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each projection in a layer."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
        }

    def embedding(self) -> Floats:
        return random_matrix(EMBEDDING, (self.vocab_size, self.hidden_size))

    def norms(self) -> Iterator[tuple[str, Floats]]:
        ones = np.ones(self.hidden_size, np.float32)
        yield "model.norm", ones
        for layer in range(self.num_layers):
            yield f"model.layers.{layer}.input_layernorm", ones
            yield f"model.layers.{layer}.post_attention_layernorm", ones

    def linear_shapes(self) -> Iterator[tuple[str, tuple[int, int]]]:
        for layer in range(self.num_layers):
            for projection, shape in self.projections.items():
                yield f"model.layers.{layer}.{projection}", shape

    def linears(self) -> Iterator[tuple[str, Floats]]:
        for module, shape in self.linear_shapes():
            yield module, random_matrix(module, shape)

    def lora_factors(self, index: int) -> Iterator[tuple[str, Floats, Floats]]:
        """Yields each module with its A, [rank, inputs], and its B, [outputs, rank]."""
        for module, (outputs, inputs) in self.linear_shapes():
            a = random_matrix(f"{index}/{module}/A", (LORA_RANK, inputs))
            yield module, a, random_matrix(f"{index}/{module}/B", (outputs, LORA_RANK))

    @property
    def layer_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.projections.values())

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def cached_values(self) -> int:
        """Keys and values of one token in one layer."""
        return 2 * self.num_kv_heads * self.head_dim

    def held_bytes(self, num_tokens: int) -> float:
        """Of the layers, an int8 head and the cache. One step of decode reads them all."""
        cache = num_tokens * self.cached_values * CACHE_BYTES_PER_VALUE
        return self.num_layers * (self.layer_weights * BYTES_PER_WEIGHT + cache) + self.head_weights

    def linear_work(self, prompt_length: int, output_length: int = 1) -> int:
        """Multiply-adds. Of a token that nothing is sampled after, the last layer needs only the
        keys and values."""
        unread = (self.num_layers - 1) * self.layer_weights + self.cached_values * self.hidden_size
        read = self.num_layers * self.layer_weights + self.head_weights
        return (prompt_length - 1) * unread + output_length * read

    def attention_work(self, prompt_length: int, output_length: int = 1) -> int:
        """Multiply-adds of each query with the keys and values up to its own."""
        unread = (self.num_layers - 1) * sum(range(prompt_length))
        read = self.num_layers * sum(range(prompt_length, prompt_length + output_length))
        return 2 * self.hidden_size * (unread + read)

    def work(self, prompt_length: int, output_length: int = 1) -> int:
        lengths = prompt_length, output_length
        return self.linear_work(*lengths) + self.attention_work(*lengths)


LLAMA_1B = Llama("llama-3.2-1b", 16, 2048, 8192, head_dim=64, is_tied=True)
LLAMA_8B = Llama("llama-3.1-8b", 32, 4096, 14_336, head_dim=128, is_tied=False)
