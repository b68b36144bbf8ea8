"""Fits the served checkpoint's channel scales against an original model, and caches them."""

import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from graft import _core
from graft.adapters.excerpt import write_excerpt
from graft.checkpoint.hub import Hub, Snapshot
from graft.checkpoint.layout import stamp
from graft.errors import AdapterError

logger = logging.getLogger(__name__)

_MODEL_FILES = ("*config.json", "*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin")


class ScaleCache:
    """Caches channel scales in memory and on disk.

    Thread-safe. Failures are not cached, so the next load retries.
    """

    def __init__(self, engine: _core.Engine, hub: Hub) -> None:
        self._engine = engine
        self._hub = hub
        self._known: dict[object, _core.ChannelScales] = {}
        self._locks: dict[object, threading.Lock] = {}

    def against_folder(self, folder: Path) -> _core.ChannelScales:
        identity = (os.path.realpath(folder), stamp(folder, _MODEL_FILES))

        def find() -> _core.ChannelScales:
            return self._stored(
                str(folder), identity, lambda: self._engine.fit_channel_scales(folder)
            )

        return self._once(identity, find)

    def against_repository(self, name: str, revision: str | None) -> _core.ChannelScales:
        def find() -> _core.ChannelScales:
            snapshot = self._hub.snapshot(name, revision)
            return self._stored(name, (name, snapshot.commit), lambda: self._fit_excerpt(snapshot))

        return self._once((name, revision), find)

    def _once(self, key: object, find: Callable[[], _core.ChannelScales]) -> _core.ChannelScales:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._known:
                self._known[key] = find()
            return self._known[key]

    def _stored(
        self, name: str, identity: object, fit: Callable[[], _core.ChannelScales]
    ) -> _core.ChannelScales:
        key = hashlib.sha256(ascii((self._engine.info.fingerprint, identity)).encode())
        file = _cache_folder() / f"{key.hexdigest()[:32]}.safetensors"
        if os.path.exists(file):
            try:
                return self._engine.load_channel_scales(file)
            except AdapterError as error:
                logger.warning(
                    "Cached channel scales are of no use, so they are refitted: %s", error
                )
        logger.info("Fitting channel scales against %r", name)
        scales = fit()
        logger.info("Channel scales against %r: %s", name, scales.summary)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            scales.save(file)
        except (OSError, AdapterError) as error:
            logger.warning("Channel scales cannot be cached (%s). Check XDG_CACHE_HOME.", error)
        return scales

    def _fit_excerpt(self, snapshot: Snapshot) -> _core.ChannelScales:
        with tempfile.TemporaryDirectory(prefix="graft-original-") as folder:
            write_excerpt(snapshot, self._engine.original_parts(), Path(folder))
            return self._engine.fit_channel_scales(Path(folder))


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "graft", "scales")
