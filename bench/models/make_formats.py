"""Writes the benchmark model in each 4- and 8-bit format, from random bytes, for timing only."""

import argparse
from pathlib import Path

import numpy as np

from bench.models.layouts import LAYOUTS, Layout
from bench.models.llama import EMBEDDING, LLAMA_1B
from bench.models.random_values import Floats, random_matrix
from bench.models.tensor_files import Stored, write_json, write_tensors

EMBEDDING_FILE = "embedding.safetensors"
TINY_VOCAB_SIZE = 16


def write_layers(folder: Path, layout: Layout, num_layers: int, vocab_size: int) -> None:
    """Every layer holds the same values, which the engine has no way to exploit."""
    modules = {name: layout.module(*size) for name, size in LLAMA_1B.projections.items()}
    ones = {"weight": Stored("F16", np.ones(LLAMA_1B.hidden_size, np.float16))}
    modules |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    tensors = {
        f"model.layers.{layer}.{name}.{part}": tensor
        for layer in range(num_layers)
        for name, module in modules.items()
        for part, tensor in module.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "layers.safetensors", tensors | {"model.norm.weight": ones["weight"]})
    sizes = {"num_hidden_layers": num_layers, "vocab_size": vocab_size}
    token_ids = {"bos_token_id": 0, "eos_token_id": 1}
    config = LLAMA_1B.config | sizes | token_ids | {"quantization_config": layout.config}
    write_json(folder / "config.json", config)


def write_embedding(path: Path, values: Floats) -> None:
    write_tensors(path, {f"{EMBEDDING}.weight": values.astype(np.float16)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--formats", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if not (arguments.folder / EMBEDDING_FILE).exists():
        write_embedding(arguments.folder / EMBEDDING_FILE, LLAMA_1B.embedding())
    tiny_embedding = random_matrix(EMBEDDING, (TINY_VOCAB_SIZE, LLAMA_1B.hidden_size))
    for name in arguments.formats:
        folder = arguments.folder / name
        print(f"Writing {folder}", flush=True)
        write_layers(folder, LAYOUTS[name], LLAMA_1B.num_layers, LLAMA_1B.vocab_size)
        (folder / EMBEDDING_FILE).unlink(missing_ok=True)
        (folder / EMBEDDING_FILE).symlink_to(f"../{EMBEDDING_FILE}")
        # The head shrinks at load, which would hide a format that grows.
        write_layers(folder / "one-layer", LAYOUTS[name], 1, TINY_VOCAB_SIZE)
        write_embedding(folder / "one-layer" / EMBEDDING_FILE, tiny_embedding)


if __name__ == "__main__":
    main()
