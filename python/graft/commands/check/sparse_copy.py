"""Copies a hub model without its weights, as sparse files with only their headers."""

import fnmatch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graft import _core
from graft.base import mistral
from graft.checkpoint.hub import PICKLED_WEIGHTS, Snapshot
from graft.checkpoint.sentence_config import module_paths, transformer_folder
from graft.commands.check.sparse_zip import fill_torch_file
from graft.errors import HubError

_NUM_CONNECTIONS = 16
_FIRST_READ_BYTES = 2**16
_MAX_GGUF_HEADER_BYTES = 2**27  # one with 262,144 tokens and their merges has 2**24


def write_sparse_copy(snapshot: Snapshot, folder: Path, *, wants_mistral: bool = False) -> None:
    """Each file keeps its true size, so a file that is truncated on the hub is still detected."""
    for config in snapshot.folder.glob("*.json"):
        (folder / config.name).symlink_to(config.absolute())
    # The snapshot has the whole folders of sentence-transformers' modules.
    for name in {Path(path).parts[0] for path in module_paths(snapshot.folder) if path}:
        if (snapshot.folder / name).is_dir():
            (folder / name).symlink_to((snapshot.folder / name).absolute())
    if transformer_folder(folder) != folder:
        return

    def write_header(name: str) -> None:
        size = snapshot.size(name)
        if name.endswith(".safetensors"):
            _write_sparse(folder / name, b"".join(snapshot.read_header(name, size)), size)
        else:
            _write_sparse(folder / name, b"", size)
            fill_torch_file(snapshot, folder / name)

    # The engine refuses an index that names anything but a file beside it.
    names = [name for name in _weight_files(snapshot, wants_mistral) if Path(name).name == name]
    with ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-fetch") as pool:
        list(pool.map(write_header, names))


def write_sparse_gguf(snapshot: Snapshot, files: list[str], folder: Path) -> Path:
    """Puts the files side by side, and returns the first."""

    def write_header(name: str) -> Path:
        path, size, start = folder / Path(name).name, snapshot.size(name), b""
        # A header does not state its length, so each read doubles the part that is known.
        limit = min(size, _MAX_GGUF_HEADER_BYTES)
        while len(start) < limit and _core.is_cut_gguf_header(start):
            wanted = min(max(len(start), _FIRST_READ_BYTES), limit - len(start))
            start += snapshot.read(name, len(start), wanted)
        _write_sparse(path, start, size)
        return path

    with ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-fetch") as pool:
        first, *_ = pool.map(write_header, files)
    return first


def _write_sparse(path: Path, start: bytes, size_bytes: int) -> None:
    try:
        with path.open("xb") as file:
            file.write(start)
            file.truncate(size_bytes)
    except OSError as error:
        raise HubError(
            f"{path.name}: cannot be stood in for by a sparse file in {path.parents[1]}: "
            f"{error.strerror}. Point TMPDIR at another file system."
        ) from error


def _weight_files(snapshot: Snapshot, wants_mistral: bool) -> list[str]:
    """Also finds the custom-named weight file that older quantizers wrote without an index."""
    from huggingface_hub import list_repo_files

    names = snapshot.weight_files()
    if names != ["model.safetensors"] and not wants_mistral:
        return names
    try:
        listed = list_repo_files(snapshot.name, revision=snapshot.commit, token=snapshot.token)
    except Exception:  # offline, or a failure that reading the file reports better
        return names

    def matching(*patterns: str) -> list[str]:
        return [name for pattern in patterns for name in fnmatch.filter(listed, pattern)]

    if wants_mistral:
        return matching(mistral.WEIGHTS[0])
    others = [name for name in matching("*.safetensors") if not name.startswith("adapter_model.")]
    return matching(*names) or others or matching(*PICKLED_WEIGHTS)
