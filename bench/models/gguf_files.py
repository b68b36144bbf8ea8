"""Writes the same random models and adapters as GGUF files, for llama.cpp."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from bench.models.coded import Coded, Coding, Config, Shape
from bench.models.llama import EMBEDDING, LLAMA_1B, LORA_RANK
from bench.models.random_values import Floats
from bench.models.vocabulary import Vocabulary

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LLAMA_1B.num_layers)
TYPES = {
    Coding.INT4: gguf.GGMLQuantizationType.Q4_0,
    Coding.INT6: gguf.GGMLQuantizationType.Q6_K,
    Coding.INT8: gguf.GGMLQuantizationType.Q8_0,
    Coding.MXFP4: gguf.GGMLQuantizationType.MXFP4,
}
# GGUF's keys, and those of config.json that they come from.
SETTINGS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "context_length": "max_position_embeddings",
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


@contextmanager
def gguf_file(path: Path, architecture: str = "llama") -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(path, architecture)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def weight_name(module: str) -> str:
    return f"{NAMES[module]}.weight"


def in_rope_order(module: str, rows: Floats) -> Floats:
    """Interleaves the halves of each query and key head, as llama.cpp rotates adjacent channels."""
    if not module.endswith(("q_proj", "k_proj")):
        return rows
    return (
        rows.reshape(-1, 2, LLAMA_1B.head_dim // 2, rows.shape[1])
        .swapaxes(1, 2)
        .reshape(rows.shape)
    )


def add_shape(writer: gguf.GGUFWriter, architecture: str, config: Config, others: Config) -> None:
    """`others` adds to the settings that `config` gives, and overrides them."""
    settings = {key: config[source] for key, source in SETTINGS.items() if source in config}
    for key, value in (settings | others).items():
        adders: dict[type, Callable[[str, Any], None]] = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        adders[type(value)](f"{architecture}.{key}", value)


def add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(vocabulary.tokens + vocabulary.special_tokens)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(vocabulary.tokens)
        + [gguf.TokenType.CONTROL] * len(vocabulary.special_tokens)
    )
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges])
    writer.add_bos_token_id(vocabulary.bos_id)
    writer.add_eos_token_id(vocabulary.eos_id)
    writer.add_add_bos_token(False)


def write_f16(path: Path, vocabulary: Vocabulary) -> None:
    with gguf_file(path) as writer:
        add_shape(writer, "llama", LLAMA_1B.config, {})
        add_vocabulary(writer, vocabulary)
        writer.add_tensor(weight_name(EMBEDDING), LLAMA_1B.embedding().astype(np.float16))
        for module, weight in LLAMA_1B.norms():
            writer.add_tensor(weight_name(module), weight)
        for module, weight in LLAMA_1B.linears():
            writer.add_tensor(weight_name(module), in_rope_order(module, weight).astype(np.float16))


def write_models(folder: Path, peer: Path, types: Sequence[str], vocabulary: Vocabulary) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = Path(scratch, "f16.gguf")
        write_f16(source, vocabulary)
        for name in types:
            target = folder / f"{name}.gguf"
            command: list[str | Path] = [peer / "llama-quantize", source, target, name]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode != 0:
                raise SystemExit(f"llama-quantize failed on {name}:\n{result.stderr[-2000:]}")


@lru_cache(maxsize=16)
def blocks(weight: Coded) -> NDArray[np.uint8]:
    """Returns [..., outputs, bytes], in the type that TYPES gives."""

    def in_each(values: NDArray[Any]) -> NDArray[np.uint8]:
        return np.tile(values.view(np.uint8), (len(codes), 1))

    scale = np.array([weight.scale], np.float16)
    codes: NDArray[Any] = weight.codes()
    rows = codes.shape[:-1]
    fields: list[NDArray[Any]]
    if weight.coding is Coding.INT6:
        codes = codes.reshape(-1, 2, 4, 32)
        low = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
        high = np.bitwise_or.reduce([codes[:, :, i] >> 4 << 2 * i for i in range(4)])
        fields = [low.reshape(-1, 128), high.reshape(-1, 64)]
        fields += [in_each(np.ones(16, np.int8)), in_each(scale)]
    elif weight.coding is Coding.INT8:
        codes = codes.reshape(-1, 32)
        fields = [in_each(scale), codes ^ 128]
    else:
        codes = codes.reshape(-1, 2, 16)
        start = np.array([weight.exponent], np.uint8) if weight.coding is Coding.MXFP4 else scale
        fields = [in_each(start), codes[:, 0] | codes[:, 1] << 4]
    return np.concatenate(fields, axis=1).reshape(*rows, -1)


def write_coded_model(path: Path, model: Shape, vocabulary: Vocabulary) -> None:
    with gguf_file(path, model.gguf_architecture) as writer:
        add_shape(writer, model.gguf_architecture, model.config, model.gguf_settings)
        add_vocabulary(writer, vocabulary)
        for weight in model.weights():
            name, value = weight.gguf_name, weight.value
            if name is None:
                continue
            if isinstance(value, Coded):
                writer.add_tensor(name, blocks(value), raw_dtype=TYPES[value.coding])
            elif isinstance(value, list):
                experts = np.stack(list(map(blocks, value)))
                writer.add_tensor(name, experts, raw_dtype=TYPES[value[0].coding])
            else:
                writer.add_tensor(name, value if weight.gguf_value is None else weight.gguf_value)


def write_adapter(path: Path, index: int) -> None:
    with gguf_file(path) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, LORA_RANK)
        for module, a, b in LLAMA_1B.lora_factors(index):
            name = weight_name(module)
            writer.add_tensor(f"{name}.lora_a", a.astype(np.float16))
            writer.add_tensor(f"{name}.lora_b", in_rope_order(module, b).astype(np.float16))
