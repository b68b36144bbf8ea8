"""Reads one adapter: its weights (rebased if necessary), its tokenizer and its labels."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graft import _core
from graft.adapters.labels import Labels, read_labels
from graft.adapters.rebasing import Rebaser, Rebasing
from graft.checkpoint.hub import Hub
from graft.errors import AdapterError, HubError, brief

if TYPE_CHECKING:
    from graft.adapters.text_assets import TextAssetCache, TextAssets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedAdapter:
    handle: _core.Adapter
    text: "TextAssets"
    labels: Labels | None  # None unless it has a score head

    @property
    def size_bytes(self) -> int:
        return self.handle.size_bytes


@dataclass(frozen=True)
class Loader:
    engine: _core.Engine
    hub: Hub
    rebaser: Rebaser
    text_assets: "TextAssetCache"


@dataclass(frozen=True)
class _Identity:
    weights_digest: str
    text_digest: str
    labels: Labels | None


@dataclass(frozen=True)
class FirstRead:
    """The outcome of an adapter's first read, which a reload after eviction must reproduce."""

    folder: Path
    rebasing: Rebasing
    identity: _Identity
    version: str
    is_moved: bool
    rebase_note: str
    tasks: list[_core.Task]


class Source:
    """Reads an adapter from its path. A reload fails if the files have changed meanwhile."""

    def __init__(self, loader: Loader, name: str, path: str) -> None:
        self._loader = loader
        self.name = name
        self.path = path  # as the user wrote it
        self.first_read: FirstRead | None = None

    def read(self) -> LoadedAdapter:
        try:
            return self._read_again(self.first_read) if self.first_read else self._read_first()
        except (AdapterError, HubError) as error:
            raise type(error)(f"Adapter {brief(self.name)}: {error}") from None

    def as_member(self, weight: float) -> tuple[_core.MixMember, "TextAssets"]:
        """What a mix needs of the adapter, as of its first read, which this does if none has."""
        if self.first_read is None:
            self.read()
        first = self.first_read
        assert first
        text, text_digest = self._loader.text_assets.load(first.folder)
        if text_digest != first.identity.text_digest:
            raise AdapterError(
                f"{first.folder}: the tokenizer or the chat template has changed since the adapter "
                "was loaded. Restore it, or load the adapter anew."
            )
        return _core.MixMember(first.folder, weight, first.rebasing.scales, first.version), text

    def _read_first(self) -> LoadedAdapter:
        folder = self._loader.hub.adapter(self.path).absolute()
        rebasing = self._loader.rebaser.decide(folder)
        adapter, identity = self._read(folder, rebasing)
        handle, name = adapter.handle, brief(self.name)
        note = rebase_note(handle, rebasing)
        warnings = [*handle.warnings, *self._loader.text_assets.warnings_of(adapter.text)]
        for warning in [*warnings, *([note] if rebasing.is_unresolved else [])]:
            logger.warning("Adapter %s: %s", name, warning)
        ending = "" if rebasing.is_unresolved else f" {note}"
        logger.info(
            "Adapter %s: rank %d on %d modules.%s", name, handle.rank, handle.num_modules, ending
        )
        self.first_read = FirstRead(
            folder, rebasing, identity, handle.version, handle.is_moved, note, handle.tasks
        )
        return adapter

    def _read_again(self, first: FirstRead) -> LoadedAdapter:
        try:
            adapter, identity = self._read(first.folder, first.rebasing)
        except AdapterError as error:
            cause = f"can no longer be read ({str(error).rstrip('.')})"
        else:
            if identity == first.identity:
                return adapter
            del adapter
            cause = "have changed since it was loaded"
        raise AdapterError(
            f"it was evicted from memory, and its files in {first.folder} {cause}. Restore them, "
            "or load the name anew with load_inplace."
        )

    def _read(self, folder: Path, rebasing: Rebasing) -> tuple[LoadedAdapter, _Identity]:
        handle = self._loader.engine.load_adapter(folder, rebasing.scales)
        text, text_digest = self._loader.text_assets.load(folder)
        labels = read_labels(folder, handle.num_labels) if handle.num_labels else None
        return LoadedAdapter(handle, text, labels), _Identity(handle.digest, text_digest, labels)


def rebase_note(handle: _core.Adapter, rebasing: Rebasing) -> str:
    """A sentence that says whether the adapter was rebased, and why."""
    return handle.rebase_note if rebasing.scales else f"Not rebased: {rebasing.reason}."
