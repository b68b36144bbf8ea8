"""Models whose seeded weights are born quantized, so that both servers hold the same values."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.models.random_values import Floats

Config = dict[str, Any]
Codes = NDArray[np.uint8]
E2M1_RMS = 2.9
NUM_DISTINCT_EXPERTS = 3


class Coding(Enum):
    INT4 = "W4A16 for graft, Q4_0 for llama.cpp"
    INT6 = "float16 for graft, Q6_K for llama.cpp"
    INT8 = "bfloat16 for graft, Q8_0 for llama.cpp"
    MXFP4 = "MXFP4 for both"


@dataclass(frozen=True)
class Coded:
    """A matrix of random codes and one scale. An integer code stands for (code - zero) * scale."""

    seed: str
    shape: tuple[int, int]
    coding: Coding = Coding.INT4
    deviation: float = 0.02
    arrange: Callable[[Codes], Codes] | None = None  # takes the part that a GGUF tensor holds

    @property
    def zero(self) -> int:
        return {Coding.INT6: 32, Coding.INT8: 128}.get(self.coding, 8)

    @property
    def scale(self) -> float:
        rms = E2M1_RMS if self.coding is Coding.MXFP4 else self.zero / 3**0.5
        return 2.0 ** round(math.log2(self.deviation / rms))

    @property
    def exponent(self) -> int:
        """The scale in E8M0."""
        return 127 + int(math.log2(self.scale))

    def codes(self) -> Codes:
        """Their values' mean is 0. With any other, all tokens would pick the same experts."""
        random = np.random.default_rng(zlib.crc32(self.seed.encode()))
        words = random.bit_generator.random_raw(self.shape[0] * self.shape[1] // 8)
        codes: Codes = words.view(np.uint8).reshape(self.shape) & np.uint8(2 * self.zero - 1)
        codes |= (codes == 0) * np.uint8(self.zero)
        return self.arrange(codes) if self.arrange else codes


@dataclass(frozen=True)
class Weight:
    """One tensor. It has no name in a format that lacks it."""

    name: str | None
    gguf_name: str | None
    value: Floats | Coded | list[Coded]  # a list has an expert each; {} in its name is the index
    gguf_value: Floats | None = None  # where the two conventions differ


@dataclass(frozen=True)
class Shape:
    config: Config
    gguf_architecture: str
    gguf_settings: Config
    layer: Callable[[Config, int], Iterator[Weight]]  # with names relative to the layer
    has_offset_norms: bool = False  # which multiply by 1 + w
    last_norm: tuple[str, str] = ("model.norm", "output_norm")
    tables: Coding = Coding.INT6  # the embedding and the head
    format: str = "w4a16"
    gguf_type: str = "Q4_0"

    def weights(self) -> Iterator[Weight]:
        table = (self.config["vocab_size"], self.config["hidden_size"])
        is_tied = self.config["tie_word_embeddings"]
        # An embedding as large as the layers' outputs makes each token choose its own experts.
        embedding = Coded("embedding", table, self.tables, deviation=0.02 if is_tied else 1)
        yield Weight("model.embed_tokens.weight", "token_embd.weight", embedding)
        if not is_tied:
            yield Weight("lm_head.weight", "output.weight", Coded("head", table, self.tables))
        yield norm(*self.last_norm, table[1], self.has_offset_norms)
        for index in range(self.config["num_hidden_layers"]):
            for each in self.layer(self.config, index):
                name = each.name and f"model.layers.{index}.{each.name}"
                gguf_name = each.gguf_name and f"blk.{index}.{each.gguf_name}"
                yield replace(each, name=name, gguf_name=gguf_name)


def norm(name: str, gguf_name: str, size: int, is_offset: bool = False) -> Weight:
    ones = np.ones(size, np.float32)
    return Weight(f"{name}.weight", f"{gguf_name}.weight", ones - is_offset, ones)


def linear(
    index: int, name: str, gguf_name: str, outputs: int, inputs: int, coding: Coding = Coding.INT4
) -> Weight:
    value = Coded(f"{index}/{name}", (outputs, inputs), coding)
    return Weight(f"{name}.weight", f"{gguf_name}.weight", value)


def repeating_experts(first: Coded, count: int) -> list[Coded]:
    """A few matrices in turn. Each is stored apart, so that only writing them takes less time."""
    return [replace(first, seed=f"{first.seed}/{i % NUM_DISTINCT_EXPERTS}") for i in range(count)]
