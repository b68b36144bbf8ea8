"""Adapters by name."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graft import _core
from graft.errors import AdapterError, HubError, InvalidRequestError, OptionError, brief
from graft.hub import Hub

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoRARequest:
    """Asks for the PEFT adapter in the folder or hub repository `lora_path`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False  # read the files again even if they look unchanged

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise InvalidRequestError(
                f"lora_int_id must be at least 1, not {brief(self.lora_int_id)}.", "lora_int_id"
            )
        if not os.fspath(self.lora_path):
            raise InvalidRequestError("lora_path must name a folder or a hub id.", "lora_path")


@dataclass(frozen=True)
class LoadedAdapter:
    name: str
    path: str  # as the user wrote it
    base_model_name: str | None
    handle: _core.Adapter
    stamp: tuple[object, ...]  # of its files, when they were read


class AdapterRegistry:
    """Maps names to handles. A request keeps the handle it got, whatever becomes of the name."""

    def __init__(self, engine: _core.Engine, hub: Hub, *, enabled: bool) -> None:
        self._engine = engine
        self._hub = hub
        self._enabled = enabled
        self._adapters: dict[str, LoadedAdapter] = {}

    def __iter__(self) -> Iterator[LoadedAdapter]:
        return iter(list(self._adapters.values()))

    def get(self, name: str) -> LoadedAdapter | None:
        return self._adapters.get(name)

    def load(self, name: str, path: str, base_model_name: str | None = None) -> LoadedAdapter:
        """Reads an adapter and gives it `name`. If that fails, the name keeps its old meaning."""
        if not self._enabled:
            raise OptionError(f"Adapter {path!r} cannot be loaded while enable_lora is off.")
        stamp = _stamp(path)
        try:
            handle = self._engine.load_adapter(self._hub.adapter(path))
        except (AdapterError, HubError) as error:
            raise type(error)(f"Adapter {name!r}: {error}") from error
        for warning in handle.warnings:
            logger.warning("Adapter %r: %s", name, warning)
        logger.info("Adapter %r: rank %d on %d modules", name, handle.rank, handle.num_modules)
        self._adapters[name] = LoadedAdapter(name, path, base_model_name, handle, stamp)
        return self._adapters[name]

    def resolve(self, request: LoRARequest) -> LoadedAdapter:
        """Loads on first use, and again if the name now stands for other or rewritten files."""
        path = os.fspath(request.lora_path)
        known = self.get(request.lora_name)
        is_current = known and known.path == path and _stamp(path) in (known.stamp, ())
        if known and is_current and not request.load_inplace:
            return known
        return self.load(request.lora_name, path, request.base_model_name)


def _stamp(path: str) -> tuple[object, ...]:
    """Changes when a folder's adapter files do. Empty for a hub id, or if the files are gone."""
    try:
        stats = [file.stat() for file in sorted(Path(os.path.expanduser(path)).glob("adapter_*"))]
    except (OSError, ValueError):
        return ()
    return tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
