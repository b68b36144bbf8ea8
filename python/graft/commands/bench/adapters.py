"""Writes PEFT adapters with random weights, for benchmarks."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors.numpy import save

from graft import _core

Floats = NDArray[np.float32]


def write_adapter(
    folder: Path,
    factors: Iterable[tuple[str, Floats, Floats]],
    task_type: str = "CAUSAL_LM",
    dtype: DTypeLike = np.float16,
) -> None:
    """`factors` yields (module name, A [LoRA rank, inputs], B [outputs, LoRA rank])."""
    tensors, modules, rank = {}, [], 0
    for module, a, b in factors:
        tensors[f"base_model.model.{module}.lora_A.weight"] = a.astype(dtype)
        tensors[f"base_model.model.{module}.lora_B.weight"] = b.astype(dtype)
        modules.append(module)
        rank = len(a)
    config = {"peft_type": "LORA", "task_type": task_type, "target_modules": modules}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(save(tensors))
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"r": rank, "lora_alpha": rank})
    )


def write_random_adapter(
    folder: Path, linears: Sequence[_core.LinearShape], rank: int, seed: int
) -> None:
    """Targets every projection, but no MoE router. The weights are too small to harm a model."""
    rng = np.random.default_rng(seed)

    def draw(rows: int, cols: int) -> Floats:
        return (rng.random((rows, cols), dtype=np.float32) - np.float32(0.5)) / np.float32(100)

    projections = [each for each in linears if "proj" in each.name.rpartition(".")[2]]
    write_adapter(
        folder, ((p.name, draw(rank, p.inputs), draw(p.outputs, rank)) for p in projections)
    )
