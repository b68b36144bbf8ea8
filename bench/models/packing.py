"""Rounds weights to 4-bit codes and packs them, for the benchmarks and the test fixtures."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NF4 = np.fromstring(
    "-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.09105004 0 0.0795803"
    " 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1",
    np.float32,
    sep=" ",
)


def per_block(reduce: np.ufunc, weight: Array, rows: int, cols: int) -> Array:
    """Reduces blocks of rows x cols, of which the last may be short."""
    by_cols = reduce.reduceat(weight, range(0, weight.shape[1], cols), axis=1)
    return reduce.reduceat(by_cols, range(0, weight.shape[0], rows), axis=0)


def spread(blocks: Array, weight: Array, rows: int, cols: int) -> Array:
    """Repeats each block's value over its part of `weight`."""
    return blocks.repeat(rows, 0).repeat(cols, 1)[: weight.shape[0], : weight.shape[1]]


def words(codes: Array, order: Iterable[int] = range(8)) -> Array:
    """Packs each row's 4-bit codes into 32-bit words. Nibble i of a word holds code order[i]."""
    padded = np.pad(codes.astype("u1"), [(0, 0), (0, -codes.shape[1] % 8)])
    packed = np.zeros((len(codes), padded.shape[1] // 8), "<u4")
    for nibble, index in enumerate(order):
        packed |= padded[:, index::8].astype("<u4") << 4 * nibble
    return packed.view("<i4")


def int4(weight: Array, group: int) -> tuple[Array, Array, Array, Array]:
    """Codes [N, K], zero points and scales [N, groups], and the values that they stand for."""
    low = np.minimum(per_block(np.minimum, weight, 1, group), 0)
    scales = ((np.maximum(per_block(np.maximum, weight, 1, group), 0) - low) / 15).astype("<f2")
    zeros = np.clip(np.rint(-low / scales), 0, 15)
    scale, zero = (spread(each.astype("<f4"), weight, 1, group) for each in (scales, zeros))
    codes = np.clip(np.rint(weight / scale) + zero, 0, 15)
    return codes, zeros, scales, (codes - zero) * scale


def awq(weight: Array, group: int) -> tuple[dict[str, Array], Array]:
    """A module's tensors in AWQ's gemm layout, and the weight that they hold."""
    codes, zeros, scales, values = int4(weight, group)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    packed = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
    return packed | {"scales": scales.T}, values


def awq_config(group: int) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "zero_point": True,
        "bits": 4,
        "group_size": group,
    }
