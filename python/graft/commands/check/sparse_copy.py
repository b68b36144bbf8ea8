"""Copies a hub model without its weights, as sparse files with only the safetensors headers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graft.checkpoint.hub import Snapshot
from graft.errors import HubError

_NUM_CONNECTIONS = 16


def write_sparse_copy(snapshot: Snapshot, folder: Path) -> None:
    """Each file keeps its true size, so a file that is truncated on the hub is still detected."""
    for config in snapshot.folder.glob("*.json"):
        (folder / config.name).symlink_to(config.absolute())

    def write_header(name: str) -> None:
        size = snapshot.size(name)
        start = b"".join(snapshot.read_header(name, size))
        try:
            with (folder / name).open("xb") as file:
                file.write(start)
                file.truncate(size)
        except OSError as error:
            raise HubError(
                f"{name}: cannot be stood in for by a sparse file in {folder.parent}: "
                f"{error.strerror}. Point TMPDIR at another file system."
            ) from error

    # The engine refuses an index that names anything but a file beside it.
    names = [name for name in _weight_files(snapshot) if Path(name).name == name]
    with ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-fetch") as pool:
        list(pool.map(write_header, names))


def _weight_files(snapshot: Snapshot) -> list[str]:
    """Also finds the custom-named weight file that older quantizers wrote without an index."""
    from huggingface_hub import list_repo_files

    names = snapshot.weight_files()
    if names != ["model.safetensors"]:
        return names
    try:
        listed = list_repo_files(snapshot.name, revision=snapshot.commit, token=snapshot.token)
    except Exception:  # offline, or a failure that reading the file reports better
        return names
    return names if names[0] in listed else [n for n in listed if n.endswith(".safetensors")]
