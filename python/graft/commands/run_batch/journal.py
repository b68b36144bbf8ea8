"""Keeps a batch's results as they come, so that a run that is killed loses none of them.

The first line names the settings, and the GPU if the batch began on one. Each of the others is a
request's key, a space and its result.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from graft.base.files import Json
from graft.errors import OptionError

_HEADER = b"graft-batch-journal "
_DEVICE_KEY = "began_on"
CPU = "CPU"


class Journal:
    def __init__(self, path: Path, settings: Json) -> None:
        self.path = path
        self._settings = settings
        self._first_device = CPU
        self._offsets: dict[str, int] = {}
        self._file = path.open("a+b")
        try:
            self._lock()
            self._recover(settings)
        except BaseException:
            with contextlib.suppress(OSError):
                self._file.close()
            raise

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._offsets:
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            # close() fails only when flushing a write that already failed.
            self._file.close()

    def record_device(self, device: str) -> str:
        """Returns the device that the batch began on. Records `device` if it has no results yet."""
        if not self._offsets and device != self._first_device:
            self._first_device = device
            self._start(self._settings | {_DEVICE_KEY: device})
        return self._first_device

    def add(self, key: str, result: Json) -> None:
        offset = self._append(f"{key} {json.dumps(result)}".encode())
        self._offsets[key] = offset + len(key) + 1

    def results(self, keys: list[str]) -> Iterator[bytes]:
        """Yields each key's result as a line of JSON."""
        for key in keys:
            self._file.seek(self._offsets[key])
            yield self._file.readline()

    def clear(self) -> None:
        """Forgets the results, so the file is deleted on exit. Call after writing the output."""
        self._offsets.clear()

    def _append(self, line: bytes) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(line + b"\n")
        self._file.flush()
        return offset

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(
                f"{self.path}: another run is writing this output. Wait for it, or choose another."
            ) from None

    def _recover(self, settings: Json) -> None:
        self._file.seek(0)
        header = self._file.readline()
        if not _HEADER.startswith(header[: len(_HEADER)]):
            raise OptionError(f"{self.path} is in the way. Move it, or choose another output.")
        end = len(header)
        for line in self._file:
            key, _, result = line.partition(b" ")
            if not _is_whole(result):  # a partial line from an interrupted write
                break
            self._offsets[key.decode(errors="replace")] = end + len(key) + 1
            end += len(line)
        if self._offsets:
            current = json.dumps(settings, default=str)
            self._check_settings(header.removeprefix(_HEADER), json.loads(current))
            self._file.truncate(end)
        else:
            self._start(settings)

    def _start(self, header: Json) -> None:
        self._file.truncate(0)
        self._append(_HEADER + json.dumps(header, default=str).encode())

    def _check_settings(self, stored: bytes, current: Json) -> None:
        earlier = json.loads(stored) if _is_whole(stored) else {}
        self._first_device = earlier.pop(_DEVICE_KEY, CPU)
        if changed := [
            name for name in earlier | current if earlier.get(name) != current.get(name)
        ]:
            raise OptionError(
                f"{self.path} holds results of a run with another {', '.join(changed)}. Resume "
                "with the same flags, or delete the file to start again."
            )


def _is_whole(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
