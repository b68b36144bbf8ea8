"""Llama models of any size: their work counted from the shape, and checkpoints to time."""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import checkpoints
import numpy as np
import shape
from vocabulary import make_vocabulary

BYTES_PER_WEIGHT = (4 + (16 + 4) / checkpoints.GROUP_SIZE) / 8  # with a group's scale and zero
CACHE_BYTES_PER_VALUE = 2


@dataclass(frozen=True)
class Llama:
    name: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    is_tied: bool
    vocab_size: int = shape.VOCAB_SIZE

    def cut(self, num_layers: int | None) -> "Llama":
        """Cuts the vocabulary in proportion, so that the head keeps its share of the work."""
        if num_layers is None or num_layers >= self.num_layers:
            return self
        name = f"{self.name}-{num_layers}-layers"
        vocab_size = self.vocab_size * num_layers // self.num_layers
        return replace(self, name=name, num_layers=num_layers, vocab_size=vocab_size)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // shape.NUM_HEADS

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        return shape.projections(self.hidden_size, self.intermediate_size, self.head_dim)

    @property
    def layer_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.projections.values())

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def cached_values(self) -> int:
        """Keys and values of one token in one layer."""
        return 2 * shape.NUM_KV_HEADS * self.head_dim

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


LLAMA_1B = Llama(shape.NAME, shape.NUM_LAYERS, shape.HIDDEN_SIZE, shape.INTERMEDIATE_SIZE, True)
LLAMA_8B = Llama("llama-3.1-8b", 32, 4096, 14_336, False)


def repeated_tensors(model: Llama) -> checkpoints.Tensors:
    """Every layer has the same random values, which makes them quick to draw."""
    ones = np.ones(model.hidden_size, np.float16)
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, size in model.projections.items():
        parts = checkpoints.encode_awq(shape.random_matrix(name, size))
        layer |= {f"{name}.{part}": np.ascontiguousarray(each) for part, each in parts.items()}
    table = shape.random_matrix("table", (model.vocab_size, model.hidden_size)).astype(np.float16)
    tensors = {f"{shape.EMBEDDING}.weight": table, "model.norm.weight": ones}
    if not model.is_tied:
        tensors["lm_head.weight"] = table
    for index in range(model.num_layers):
        tensors |= {f"model.layers.{index}.{name}": each for name, each in layer.items()}
    return tensors


def write_checkpoint(folder: Path, model: Llama) -> None:
    vocabulary = make_vocabulary(model.vocab_size)
    config = {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "head_dim": model.head_dim,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.is_tied,
        "bos_token_id": vocabulary.bos_id,
        "eos_token_id": vocabulary.eos_id,
        "quantization_config": checkpoints.FORMATS["awq"].quantization_config,
    }
    folder.mkdir()
    checkpoints.write_json(folder / "config.json", checkpoints.CONFIG | config)
    checkpoints.write_tensors(folder / "model.safetensors", repeated_tensors(model))
    checkpoints.write_tokenizer(folder, vocabulary)


def checkpoint(models: Path, model: Llama) -> Path:
    """Returns the folder of the model in AWQ, which it writes the first time."""
    folder = models.resolve() / "repeated" / model.name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write_checkpoint(unfinished := Path(scratch, model.name), model)
            unfinished.rename(folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes Llama-3.1-8B's shape in AWQ.")
    parser.add_argument("folder", type=Path)
    print(checkpoint(parser.parse_args().folder, LLAMA_8B))
