"""Writes the random models as Hugging Face checkpoints, and adapters as PEFT folders."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shape
from numpy.typing import NDArray
from qwen_shapes import Coded, Shape
from safetensors.numpy import save_file
from vocabulary import BOS, EOS, Vocabulary

Tensors = dict[str, NDArray[Any]]

GROUP_SIZE = 128
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "num_hidden_layers": shape.NUM_LAYERS,
    "hidden_size": shape.HIDDEN_SIZE,
    "intermediate_size": shape.INTERMEDIATE_SIZE,
    "num_attention_heads": shape.NUM_HEADS,
    "num_key_value_heads": shape.NUM_KV_HEADS,
    "head_dim": shape.HEAD_DIM,
    "vocab_size": shape.VOCAB_SIZE,
    "max_position_embeddings": shape.MAX_POSITIONS,
    "rope_theta": shape.ROPE_THETA,
    "rms_norm_eps": shape.RMS_NORM_EPS,
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "bos_token_id": shape.BOS_ID,
    "eos_token_id": shape.EOS_ID,
}


@dataclass(frozen=True)
class Format:
    quantization_config: dict[str, Any] | None
    # From a weight, [outputs, inputs], to the module's tensors by the last part of their names.
    encode: Callable[[shape.Floats], Tensors]


def pack_awq(codes: NDArray[Any]) -> NDArray[np.int32]:
    """Packs 4-bit codes, [outputs, n], into [n, outputs / 8] with the even outputs first."""
    packed = np.zeros((codes.shape[0] // 8, codes.shape[1]), np.uint32)
    for nibble, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        packed |= codes[output::8].astype(np.uint32) << 4 * nibble
    return packed.T.view(np.int32)


def encode_awq(weight: shape.Floats) -> Tensors:
    groups = weight.reshape(len(weight), -1, GROUP_SIZE)
    low, high = groups.min(-1), groups.max(-1)
    scales = (high - low) / 15
    zeros = np.rint(-low / scales).clip(0, 15)
    codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).clip(0, 15)
    return {
        "qweight": pack_awq(codes.reshape(weight.shape)),
        "qzeros": pack_awq(zeros),
        "scales": scales.T.astype(np.float16),
    }


FORMATS = {
    "awq": Format(
        {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": GROUP_SIZE,
            "zero_point": True,
        },
        encode_awq,
    ),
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


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: Tensors) -> None:
    # safetensors copies an array's memory as it lies, whatever its strides.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(contiguous, path, metadata={"format": "pt"})


def write_checkpoint(folder: Path, form: Format, vocabulary: Vocabulary) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plain = [(shape.EMBEDDING, shape.embedding()), *shape.norms()]
    tensors: Tensors = {f"{module}.weight": weight.astype(np.float16) for module, weight in plain}
    for module, weight in shape.linears():
        tensors |= {f"{module}.{part}": tensor for part, tensor in form.encode(weight).items()}
    write_tensors(folder / "model.safetensors", tensors)
    storage = {"quantization_config": form.quantization_config} if form.quantization_config else {}
    write_json(folder / "config.json", CONFIG | storage)
    write_tokenizer(folder, vocabulary)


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
    folder.mkdir(parents=True, exist_ok=True)
    tensors: Tensors = {}
    for weight in model.weights():
        if isinstance(weight.value, np.ndarray):
            tensors[weight.name] = weight.value.astype(np.float16)
            continue
        parts = weight.value if isinstance(weight.value, list) else [weight.value]
        for index, part in enumerate(parts):
            tensors |= coded_tensors(weight.name.format(index), part)
    write_tensors(folder / "model.safetensors", tensors)
    ids = {"bos_token_id": vocabulary.bos_id, "eos_token_id": vocabulary.eos_id}
    storage = {"dtype": "float16", "quantization_config": W4A16}
    write_json(folder / "config.json", model.config | ids | storage)
    write_tokenizer(folder, vocabulary)


def write_tokenizer(folder: Path, vocabulary: Vocabulary) -> None:
    vocabulary.tokenizer().save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS},
    )
