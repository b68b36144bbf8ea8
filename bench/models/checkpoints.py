"""Writes the random models as Hugging Face checkpoints, and adapters as PEFT folders."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.models.llama import EMBEDDING, GROUP_SIZE, Llama
from bench.models.packing import awq, awq_config
from bench.models.qwen import Coded, Shape
from bench.models.random_values import Floats
from bench.models.tensor_files import write_json, write_tensors
from bench.models.vocabulary import BOS, EOS, Vocabulary

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Format:
    quantization_config: dict[str, Any] | None
    # From a weight, [outputs, inputs], to the module's tensors by the last part of their names.
    encode: Callable[[Floats], Tensors]


FORMATS = {
    "awq": Format(awq_config(GROUP_SIZE), lambda weight: awq(weight, GROUP_SIZE)[0]),
    "float16": Format(None, lambda weight: {"weight": weight.astype(np.float16)}),
}

W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE},
        }
    },
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}


def write_folder(
    folder: Path, config: dict[str, Any], tensors: Tensors, vocabulary: Vocabulary
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    ids = {"bos_token_id": vocabulary.bos_id, "eos_token_id": vocabulary.eos_id}
    write_json(folder / "config.json", config | ids)
    vocabulary.tokenizer().save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS},
    )


def write_checkpoint(folder: Path, model: Llama, form: Format, vocabulary: Vocabulary) -> None:
    """For a model whose head is tied."""
    plain = [(EMBEDDING, model.embedding()), *model.norms()]
    tensors: Tensors = {f"{module}.weight": weight.astype(np.float16) for module, weight in plain}
    for module, weight in model.linears():
        tensors |= {f"{module}.{part}": tensor for part, tensor in form.encode(weight).items()}
    storage = {"quantization_config": form.quantization_config} if form.quantization_config else {}
    write_folder(folder, model.config | storage, tensors, vocabulary)


def coded_tensors(name: str, weight: Coded) -> Tensors:
    """A table in float16, or a projection as W4A16."""
    codes = weight.codes()
    if weight.bits != 4:
        return {name: ((np.arange(256) - weight.zero) * weight.scale).astype(np.float16)[codes]}
    outputs, inputs = weight.shape
    pairs = codes.view(np.uint16)
    return {
        f"{name}_packed": (pairs | pairs >> 4).astype(np.uint8).view(np.int32),
        f"{name}_scale": np.full((outputs, inputs // GROUP_SIZE), weight.scale, np.float16),
        f"{name}_shape": np.array(weight.shape),
    }


def write_coded_checkpoint(folder: Path, model: Shape, vocabulary: Vocabulary) -> None:
    tensors: Tensors = {}
    for weight in model.weights():
        if isinstance(weight.value, np.ndarray):
            tensors[weight.name] = weight.value.astype(np.float16)
            continue
        parts = weight.value if isinstance(weight.value, list) else [weight.value]
        for index, part in enumerate(parts):
            tensors |= coded_tensors(weight.name.format(index), part)
    storage = {"dtype": "float16", "quantization_config": W4A16}
    write_folder(folder, model.config | storage, tensors, vocabulary)
