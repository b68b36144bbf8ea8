"""Writes the same random models and adapters as GGUF files, for llama.cpp."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from bench.models.llama import EMBEDDING, LLAMA_1B, LORA_RANK
from bench.models.qwen import Coded, Config, Shape
from bench.models.random_values import Floats
from bench.models.vocabulary import Vocabulary

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LLAMA_1B.num_layers)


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


def add_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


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
        add_shape(writer, LLAMA_1B.config)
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


def blocks(weight: Coded) -> NDArray[np.uint8]:
    """Returns [outputs, bytes] in Q4_0, or in Q6_K, which a Q4_0 file has for its head."""

    def in_each(count: int, values: NDArray[Any]) -> NDArray[np.uint8]:
        return np.tile(values.view(np.uint8), (count, 1))

    scale = np.array([weight.scale], np.float16)
    codes: NDArray[Any]
    fields: list[NDArray[Any]]
    if weight.bits == 4:
        codes = weight.codes().reshape(-1, 2, 16)
        fields = [in_each(len(codes), scale), codes[:, 0] | codes[:, 1] << 4]
    else:
        codes = weight.codes().reshape(-1, 2, 4, 32)
        low = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
        high = np.bitwise_or.reduce([codes[:, :, i] >> 4 << 2 * i for i in range(4)])
        fields = [low.reshape(-1, 128), high.reshape(-1, 64)]
        fields += [in_each(len(codes), np.ones(16, np.int8)), in_each(len(codes), scale)]
    return np.concatenate(fields, axis=1).reshape(weight.shape[0], -1)


def write_coded_model(path: Path, model: Shape, vocabulary: Vocabulary) -> None:
    types = {4: gguf.GGMLQuantizationType.Q4_0, 6: gguf.GGMLQuantizationType.Q6_K}
    with gguf_file(path, model.gguf_architecture) as writer:
        add_shape(writer, model.config)
        for key, setting in model.gguf_settings.items():
            add = writer.add_array if isinstance(setting, list) else writer.add_uint32
            add(f"{model.gguf_architecture}.{key}", setting)
        add_vocabulary(writer, vocabulary)
        for weight in model.weights():
            name, value = weight.gguf_name, weight.value
            if isinstance(value, Coded):
                writer.add_tensor(name, blocks(value), raw_dtype=types[value.bits])
            elif isinstance(value, list):
                writer.add_tensor(name, np.stack(list(map(blocks, value))), raw_dtype=types[4])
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
