"""Copies the weights of a hub model that are needed to fit channel scales.

Weights that are not in the download cache are fetched with HTTP range requests.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from graft import _core
from graft.base.files import Json
from graft.checkpoint.hub import Snapshot
from graft.errors import CheckpointError

_NUM_CONNECTIONS = 8
_PLAIN_TYPES = ("F16", "BF16", "F32")
_MODULE = re.compile(r"(?P<name>.*?)\.(weight\b.*|[^.]*)")
_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)")


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: list[int]
    file: str
    offset_bytes: int
    size_bytes: int

    def leading_rows(self, num_rows: int) -> "_Tensor":
        if len(self.shape) < 2 or num_rows >= self.shape[0]:
            return self
        shape, size = [num_rows, *self.shape[1:]], self.size_bytes // self.shape[0] * num_rows
        return replace(self, shape=shape, size_bytes=size)

    def expert(self, index: int, name: str) -> "_Tensor":
        size = self.size_bytes // self.shape[0]
        offset = self.offset_bytes + index * size
        return replace(self, name=name, shape=self.shape[1:], offset_bytes=offset, size_bytes=size)


def write_excerpt(snapshot: Snapshot, parts: Sequence[_core.OriginalPart], folder: Path) -> None:
    """Fills `folder` with the configs and one model.safetensors."""
    for config in snapshot.folder.glob("*config.json"):
        shutil.copyfile(config, folder / config.name)
    pool = ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-fetch")
    with (folder / "model.safetensors").open("wb", buffering=0) as file:
        try:
            listings = pool.map(lambda name: _list_tensors(snapshot, name), snapshot.weight_files())
            tensors = _select([tensor for listing in listings for tensor in listing], parts)
            header, offsets = _lay_out(tensors)
            file.write(header)

            def copy(tensor: _Tensor, offset: int) -> None:
                data = snapshot.read(tensor.file, tensor.offset_bytes, tensor.size_bytes)
                os.pwrite(file.fileno(), data, len(header) + offset)

            list(pool.map(copy, tensors, offsets))
        finally:
            pool.shutdown(cancel_futures=True)


def _list_tensors(snapshot: Snapshot, file: str) -> list[_Tensor]:
    prefix, header = snapshot.read_header(file)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        start = len(prefix) + len(header)
        return [_tensor(name, entry, file, start) for name, entry in entries.items()]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{file}: has no valid safetensors header ({error}).") from error


def _tensor(name: str, entry: Json, file: str, data_offset: int) -> _Tensor:
    begin, end = map(int, entry["data_offsets"])
    if not 0 <= begin <= end:
        raise ValueError(f"{name} lies from {begin} to {end}")
    shape = list(map(int, entry["shape"]))
    return _Tensor(name, str(entry["dtype"]), shape, file, data_offset + begin, end - begin)


def _select(tensors: list[_Tensor], parts: Sequence[_core.OriginalPart]) -> list[_Tensor]:
    """The tensors to copy for `parts`.

    An unquantized weight is cut to its leading rows. A quantized weight cannot be cut, so every
    tensor of its module is copied.
    """
    by_name = {_core.common_name(tensor.name): tensor for tensor in tensors}
    by_module = defaultdict(list)
    for name, tensor in by_name.items():
        if (module := _MODULE.fullmatch(name)) and not name.endswith(".bias"):
            by_module[_core.common_name(module["name"])].append(tensor)
    selected: dict[str, _Tensor] = {}
    for part in parts:
        name = _core.common_name(part.module)
        # A transposed tensor's leading rows are spread over all of it, so no range holds them.
        own = by_module.get(name) or ([] if part.fused_is_transposed else _unfused(name, by_name))
        if len(own) == 1 and own[0].dtype in _PLAIN_TYPES:
            own = [own[0].leading_rows(part.num_rows)]
        selected |= {tensor.name: tensor for tensor in own}
    return list(selected.values())


def _unfused(module: str, by_name: dict[str, _Tensor]) -> list[_Tensor]:
    """An expert's gate_proj or down_proj, sliced from an unquantized fused tensor.

    The result is the expert's whole slice. In gate_up_proj, the gate is its leading rows.
    """
    expert = _EXPERT.fullmatch(module)
    if not expert:
        return []
    parameter = {"gate_proj": "gate_up_proj"}.get(expert["projection"], expert["projection"])
    fused, index = by_name.get(f"{expert['experts']}.{parameter}"), int(expert["index"])
    if not fused or fused.dtype not in _PLAIN_TYPES or len(fused.shape) != 3:
        return []
    return [fused.expert(index, f"{module}.weight")] if index < fused.shape[0] else []


def _lay_out(tensors: list[_Tensor]) -> tuple[bytes, list[int]]:
    """A safetensors header, and where each tensor's bytes go after it."""
    entries, offsets, end = {}, [], 0
    for tensor in tensors:
        offsets.append(end)
        span = [end, end := end + tensor.size_bytes]
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
