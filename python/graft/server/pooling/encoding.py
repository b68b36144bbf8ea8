"""Writes values as bytes, in the types that vLLM's `embed_dtype` names."""

import base64
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from graft.types.outputs import Values

EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]

_ORDERS = {"native": "=", "big": ">", "little": "<"}


@dataclass(frozen=True)
class _SmallFloat:
    mantissa_bits: int
    min_exponent: int  # of a normal number
    largest_code: int


# The types that numpy lacks.
_SMALL_FLOATS = {
    "bfloat16": _SmallFloat(7, -126, 0x7F7F),
    "fp8_e4m3": _SmallFloat(3, -6, 0x7E),
    "fp8_e5m2": _SmallFloat(2, -14, 0x7B),
}


def item_bytes(dtype: EmbedDtype) -> int:
    return {"float32": 4, "float16": 2, "bfloat16": 2}.get(dtype, 1)


def to_bytes(values: "Values", dtype: EmbedDtype, endianness: Endianness) -> bytes:
    order, width = _ORDERS[endianness], item_bytes(dtype)
    if dtype in _SMALL_FLOATS:
        return _codes(values, _SMALL_FLOATS[dtype], 8 * width).astype(f"{order}u{width}").tobytes()
    return values.astype(f"{order}f{width}", copy=False).tobytes()


def to_base64(values: "Values", dtype: EmbedDtype, endianness: Endianness) -> str:
    return base64.b64encode(to_bytes(values, dtype, endianness)).decode()


def to_sign_bits(values: "Values") -> list[int]:
    """Bytes with a bit for each value, from the highest, that is set unless it is negative."""
    import numpy as np

    return list(np.packbits(values >= 0).tobytes())


def _codes(values: "Values", form: _SmallFloat, num_bits: int) -> "Values":
    """Rounds to the nearest, ties to even, and saturates."""
    import numpy as np

    size = np.abs(values.astype(np.float64))
    # A subnormal number shares the exponent of the smallest normal one.
    exponent = np.frexp(np.maximum(size, 2.0**form.min_exponent))[1] - 1
    # With its leading 1, which carries into the exponent's bits.
    mantissa = np.rint(np.ldexp(size, form.mantissa_bits - exponent))
    unsigned = ((exponent - form.min_exponent) << form.mantissa_bits) + mantissa
    codes: Values = np.minimum(unsigned, form.largest_code) + np.signbit(values) * 2 ** (
        num_bits - 1
    )
    return codes
