"""Each 4- and 8-bit format's config, and a module's tensors made of random bytes.

Scales give the weights a deviation of about 0.02, so activations stay in their usual range.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench.models.packing import NF4
from bench.models.tensor_files import Stored

STD = 0.02
GROUP = 128
# The root mean square of uniformly random codes.
INT4_RMS, INT8_RMS, E2M1_RMS, E4M3_RMS, TABLE_RMS = 4.6, 74.0, 2.9, 150.0, 0.55
ELEMENT_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "I32": 4}
FP4 = [sign * x / 192 for sign in (1, -1) for x in (0, 1, 128, 192, 64, 96, 32, 48)]

RANDOM = np.random.default_rng(0)


Module = dict[str, Stored]


@dataclass(frozen=True)
class Layout:
    bits: int
    config: dict[str, Any]
    module: Callable[[int, int], Module]  # from outputs and inputs


def codes(dtype: str, *shape: int) -> Stored:
    size = ELEMENT_BYTES[dtype]
    values = np.frombuffer(RANDOM.bytes(size * int(np.prod(shape))), f"u{size}").reshape(shape)
    if dtype == "F8_E4M3":  # magnitudes from 2 to 448: no NaN
        values = (values & 0x80) | np.minimum(values & 0x7F | 0x40, 0x7E)
    return Stored(dtype, values)


def scales(dtype: str, typical: float, *shape: int) -> Stored:
    values = np.asarray(typical * RANDOM.uniform(0.75, 1.25, shape), np.float32)
    if dtype == "BF16":
        return Stored(dtype, (values.view(np.uint32) >> 16).astype(np.uint16))
    if dtype == "U8":  # E8M0
        return Stored(dtype, (values.view(np.uint32) >> 23).astype(np.uint8))
    return Stored(dtype, values.astype(np.float16) if dtype == "F16" else values)


def awq(n: int, k: int) -> Module:
    # Zero points of 7 and 8, as asymmetric rounding mostly gives.
    zeros = 0x77777777 + (codes("I32", k // GROUP, n // 8).bits & 0x11111111)
    return {
        "qweight": codes("I32", k, n // 8),
        "qzeros": Stored("I32", zeros),
        "scales": scales("F16", STD / INT4_RMS, k // GROUP, n),
    }


def gptq(bits: int, act_order: bool, n: int, k: int) -> Module:
    groups = np.arange(k, dtype=np.int32) // GROUP
    middle = 0x77777777 if bits == 4 else 0x7F7F7F7F
    # Projections that share an input share its order.
    order = np.random.default_rng(k).permutation(groups) if act_order else groups
    return {
        "qweight": codes("I32", k * bits // 32, n),
        "qzeros": Stored("I32", np.full((k // GROUP, n * bits // 32), middle, np.int32)),
        "scales": scales("F16", STD / (INT4_RMS if bits == 4 else INT8_RMS), k // GROUP, n),
        "g_idx": Stored("I32", order),
    }


def w4a16(n: int, k: int) -> Module:
    scale = scales("BF16", STD / INT4_RMS, n, k // GROUP)
    return {"weight_packed": codes("I32", n, k // 8), "weight_scale": scale}


def int8(name: str, dtype: str, factor: float, n: int, k: int) -> Module:
    return {"weight": codes("I8", n, k), name: scales(dtype, factor * STD / INT8_RMS, n, 1)}


def fp8(name: str, dtype: str, block: tuple[int, int], n: int, k: int) -> Module:
    grid = (-(-n // block[0]), -(-k // block[1]))
    return {"weight": codes("F8_E4M3", n, k), name: scales(dtype, STD / E4M3_RMS, *grid)}


def nvfp4(is_modelopt: bool, n: int, k: int) -> Module:
    group_scales = Stored("F8_E4M3", codes("U8", n, k // 16).bits & 0x07 | 0x68)  # 64 to 120
    overall = STD / E2M1_RMS / 92
    return {
        "weight" if is_modelopt else "weight_packed": codes("U8", n, k // 2),
        "weight_scale": group_scales,
        "weight_scale_2" if is_modelopt else "weight_global_scale": scales(
            "F32", overall if is_modelopt else 1 / overall, 1
        ),
    }


def mxfp4(n: int, k: int) -> Module:
    scale = scales("U8", 1.2 * STD / E2M1_RMS, n, k // 32)
    return {"weight_packed": codes("U8", n, k // 2), "weight_scale": scale}


def bitsandbytes(kind: str, n: int, k: int) -> Module:
    """With nested scales, the smallest form on disk."""
    absmax, num_blocks = STD / TABLE_RMS, n * k // 64
    state = {"shape": [n, k], "blocksize": 64, "nested_blocksize": 256, "nested_offset": absmax}
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return {
        "weight": codes("U8", n * k // 2, 1),
        "weight.absmax": codes("U8", num_blocks),
        "weight.nested_absmax": scales("F32", absmax / 4, num_blocks // 256),
        "weight.nested_quant_map": Stored("F32", np.linspace(-1, 1, 256, dtype=np.float32)),
        "weight.quant_map": Stored("F32", np.array(NF4 if kind == "nf4" else FP4, np.float32)),
        f"weight.quant_state.bitsandbytes__{kind}": Stored("U8", text),
    }


def gptq_layout(bits: int, act_order: bool = False) -> Layout:
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": act_order}
    return Layout(bits, config, partial(gptq, bits, act_order))


def preset(name: str) -> dict[str, Any]:
    return {"quant_method": "compressed-tensors", "config_groups": {name: ["Linear"]}}


ALL = 1 << 30
LAYOUTS = {
    "awq": Layout(4, {"quant_method": "awq", "bits": 4, "group_size": GROUP}, awq),
    "gptq": gptq_layout(4),
    "gptq-act-order": gptq_layout(4, act_order=True),
    "ct-w4a16": Layout(4, preset("W4A16"), w4a16),
    "ct-nvfp4": Layout(4, preset("NVFP4A16"), partial(nvfp4, False)),
    "ct-mxfp4": Layout(4, preset("MXFP4A16"), mxfp4),
    "modelopt-nvfp4": Layout(4, {"quant_algo": "NVFP4"}, partial(nvfp4, True)),
    "bnb-nf4": Layout(4, {"load_in_4bit": True}, partial(bitsandbytes, "nf4")),
    "bnb-fp4": Layout(4, {"load_in_4bit": True}, partial(bitsandbytes, "fp4")),
    "gptq-8": gptq_layout(8),
    "ct-w8a8": Layout(8, preset("W8A8"), partial(int8, "weight_scale", "BF16", 1)),
    "bnb-int8": Layout(8, {"load_in_8bit": True}, partial(int8, "SCB", "F32", 127)),
    "ct-fp8": Layout(8, preset("FP8_DYNAMIC"), partial(fp8, "weight_scale", "BF16", (1, ALL))),
    "ct-mxfp8": Layout(8, preset("MXFP8A16"), partial(fp8, "weight_scale", "U8", (1, 32))),
    "fp8-block": Layout(
        8,
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, "weight_scale_inv", "F32", (128, 128)),
    ),
    "modelopt-fp8": Layout(
        8, {"quant_algo": "FP8"}, partial(fp8, "weight_scale", "F32", (ALL, ALL))
    ),
}
