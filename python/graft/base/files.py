"""Reads a checkpoint's small text files, in UTF-8 or UTF-16 and with any line endings."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graft.errors import CheckpointError

Json = dict[str, Any]


def read_utf8(path: Path) -> bytes:
    """The file's text as UTF-8, without a byte order mark. A UTF-8 file is not decoded."""
    with _explained(path):
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").encode()
        return data.removeprefix(codecs.BOM_UTF8)


def read_text(path: Path) -> str:
    """The file's text, with every line ending as a line feed."""
    with _explained(path):
        return io.TextIOWrapper(io.BytesIO(read_utf8(path)), "utf-8").read()


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path}: cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise CheckpointError(f"{path}: is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_json(path: Path) -> Json:
    """The object in a JSON file."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, text, f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, text, "must hold a JSON object")
    return value


def read_optional_json(path: Path) -> Json:
    """As read_json, but a file that does not exist is an empty object."""
    return read_json(path) if path.exists() or path.is_symlink() else {}


def damaged(path: Path, text: str, cause: str) -> CheckpointError:
    """The error for a file that could not be parsed. `text` is the start of its content."""
    if text.startswith("version https://git-lfs"):
        return CheckpointError(f"{path}: is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return CheckpointError(f"{path}: {cause}. Correct the file or download it again.")
