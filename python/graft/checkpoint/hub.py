"""Turns the name of a model, tokenizer or adapter into a folder, downloading it if need be."""

import glob
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from graft.base.files import read_optional_json
from graft.checkpoint import layout
from graft.checkpoint.redirects import redirected
from graft.errors import GatedError, HubError, NoSuchPathError, OfflineError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_MODEL_CONFIGS = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    _INDEX,
]
_MODEL_FILES = [*_MODEL_CONFIGS, "model.safetensors"]
_TOKENIZER, *_OLDER_VOCABULARIES = layout.VOCABULARY
_TOKENIZER_FILES = [layout.MODEL_CONFIG, _TOKENIZER, *layout.TOKEN_SETTINGS, *layout.TEMPLATES]
# vLLM downloads these files only when it needs them, so a cache that vLLM filled may lack them.
_OFTEN_ABSENT = {*_MODEL_CONFIGS[2:], "chat_template.json"}
_HEADER_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
_QUIET_SECONDS = 2
_RANGE_TIMEOUT_SECONDS = 30
_RANGE_RETRIES = 2


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model on the hub, of which only the configs need to have been downloaded."""

    name: str
    folder: Path
    token: str | None = field(repr=False)

    @property
    def commit(self) -> str:
        return self.folder.name

    def weight_files(self) -> list[str]:
        return _shards(self.folder) or ["model.safetensors"]

    def read(self, file: str, offset_bytes: int, size_bytes: int) -> bytes:
        """Part of a file: from the download cache if it is there, else by an HTTP range."""
        if size_bytes == 0:
            return b""
        if (self.folder / file).is_file():
            with (self.folder / file).open("rb") as cached:
                data = os.pread(cached.fileno(), size_bytes, offset_bytes)
        else:
            data = self._fetch(file, f"bytes={offset_bytes}-{offset_bytes + size_bytes - 1}")
        if len(data) != size_bytes:
            raise HubError(f"{file} of {self.name!r} is cut short.")
        return data

    def read_header(self, file: str, file_bytes: float = math.inf) -> tuple[bytes, bytes]:
        """The length field of a safetensors file, and the JSON header that follows it.

        The header is empty if that length is impossible for a file of `file_bytes`.
        """
        prefix = self.read(file, 0, int(min(_HEADER_LENGTH_BYTES, file_bytes)))
        size = int.from_bytes(prefix, "little")
        is_possible = size <= min(_MAX_HEADER_BYTES, file_bytes - _HEADER_LENGTH_BYTES)
        return prefix, self.read(file, len(prefix), size) if is_possible else b""

    def size(self, file: str) -> int:
        """The file's size in bytes, found without downloading it."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if (self.folder / file).is_file():
            return (self.folder / file).stat().st_size
        try:
            url = hf_hub_url(self.name, file, revision=self.commit)
            size = get_hf_file_metadata(url, token=self.token).size
            if size is None:
                raise OSError("it does not tell the size")
        except Exception as error:
            raise _failure(f"{file} of {self.name!r} is needed", error, self.commit) from error
        return size

    def _fetch(self, file: str, span: str) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        try:
            with http_stream_backoff(
                "GET",
                hf_hub_url(self.name, file, revision=self.commit),
                headers=build_hf_headers(token=self.token) | {"Range": span},
                timeout=_RANGE_TIMEOUT_SECONDS,
                max_retries=_RANGE_RETRIES,
            ) as response:
                hf_raise_for_status(response)
                if response.status_code != 206:
                    raise OSError("it does not answer range requests")
                return response.read()
        except Exception as error:
            raise _failure(f"{file} of {self.name!r} is needed", error, self.commit) from error


@dataclass(frozen=True)
class Hub:
    """Resolves names to folders, downloading from the hub. A local folder is used as it is."""

    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def model(self, name: str, revision: str | None = None) -> Path:
        return self._resolve(redirected(name), revision, _MODEL_FILES, _other_weight_files)

    def tokenizer(self, name: str, revision: str | None = None) -> Path:
        return self._resolve(redirected(name), revision, _TOKENIZER_FILES, _other_vocabulary_files)

    def adapter(self, name: str) -> Path:
        files = [layout.CONFIG, layout.WEIGHTS[0], *layout.OTHER_TRAINED_WEIGHTS, *_TOKENIZER_FILES]
        return self._resolve(name, None, files, _other_adapter_files)

    def snapshot(self, name: str, revision: str | None = None) -> Snapshot:
        return Snapshot(name, self._download(name, revision, _MODEL_CONFIGS), self.token)

    def _resolve(
        self, name: str, revision: str | None, files: list[str], rest: Callable[[Path], list[str]]
    ) -> Path:
        """Downloads `files`, then the fallback files that `rest` says are still needed.

        The two stages avoid downloading the same content in two formats.
        """
        local = os.path.expanduser(name)
        if os.path.isdir(local):
            return Path(local)
        if os.path.exists(local):
            raise HubError(f"{name!r} is a file. Name the folder that holds it.")
        if not is_hub_id(name):
            raise NoSuchPathError(
                f"{name!r}: no such folder, and not a hub id (OWNER/NAME). Check it."
            )
        try:
            folder = self._download(name, revision, files)
        except OfflineError:
            folder = self._download(name, revision, [f for f in files if f not in _OFTEN_ABSENT])
        if patterns := rest(folder):
            self._download(name, folder.name, patterns)  # a snapshot is named after its commit
        return folder

    def _download(self, name: str, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class LateBar(tqdm):
            """A progress bar that appears after a delay, so that cached files show none."""

            def __init__(self, *args: object, **options: object) -> None:
                super().__init__(*args, **options, delay=_QUIET_SECONDS)  # type: ignore[no-untyped-call]

        # A leading "*" would match in subfolders too, where repositories keep other exports.
        at_top_only = any(pattern.startswith("*") for pattern in patterns)
        try:
            folder = snapshot_download(
                name,
                revision=revision,
                cache_dir=self.download_dir,
                token=self.token,
                allow_patterns=patterns,
                ignore_patterns=["*/*"] if at_top_only else None,
                tqdm_class=LateBar,
            )
        except Exception as error:  # huggingface_hub's HTTP library and error types vary by version
            raise _failure(f"{name!r} is not a folder", error, revision) from error
        return Path(folder)


def _other_vocabulary_files(folder: Path) -> list[str]:
    return [] if (folder / _TOKENIZER).exists() else _OLDER_VOCABULARIES


def _other_adapter_files(folder: Path) -> list[str]:
    weights = [] if (folder / layout.WEIGHTS[0]).exists() else layout.WEIGHTS[1:]
    has_tokenizer = layout.files_in(folder, layout.TOKEN_SETTINGS)
    return [*weights, *(_other_vocabulary_files(folder) if has_tokenizer else [])]


def _other_weight_files(folder: Path) -> list[str]:
    shards = _shards(folder)
    if (folder / "model.safetensors").exists() and "model.safetensors" not in shards:
        return []
    return list(map(glob.escape, shards)) or ["*.safetensors"]


def _shards(folder: Path) -> list[str]:
    weight_map = read_optional_json(folder / _INDEX).get("weight_map")
    return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []


def _failure(start: str, error: Exception, revision: str | None) -> HubError:
    from huggingface_hub import constants, errors

    message = f"{start}, and {_explain(error, revision)}"
    if constants.HF_HUB_OFFLINE:
        return OfflineError(message)
    if isinstance(error, errors.GatedRepoError):
        return GatedError(message)
    is_absent = type(error) in (errors.RepositoryNotFoundError, errors.HFValidationError)
    return NoSuchPathError(message) if is_absent else HubError(message)


def _explain(error: Exception, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            "the hub repository of that name is gated. Accept its terms on its page, and set "
            "HF_TOKEN to a token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub repository of that name has no revision {revision!r}. Check --revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "the hub has no repository of that name. Check the spelling, or set HF_TOKEN if it is "
            "private."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            "it is not in the download cache, or only in part. Check the spelling, or unset "
            "HF_HUB_OFFLINE to download it."
        )
    cause = " ".join(str(error.__cause__ or error).split())
    return (
        f"it could not be downloaded from {constants.ENDPOINT} ({cause}). Check the spelling, the "
        "network and the free space, or name a local folder."
    )
