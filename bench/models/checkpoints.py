"""Writes the random models as Hugging Face checkpoints, and adapters as PEFT folders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.models.coded import Coded, Coding, Shape
from bench.models.llama import EMBEDDING, GROUP_SIZE, Llama
from bench.models.packing import awq, awq_config
from bench.models.random_values import Floats
from bench.models.tensor_files import Stored, write_json, write_tensors
from bench.models.vocabulary import BOS, EOS, Vocabulary

Tensor = Stored | NDArray[Any]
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
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


def write_folder(
    folder: Path, config: dict[str, Any], tensors: Mapping[str, Tensor], vocabulary: Vocabulary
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


def bfloat16(values: Floats) -> NDArray[np.uint16]:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


@lru_cache(maxsize=16)
def nibbles(weight: Coded) -> NDArray[np.uint8]:
    """Returns [outputs, inputs / 2], with the even inputs in the low halves."""
    pairs = weight.codes().view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def coded_tensors(name: str, weight: Coded) -> dict[str, Tensor]:
    if weight.coding is not Coding.INT4:
        values = ((np.arange(256) - weight.zero) * weight.scale).astype(np.float32)
        if weight.coding is Coding.INT8:
            return {name: Stored("BF16", bfloat16(values)[weight.codes()])}
        return {name: values.astype(np.float16)[weight.codes()]}
    outputs, inputs = weight.shape
    return {
        f"{name}_packed": nibbles(weight).view(np.int32),
        f"{name}_scale": np.full((outputs, inputs // GROUP_SIZE), weight.scale, np.float16),
        f"{name}_shape": np.array(weight.shape),
    }


def mxfp4_tensors(name: str, experts: list[Coded]) -> dict[str, Tensor]:
    outputs, inputs = experts[0].shape
    grid = (len(experts), outputs, inputs // 32)
    return {
        f"{name}_blocks": np.stack(list(map(nibbles, experts))).reshape(*grid, 16),
        f"{name}_scales": np.full(grid, experts[0].exponent, np.uint8),
    }


def write_coded_checkpoint(folder: Path, model: Shape, vocabulary: Vocabulary) -> None:
    tensors: dict[str, Tensor] = {}
    for weight in model.weights():
        name, value = weight.name, weight.value
        if name is None:
            continue
        if isinstance(value, np.ndarray):
            tensors[name] = value.astype(np.float16)
        elif isinstance(value, Coded):
            tensors |= coded_tensors(name, value)
        elif value[0].coding is Coding.MXFP4:
            tensors |= mxfp4_tensors(name, value)
        else:
            for index, expert in enumerate(value):
                tensors |= coded_tensors(name.format(index), expert)
    if model.format == "mxfp4":
        storage = {"dtype": "bfloat16", "quantization_config": MXFP4}
    else:
        storage = {"dtype": "float16", "quantization_config": W4A16}
    write_folder(folder, model.config | storage, tensors, vocabulary)
