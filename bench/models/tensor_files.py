"""Writes safetensors files. The library's numpy writer has no BF16 or FP8."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

DTYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1"}
_NAMES = {np.dtype(code): name for name, code in DTYPES.items()}


@dataclass(frozen=True)
class Stored:
    """A tensor of any type that safetensors names, as an array of elements of that size."""

    dtype: str
    bits: NDArray[Any]


def write_tensors(
    file: Path, tensors: Mapping[str, Stored | NDArray[Any]], metadata: dict[str, str] | None = None
) -> None:
    stored = {
        k: v if isinstance(v, Stored) else Stored(_NAMES[v.dtype], v) for k, v in tensors.items()
    }
    # Wide elements go first, which keeps every tensor aligned.
    ordered = sorted(stored.items(), key=lambda item: -item[1].bits.itemsize)
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.bits.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.bits.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            out.write(tensor.bits.tobytes())


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
