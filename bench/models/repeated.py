"""Writes Llama checkpoints in AWQ whose layers all hold the same values, which is quick."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.models import checkpoints
from bench.models.llama import EMBEDDING, LLAMA_8B, LORA_RANK, NUM_ADAPTERS, Llama
from bench.models.random_values import Floats, random_matrix
from bench.models.vocabulary import make_vocabulary
from graft.commands.bench.adapters import write_adapter

TOY = Llama("toy", 1, 1024, 256, head_dim=32, is_tied=False, vocab_size=1024)
_AWQ = checkpoints.FORMATS["awq"]


def repeated_tensors(model: Llama) -> checkpoints.Tensors:
    ones = np.ones(model.hidden_size, np.float16)
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, size in model.projections.items():
        parts = _AWQ.encode(random_matrix(name, size))
        layer |= {f"{name}.{part}": np.ascontiguousarray(each) for part, each in parts.items()}
    table = random_matrix("table", (model.vocab_size, model.hidden_size)).astype(np.float16)
    tensors = {f"{EMBEDDING}.weight": table, "model.norm.weight": ones}
    if not model.is_tied:
        tensors["lm_head.weight"] = table
    for index in range(model.num_layers):
        tensors |= {f"model.layers.{index}.{name}": each for name, each in layer.items()}
    return tensors


def checkpoint(models: Path, model: Llama) -> Path:
    """Returns the folder of the model in AWQ, which it writes the first time."""
    folder = models.resolve() / "repeated" / model.name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished, vocabulary = Path(scratch, model.name), make_vocabulary(model.vocab_size)
            config = model.config | {"quantization_config": _AWQ.quantization_config}
            checkpoints.write_folder(unfinished, config, repeated_tensors(model), vocabulary)
            unfinished.rename(folder)
    return folder


def repeated_factors(model: Llama, index: int) -> Iterator[tuple[str, Floats, Floats]]:
    for name, (outputs, inputs) in model.projections.items():
        a = random_matrix(f"{index}/{name}/A", (LORA_RANK, inputs))
        b = random_matrix(f"{index}/{name}/B", (outputs, LORA_RANK))
        for layer in range(model.num_layers):
            yield f"model.layers.{layer}.{name}", a, b


def adapters(models: Path, model: Llama) -> list[Path]:
    """Returns the folders of the model's adapters, which it writes the first time."""
    folders = [models.resolve() / f"repeated/{model.name}-adapter-{i}" for i in range(NUM_ADAPTERS)]
    for index, folder in enumerate(folders):
        if not folder.is_dir():
            write_adapter(folder, repeated_factors(model, index))
    return folders


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes Llama-3.1-8B's shape, and its adapters.")
    parser.add_argument("folder", type=Path)
    into = parser.parse_args().folder
    print(checkpoint(into, LLAMA_8B), *adapters(into, LLAMA_8B), sep="\n")
