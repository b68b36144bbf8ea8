"""Writes Llama checkpoints in AWQ whose layers all hold the same values, which is quick."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from bench.models import checkpoints
from bench.models.llama import EMBEDDING, LLAMA_8B, Llama
from bench.models.random_values import random_matrix
from bench.models.vocabulary import make_vocabulary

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes Llama-3.1-8B's shape in AWQ.")
    parser.add_argument("folder", type=Path)
    print(checkpoint(parser.parse_args().folder, LLAMA_8B))
