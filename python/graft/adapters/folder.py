"""A folder of adapters, each named by its path inside it, less a GGUF file's ending."""

import os
from collections.abc import Iterator
from pathlib import Path

from graft.base.gguf import SUFFIX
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
        """The adapter's folder or file. Paths and symlinks that leave the root give None."""
        if any(not part or part.startswith(".") for part in name.split("/")):
            return None
        try:
            folder = Path(os.path.realpath(self._root / name))
            if folder.is_relative_to(self._root) and (folder / CONFIG).is_file():
                return str(folder)
            file = Path(os.path.realpath(self._root / (name + SUFFIX)))
            return str(file) if file.is_relative_to(self._root) and file.is_file() else None
        except (OSError, ValueError):  # the name is too long or has an illegal character
            return None

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Yields (name, path). Adapters nested in another adapter's folder are not listed."""
        for parent, children, files in os.walk(self._root):
            others = []
            stems = (file.removesuffix(SUFFIX) for file in files if file.endswith(SUFFIX))
            for child in sorted({*children, *filter(None, stems)}):
                name = Path(parent, child).relative_to(self._root).as_posix()
                if path := self.find(name):
                    yield name, path
                elif child in children and not child.startswith("."):
                    others.append(child)
            children[:] = others
