"""A GGUF file that is cut, lies, or needs what graft lacks is refused, with the cause."""

import struct

import gguf
import numpy as np
import pytest
from gguf_cases import rewrite, split
from gguf_patches import unpack

from graft import CheckpointError, EngineArgs, _core

F32, Q4_K, IQ2_XS = 0, 12, 17
U32, TEXT, ARRAY = 4, 8, 9


def refusal(model):
    with pytest.raises(CheckpointError) as caught:
        _core.Engine(EngineArgs(model=model, num_threads=1).engine_options(model))
    return str(caught.value)


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name, extents, kind=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


LLAMA = key("general.architecture", TEXT, text("llama"))


def file_of(keys=(LLAMA,), tensors=(), counts=None, version=3):
    counts = struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return b"".join([b"GGUF", counts, *keys, *tensors, bytes(1024)])


BROKEN = {
    "is not a GGUF file": b"PK\3\4" + bytes(100),
    "the GGUF header needs 4 more bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "GGUF version 1,": file_of(version=1),
    "GGUF version 4,": file_of(version=4),
    "big-endian": file_of(version=3 << 24),
    f"needs {2**60} tensors": file_of(counts=(2**60, 1)),
    f"needs {2**64 - 1} metadata keys": file_of(counts=(0, 2**64 - 1)),
    "lists 5000 metadata keys": file_of(counts=(0, 5000)) + bytes(100_000),
    f"key 1 of 1 needs {2**63} more bytes": file_of([struct.pack("<Q", 2**63)]),
    f"key 'a' needs {2**62} items": file_of([key("a", ARRAY, struct.pack("<IQ", U32, 2**62))]),
    "key 'a' is an array of arrays": file_of([key("a", ARRAY, struct.pack("<IQ", ARRAY, 1))]),
    "key 'a' has the unknown type 13": file_of([key("a", 13, b"")]),
    "key 'general.architecture' appears twice": file_of([LLAMA, LLAMA]),
    "'general.alignment' is not": file_of([key("general.alignment", U32, bytes(4))]),
    "tensor 'a' appears twice": file_of(tensors=[tensor("a", [8]), tensor("a", [8], offset=32)]),
    "tensor 'a' has 5 axes": file_of(tensors=[tensor("a", [1] * 5)]),
    "'b' overlaps 'a'": file_of(tensors=[tensor("a", [9]), tensor("b", [8], offset=32)]),
    "'a' is at offset 4, which is not aligned": file_of(tensors=[tensor("a", [8], offset=4)]),
    "0 or overflows": file_of(tensors=[tensor("a", [2**32, 2**32])]),
    "'a' takes 4000000 bytes at offset 0": file_of(tensors=[tensor("a", [1000, 1000])]),
    f"at offset {2**64 - 32}, but": file_of(tensors=[tensor("a", [8], offset=2**64 - 32)]),
    "do not fill Q4_K's blocks": file_of(tensors=[tensor("a", [32], Q4_K)]),
    "'a' has type IQ2_XS": file_of(tensors=[tensor("a", [256], IQ2_XS)]),
    "'a' has type number 200": file_of(tensors=[tensor("a", [256], 200)]),
    "'general.architecture' is missing": file_of([]),
    "'general.architecture' is 'rwkv7'": file_of(
        [key("general.architecture", TEXT, text("rwkv7"))]
    ),
    "--lora-modules": file_of([LLAMA, key("general.type", TEXT, text("adapter"))]),
    "--mmproj": file_of([key("general.architecture", TEXT, text("clip"))]),
    "'llama.block_count' is missing": file_of(),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_container_is_refused(cause, tmp_path):
    file = tmp_path / "broken.gguf"
    file.write_bytes(BROKEN[cause])
    message = refusal(file)
    assert message.startswith(str(file))
    assert cause in message


def test_a_file_that_is_cut_anywhere_is_called_truncated(tmp_path):
    file = unpack("llama", tmp_path)
    whole, header_bytes = file.read_bytes(), gguf.GGUFReader(file).data_offset
    for size in [*range(0, header_bytes, 23), len(whole) // 2, len(whole) - 1]:
        file.write_bytes(whole[:size])
        assert "truncated" in refusal(file)


def floats(*shape, value=1):
    return np.full(shape, value, np.float32), gguf.GGMLQuantizationType.F32


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"llama.attention.max_alibi_bias": 8.0}, "'llama.attention.max_alibi_bias' is 8"),
        ("llama", {"llama.attention.causal": False}, "'llama.attention.causal' is false"),
        ("llama", {"llama.rope.scaling.type": "ntk"}, "'llama.rope.scaling.type' is \"ntk\""),
        ("llama", {"llama.rope.freq_base": float("nan")}, "'llama.rope.freq_base' is \"nan\""),
        ("llama", {"llama.attention.head_count": [4, 2]}, "'llama.attention.head_count' is [4,2]"),
        ("llama", {"llama.block_count": 2**30}, "'llama.block_count' is 1073741824"),
        ("llama", {"llama.block_count": 3}, "tensor 'blk.2."),
        ("llama", {"llama.block_count": 1}, "'blk.1.attn_norm.weight' (model.layers.1."),
        ("llama", {"llama.feed_forward_length": 64}, "has shape [256, 128], but [64, 128]"),
        ("llama", {"llama.attention.head_count_kv": 3}, "'blk.0.attn_k.weight' has shape"),
        ("llama", {"prism.hadamard.version": 1}, "'prism.hadamard.version' asks for"),
        ("llama", {"blk.0.attn_q.scale": floats(1)}, "'blk.0.attn_q.scale' is no tensor of"),
        ("llama", {"blk.1.ffn_up.weight": None}, "tensor 'blk.1.ffn_up.weight' is missing"),
        ("llama", {"rope_freqs.weight": floats(16, value=0)}, "'rope_freqs.weight' holds settings"),
        ("llama", {"blk.0.attn_q.weight": floats(128, 128, value=np.nan)}, "attn_q.weight"),
        ("mixtral", {"blk.0.ffn_up_exps.weight": None}, "'blk.0.ffn_up_exps.weight' is missing"),
        ("deepseek-v3", {"blk.0.attn_v_b.weight": None}, "its 'attn_v_b' is missing"),
        ("deepseek-v3", {"deepseek2.expert_gating_func": 1}, "'deepseek2.expert_gating_func' is 1"),
        ("qwen3.5", {"blk.0.ssm_a": floats(4)}, "'blk.0.ssm_a'"),
    ],
)
def test_a_model_that_graft_cannot_run_exactly_is_refused(name, changes, cause, tmp_path):
    def edit(metadata, tensors):
        for changed, value in changes.items():
            if value is None:
                del tensors[changed]
            else:
                (tensors if isinstance(value, tuple) else metadata)[changed] = value

    assert cause in refusal(rewrite(unpack(name, tmp_path), edit))


def test_the_parts_of_a_split_model_must_be_there_under_their_names(tmp_path):
    first, second, third = split(unpack("llama", tmp_path), 8)
    renamed = second.rename(tmp_path / "model.gguf")
    assert f"{second}: part 2 of 3 is missing" in refusal(first)
    assert "this is part 2 of 3, but its name" in refusal(renamed)
    second.write_bytes(third.read_bytes())
    assert f"{second}: 'split.no' contradicts" in refusal(first)


def test_a_folder_of_several_models_asks_which(tmp_path):
    unpack("llama", tmp_path)
    unpack("qwen3", tmp_path)
    (tmp_path / "mmproj.gguf").write_bytes(BROKEN["--mmproj"])
    assert "holds 2 GGUF models (llama.gguf, qwen3.gguf)" in refusal(tmp_path)
