"""Quantizes a tiny checkpoint by rounding to nearest, in one format for each canonical form.

The tests and the scripts in tests/fixtures/make both call this, so the quantized copies need not be
committed. Every step is exactly rounded, and so gives the same bytes on any machine.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

GROUP = 32
FP8_BLOCK = (16, 32)
E4M3 = np.float32(
    [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)]
)
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NF4 = np.fromstring(
    "-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.09105004 0 0.0795803"
    " 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1",
    np.float32,
    sep=" ",
)
DTYPES = {"F32": "<f4", "F16": "<f2", "I32": "<i4", "I8": "i1", "U8": "u1"}
# Matrices that no quantizer touches: tables, heads and routers.
NOT_PROJECTIONS = re.compile(
    r"embed_tokens|pos\w*_embed|patch_embed|lm_head|router|[._]gate\.weight"
)


@dataclass
class Stored:
    """A tensor of a type that numpy lacks, as its bits."""

    dtype: str
    bits: np.ndarray


def read_tensors(folder):
    """Every tensor of a checkpoint of floats, in float32."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in safetensors.deserialize(file.read_bytes()):
            if tensor["dtype"] == "BF16":
                values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
            else:
                values = np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).astype("<f4")
            tensors[name] = values.reshape(tensor["shape"])
    return dict(sorted(tensors.items()))


def write_tensors(file, tensors):
    names = {np.dtype(code): name for name, code in DTYPES.items()}
    header, data = {}, bytearray()
    stored = {
        k: v if isinstance(v, Stored) else Stored(names[v.dtype], v) for k, v in tensors.items()
    }
    for name, tensor in sorted(stored.items(), key=lambda item: -item[1].bits.itemsize):
        offsets = [len(data), len(data) + tensor.bits.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.bits.shape, "data_offsets": offsets}
        data += tensor.bits.tobytes()
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def narrowed(values):
    """In bfloat16, if that loses nothing."""
    bits = np.array(values, order="C").view("<u4")
    return values if (bits & 0xFFFF).any() else Stored("BF16", (bits >> 16).astype("<u2"))


def per_block(reduce, weight, rows, cols):
    """Reduces blocks of rows x cols, of which the last may be short."""
    by_rows = reduce.reduceat(weight, range(0, weight.shape[0], rows), axis=0)
    return reduce.reduceat(by_rows, range(0, weight.shape[1], cols), axis=1)


def spread(blocks, weight, rows, cols):
    return blocks.repeat(rows, 0).repeat(cols, 1)[: weight.shape[0], : weight.shape[1]]


def nearest(table, values):
    return np.searchsorted((table[1:] + table[:-1]) / 2, values).astype("u1")


def signed_codes(table, values):
    """The codes of a small float type whose magnitudes are `table`, and their values."""
    codes = nearest(table[table <= 448], np.abs(values))
    return codes + (values < 0) * np.uint8(len(table)), np.copysign(table[codes], values)


def words(codes, order=range(8)):
    """Packs each row's 4-bit codes into 32-bit words."""
    padded = np.pad(codes.astype("<u4"), [(0, 0), (0, -codes.shape[1] % 8)])
    nibbles = padded.reshape(len(codes), -1, 8)[..., list(order)] << np.arange(0, 32, 4, "<u4")
    return nibbles.sum(-1, dtype="<u4").view("<i4")


def int4(weight):
    """Codes [N, K], zeros and scales [N, groups], and the values that they stand for."""
    low = np.minimum(per_block(np.minimum, weight, 1, GROUP), 0)
    scales = ((np.maximum(per_block(np.maximum, weight, 1, GROUP), 0) - low) / 15).astype("<f2")
    zeros = np.clip(np.rint(-low / scales), 0, 15)
    scale, zero = (spread(each.astype("<f4"), weight, 1, GROUP) for each in (scales, zeros))
    codes = np.clip(np.rint(weight / scale) + zero, 0, 15)
    return codes, zeros, scales, (codes - zero) * scale


# Each packer takes a weight [N, K]. It gives the module's tensors and the weight that they hold, or
# None if the format has no room for that shape.


def pack_awq(weight):
    if weight.shape[0] % 8 or weight.shape[1] % GROUP:
        return None
    codes, zeros, scales, values = int4(weight)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    packed = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
    return packed | {"scales": scales.T}, values


def pack_gptq(weight):
    """With the columns grouped out of order, as `desc_act` leaves them."""
    order = np.argsort(np.arange(weight.shape[1]) % 3, kind="stable")
    place = np.argsort(order)
    codes, zeros, scales, values = int4(weight[:, order])
    packed = {"qweight": words(codes[:, place]).T, "qzeros": words(zeros.T), "scales": scales.T}
    return packed | {"g_idx": (place // GROUP).astype("<i4")}, values[:, place]


def pack_bnb_int8(weight):
    largest = np.abs(weight).max(1, keepdims=True)
    codes = np.rint(weight / largest * 127)
    packed = {"weight": codes.astype("i1"), "SCB": largest[:, 0], "weight_format": np.uint8(0)}
    return packed, codes * largest / 127


def pack_nf4(weight):
    blocks = weight.reshape(-1, 64)
    largest = np.abs(blocks).max(1, keepdims=True)
    codes = nearest(NF4, blocks / largest)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": weight.shape}
    packed = {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).reshape(-1, 1),
        "weight.absmax": largest[:, 0],
        "weight.quant_map": NF4,
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }
    return packed, (NF4[codes] * largest).reshape(weight.shape)


def pack_nvfp4(weight):
    overall = np.abs(weight).max() / np.float32(6 * 448)
    scale_codes, scales = signed_codes(
        E4M3, per_block(np.maximum, abs(weight), 1, 16) / 6 / overall
    )
    scale = spread(scales, weight, 1, 16) * overall
    codes, values = signed_codes(E2M1, weight / scale)
    packed = {
        "weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": Stored("F8_E4M3", scale_codes),
        "weight_scale_2": overall,
    }
    return packed, values * scale


def pack_fp8(weight):
    scales = per_block(np.maximum, abs(weight), *FP8_BLOCK) / 448
    scale = spread(scales, weight, *FP8_BLOCK)
    codes, values = signed_codes(E4M3, weight / scale)
    return {"weight": Stored("F8_E4M3", codes), "weight_scale_inv": scales}, values * scale


def pack_f16(weight):
    return {"weight": weight.astype("<f2")}, weight.astype("<f2")


INT4 = {"bits": 4, "group_size": GROUP}
GPTQ = {"checkpoint_format": "gptq_v2", "sym": False, "desc_act": True}
BNB = {"quant_method": "bitsandbytes"}
# A format's packer, and its quantization_config.
FORMATS = {
    "f16": (pack_f16, None),
    "awq": (pack_awq, {"quant_method": "awq", "version": "gemm", "zero_point": True, **INT4}),
    "gptq": (pack_gptq, {"quant_method": "gptq", **GPTQ, **INT4}),
    "bnb-int8": (pack_bnb_int8, {**BNB, "load_in_8bit": True}),
    "nf4": (pack_nf4, {**BNB, "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "nvfp4": (pack_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "fp8": (pack_fp8, {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}),
}


def projections(name, tensor):
    """The linear layers that a tensor holds, as views [N, K] by module. Experts come one by one."""
    owner, _, kind = name.rpartition(".")
    if not owner.endswith("experts"):
        is_projection = kind == "weight" and tensor.ndim == 2 and not NOT_PROJECTIONS.search(name)
        return {owner: tensor} if is_projection else {}
    experts = tensor.swapaxes(1, 2) if "feed_forward" in name else tensor  # Llama 4's are [K, N]
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    return {
        f"{owner}.{index}.{part}": weight
        for index, expert in enumerate(experts)
        for part, weight in zip(parts, np.split(expert, len(parts)), strict=True)
    }


def repack(source: Path, folder: Path, form: str, skipped: tuple[str, ...] = ()):
    """Copies a checkpoint with its projections in `form`, but for those with a word of `skipped`.

    Returns the source's tensors, with the values that the copy holds.
    """
    pack, quantization = FORMATS[form]
    tensors, stored = read_tensors(source), {}
    for name, tensor in tensors.items():
        modules = {} if any(word in name for word in skipped) else projections(name, tensor)
        if not modules:
            stored[name] = narrowed(tensor)
        for module, weight in modules.items():
            packed, weight[:] = pack(weight) or ({"weight": narrowed(weight)}, weight)
            stored |= {f"{module}.{part}": value for part, value in packed.items()}
    ignore = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(source, folder, ignore=ignore, dirs_exist_ok=True)
    write_tensors(folder / "model.safetensors", stored)
    if quantization:
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = quantization
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return tensors
