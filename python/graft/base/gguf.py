"""The metadata of a GGUF file, checked for type as it is read."""

import os
from pathlib import Path
from typing import TypeVar

from graft import _core
from graft.errors import CheckpointError, brief

_T = TypeVar("_T")
SUFFIX = ".gguf"
_MAGIC = b"GGUF"
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def is_gguf(path: Path) -> bool:
    """Whether this is a file that is named as GGUF or starts like it. Ollama's have no suffix."""
    if not os.path.isfile(path):
        return False
    if path.suffix.lower() == SUFFIX:
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


class Metadata:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._header = _core.GgufHeader(path)

    def model_type(self) -> str | None:
        """The family's name in Hugging Face's configs, if this is a model that graft runs."""
        try:
            return _core.model_type_of(self.path)
        except CheckpointError:
            return None

    def get(self, key: str, kind: type[_T]) -> _T | None:
        value = self._header.get(key)
        return None if value is None else self._checked(key, value, kind)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, bool)
        return default if value is None else value

    def array(self, key: str, kind: type[_T]) -> list[_T]:
        """Empty if the key is absent."""
        values = self._header.get(key)
        if values is None:
            return []
        if not isinstance(values, list):
            raise self.malformed(key, f"is {brief(values)}, but must be an array")
        if values:  # the items of an array have one type
            self._checked(f"{key}[0]", values[0], kind)
        return values

    def malformed(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {key} {cause}. Convert the model again.")

    def _checked(self, key: str, value: object, kind: type[_T]) -> _T:
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.malformed(key, f"is {brief(value)}, but must be {_KINDS[kind]}")
        return value
