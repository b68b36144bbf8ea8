"""Fetches what describes the tensors of a file from torch.save, and none of their values."""

import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graft.checkpoint.hub import Snapshot

_NUM_CONNECTIONS = 8
_LOCAL_HEADER_BYTES = 30
_CHUNK_BYTES = 2**24


class _FilledOnRead(io.FileIO):
    """A sparse file that fetches each range as it is read."""

    def __init__(self, snapshot: Snapshot, path: Path) -> None:
        super().__init__(path, "r+")
        self._snapshot = snapshot
        self._name = path.name
        self.size_bytes = path.stat().st_size

    def fill(self, offset_bytes: int, size_bytes: int) -> None:
        end = min(offset_bytes + size_bytes, self.size_bytes)
        for start in range(max(offset_bytes, 0), end, _CHUNK_BYTES):
            data = self._snapshot.read(self._name, start, min(_CHUNK_BYTES, end - start))
            os.pwrite(self.fileno(), data, start)

    def read(self, size: int | None = -1, /) -> bytes:
        self.fill(self.tell(), self.size_bytes if size is None or size < 0 else size)
        return super().read(size)


def fill_torch_file(snapshot: Snapshot, path: Path) -> None:
    """`path` is a sparse file with the name and size of one in `snapshot`."""
    with _FilledOnRead(snapshot, path) as file:
        if file.read(2) != b"PK":  # an index, or the older format, whose sizes lie among its values
            file.fill(0, file.size_bytes)
            return
        try:
            archive = zipfile.ZipFile(file)
            members = archive.infolist()
            for member in members:
                if member.filename.endswith(("/data.pkl", "/byteorder")):
                    archive.read(member)
        except (zipfile.BadZipFile, NotImplementedError, RuntimeError):
            return  # the engine names the damage
        with ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-fetch") as pool:
            list(pool.map(lambda one: file.fill(one.header_offset, _LOCAL_HEADER_BYTES), members))
