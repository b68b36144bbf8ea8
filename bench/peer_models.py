"""Writes the same random model and adapters as GGUF files, for llama.cpp."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import shape
from vocabulary import Vocabulary

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.NUM_LAYERS)


@contextmanager
def gguf_file(path: Path) -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(path, "llama")
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def weight_name(module: str) -> str:
    return f"{NAMES[module]}.weight"


def in_rope_order(module: str, rows: shape.Floats) -> shape.Floats:
    """Interleaves the halves of each query and key head, as llama.cpp rotates adjacent channels."""
    if not module.endswith(("q_proj", "k_proj")):
        return rows
    return (
        rows.reshape(-1, 2, shape.HEAD_DIM // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
    )


def add_shape(writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(shape.NUM_LAYERS)
    writer.add_embedding_length(shape.HIDDEN_SIZE)
    writer.add_feed_forward_length(shape.INTERMEDIATE_SIZE)
    writer.add_head_count(shape.NUM_HEADS)
    writer.add_head_count_kv(shape.NUM_KV_HEADS)
    writer.add_context_length(shape.MAX_POSITIONS)
    writer.add_rope_freq_base(shape.ROPE_THETA)
    writer.add_layer_norm_rms_eps(shape.RMS_NORM_EPS)


def add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(vocabulary.tokens + vocabulary.special_tokens)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(vocabulary.tokens)
        + [gguf.TokenType.CONTROL] * len(vocabulary.special_tokens)
    )
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges])
    writer.add_bos_token_id(shape.BOS_ID)
    writer.add_eos_token_id(shape.EOS_ID)
    writer.add_add_bos_token(False)


def write_f16(path: Path, vocabulary: Vocabulary) -> None:
    with gguf_file(path) as writer:
        add_shape(writer)
        add_vocabulary(writer, vocabulary)
        writer.add_tensor(weight_name(shape.EMBEDDING), shape.embedding().astype(np.float16))
        for module, weight in shape.norms():
            writer.add_tensor(weight_name(module), weight)
        for module, weight in shape.linears():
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


def write_adapter(path: Path, index: int) -> None:
    with gguf_file(path) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, shape.LORA_RANK)
        for module, a, b in shape.lora_factors(index):
            name = weight_name(module)
            writer.add_tensor(f"{name}.lora_a", a.astype(np.float16))
            writer.add_tensor(f"{name}.lora_b", in_rope_order(module, b).astype(np.float16))
