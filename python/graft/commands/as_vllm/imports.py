"""Redirects `import vllm` to graft, in this process only. Nothing is installed or written."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import graft

# Programs branch on vLLM's version, so report the version whose interface graft follows.
VLLM_VERSION = "0.25.0"
_NAME = "vllm"


def install() -> None:
    """Installs the import hook, which takes precedence over an installed vLLM."""
    sys.meta_path.insert(0, _Finder())


def in_graft(module: str) -> str:
    """The name of graft's counterpart of a vLLM module. Any other name stays as it is."""
    package, dot, rest = module.partition(".")
    return f"graft{dot}{rest}" if package == _NAME else module


def _lacks(name: str) -> str:
    return (
        f"graft has no counterpart of {name}, so this program cannot use it under `graft as-vllm`. "
        "docs/reference/python.md lists what graft offers."
    )


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if in_graft(fullname) == fullname:
            return None
        try:
            is_found = importlib.util.find_spec(in_graft(fullname)) is not None
        except ModuleNotFoundError:  # its parent is no package
            is_found = False
        if not is_found:
            # With `name` unset, `from vllm import x` does not replace this message with Python's.
            raise ModuleNotFoundError(_lacks(fullname))
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        """Makes `module` a proxy, so a program's patches and imports do not alter graft's own."""
        real = importlib.import_module(in_graft(module.__name__))

        def forward(name: str) -> object:
            if not hasattr(real, name):
                raise AttributeError(_lacks(f"{module.__name__}.{name}"))
            value = getattr(real, name)
            if isinstance(value, types.ModuleType) and value.__name__ == f"{real.__name__}.{name}":
                return importlib.import_module(f"{module.__name__}.{name}")
            return value

        public = [name for name in vars(real) if not name.startswith("_")]
        vars(module).update(__getattr__=forward, __all__=getattr(real, "__all__", public))
        if "__version__" in vars(real):
            vars(module)["__version__"] = VLLM_VERSION

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        if context is None or (context.name or _NAME).lower() == _NAME:
            yield _Distribution()


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = (
            f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VLLM_VERSION}\n"
            f"Summary: graft {graft.__version__}, standing in for vLLM\n"
        )
        return {"METADATA": metadata, "top_level.txt": f"{_NAME}\n"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:  # noqa: ANN401
        return Path(graft.__file__).parents[1] / path
