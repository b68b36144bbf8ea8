"""A folder of adapters, each named by its path inside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from graft.checkpoint.layout import CONFIG
from graft.errors import OptionError


class AdapterFolder:
    def __init__(self, path: str) -> None:
        self._root = Path(os.path.realpath(os.path.expanduser(path)))
        if not os.path.isdir(self._root):
            raise OptionError(
                f"The folder of adapters {path!r} is not a folder. Check --lora-dir, or "
                "VLLM_LORA_RESOLVER_CACHE_DIR."
            )

    def find(self, name: str) -> str | None:
        """The folder of the adapter `name`. Paths and symlinks that leave the root give None."""
        if any(not part or part.startswith(".") for part in name.split("/")):
            return None
        try:
            folder = Path(os.path.realpath(self._root / name))
            is_adapter = folder.is_relative_to(self._root) and (folder / CONFIG).is_file()
        except (OSError, ValueError):  # the name is too long or has an illegal character
            return None
        return str(folder) if is_adapter else None

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Yields (name, folder). Adapters nested in another adapter's folder are not listed."""
        for parent, children, _ in os.walk(self._root):
            others = []
            for child in sorted(children):
                name = Path(parent, child).relative_to(self._root).as_posix()
                if folder := self.find(name):
                    yield name, folder
                elif not child.startswith("."):
                    others.append(child)
            children[:] = others
