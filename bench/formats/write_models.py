"""Writes the benchmark model in each 4- and 8-bit format, from random bytes, for timing only."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from layouts import LAYOUTS, Layout, Module, Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent))

import shape
from checkpoints import CONFIG, write_json, write_tensors

EMBEDDING_FILE = "embedding.safetensors"
TINY_VOCAB_SIZE = 16


def write_raw_tensors(path: Path, tensors: Module) -> None:
    """Writes a safetensors file by hand, since numpy has no BF16 or FP8 to give the library."""
    header, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.values.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.values.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            tensor.values.tofile(file)


def write_layers(folder: Path, layout: Layout, num_layers: int, vocab_size: int) -> None:
    """Every layer holds the same values, which the engine has no way to exploit."""
    modules = {name: layout.module(*size) for name, size in shape.PROJECTIONS.items()}
    ones = {"weight": Tensor("F16", np.ones(shape.HIDDEN_SIZE, np.float16))}
    modules |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    tensors = {
        f"model.layers.{layer}.{name}.{part}": tensor
        for layer in range(num_layers)
        for name, module in modules.items()
        for part, tensor in module.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_raw_tensors(
        folder / "layers.safetensors", tensors | {"model.norm.weight": ones["weight"]}
    )
    sizes = {"num_hidden_layers": num_layers, "vocab_size": vocab_size}
    token_ids = {"bos_token_id": 0, "eos_token_id": 1}
    config = CONFIG | sizes | token_ids | {"quantization_config": layout.config}
    write_json(folder / "config.json", config)


def write_embedding(path: Path, values: shape.Floats) -> None:
    write_tensors(path, {f"{shape.EMBEDDING}.weight": values.astype(np.float16)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--formats", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if not (arguments.folder / EMBEDDING_FILE).exists():
        write_embedding(arguments.folder / EMBEDDING_FILE, shape.embedding())
    tiny_embedding = shape.random_matrix(shape.EMBEDDING, (TINY_VOCAB_SIZE, shape.HIDDEN_SIZE))
    for name in arguments.formats:
        folder = arguments.folder / name
        print(f"Writing {folder}", flush=True)
        write_layers(folder, LAYOUTS[name], shape.NUM_LAYERS, shape.VOCAB_SIZE)
        (folder / EMBEDDING_FILE).unlink(missing_ok=True)
        (folder / EMBEDDING_FILE).symlink_to(f"../{EMBEDDING_FILE}")
        # The head shrinks at load, which would hide a format that grows.
        write_layers(folder / "one-layer", LAYOUTS[name], 1, TINY_VOCAB_SIZE)
        write_embedding(folder / "one-layer" / EMBEDDING_FILE, tiny_embedding)


if __name__ == "__main__":
    main()
