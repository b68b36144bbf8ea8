"""Turns the name of a model, tokenizer or adapter into a path, downloading it if need be."""

import fnmatch
import glob
import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from graft.base import mistral
from graft.base.files import read_optional_json
from graft.base.gguf import is_gguf
from graft.checkpoint import gguf_choice, layout
from graft.checkpoint.redirects import redirected
from graft.checkpoint.sentence_config import module_paths
from graft.errors import GatedError, HubError, NoSuchPathError, OfflineError

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# OWNER/NAME:TYPE, OWNER/NAME/FILE.gguf or OWNER/NAME.
_GGUF_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<type>[\w.-]+)|/(?P<file>.+\.(?i:gguf)))?", re.ASCII
)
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
    mistral.PARAMS,
    _INDEX,
    *layout.SENTENCE_CONFIGS,
]
PICKLED_WEIGHTS = ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"]
_MODEL_FILES = [*_MODEL_CONFIGS, "model.safetensors"]
_TOKENIZER, *_OLDER_VOCABULARIES = layout.VOCABULARY
_ALL_VOCABULARIES = (*layout.VOCABULARY, *mistral.VOCABULARIES)
_TOKENIZER_FILES = [layout.MODEL_CONFIG, _TOKENIZER, *layout.TOKEN_SETTINGS, *layout.TEMPLATES]
# vLLM downloads these files only when it needs them, so a cache that vLLM filled may lack them.
_OFTEN_ABSENT = {*_MODEL_CONFIGS[2:], "chat_template.json"}
_HEADER_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
_QUIET_SECONDS = 2
_TIMEOUT_SECONDS = 30
_RANGE_RETRIES = 2
_SNAPSHOTS = "snapshots"
_MAX_DEPTH = 8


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
                timeout=_TIMEOUT_SECONDS,
                max_retries=_RANGE_RETRIES,
            ) as response:
                hf_raise_for_status(response)
                if response.status_code != 206:
                    raise OSError("it does not answer range requests")
                return response.read()
        except Exception as error:
            raise _failure(f"{file} of {self.name!r} is needed", error, self.commit) from error


@dataclass(frozen=True)
class RemoteGguf:
    """The files that make up one GGUF model of a repository."""

    snapshot: Snapshot
    parts: list[str]
    projector: str | None

    def files(self, *, with_projector: bool) -> list[str]:
        return [*self.parts, self.projector] if with_projector and self.projector else self.parts


@dataclass(frozen=True)
class Hub:
    """Resolves names to folders or GGUF files, downloading what is not local from the hub."""

    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    # Which to take where a repository has both Mistral's own files and Hugging Face's.
    wants_mistral_weights: bool = False
    wants_mistral_tokenizer: bool = False

    def model(self, name: str, revision: str | None = None, *, with_projector: bool = True) -> Path:
        name = redirected(name)
        if remote := self.remote_gguf(name, revision):
            return self._fetch_gguf(remote, revision, remote.files(with_projector=with_projector))
        if gguf := gguf_choice.local_file(name):
            return gguf
        if self.wants_mistral_weights:
            return self._resolve(name, revision, [*_MODEL_CONFIGS, *mistral.WEIGHTS])
        stages = (_other_weight_files, _pickled_files, _module_files, _pickled_module_files)
        return self._resolve(name, revision, _MODEL_FILES, *stages)

    def tokenizer(self, name: str, revision: str | None = None) -> Path:
        name = redirected(name)
        if own := self._mistral_vocabulary(name, revision):
            return own
        if layout.files_in(local := Path(os.path.expanduser(name)), _ALL_VOCABULARIES):
            return local
        if remote := self.remote_gguf(name, revision, _has_vocabulary):
            return self._fetch_gguf(remote, revision, remote.parts[:1])
        return gguf_choice.local_file(name) or self._resolve(
            name, revision, _TOKENIZER_FILES, _other_vocabulary_files, _mistral_vocabulary_files
        )

    def config(self, name: str) -> Path:
        """A config file, or a folder that need not hold the model's weights."""
        if os.path.isfile(local := os.path.expanduser(name)):
            return Path(local)
        return self._resolve(redirected(name), None, _MODEL_CONFIGS)

    def remote_gguf(
        self,
        name: str,
        revision: str | None = None,
        has_other_form: Callable[[list[str]], bool] = gguf_choice.has_other_weights,
    ) -> RemoteGguf | None:
        """None unless `name` asks for a GGUF file on the hub, or a repository has no other form."""
        match = _GGUF_NAME.fullmatch(name)
        if not match or os.path.exists(name) or os.path.exists(match["repo"]):
            return None
        repo, wanted = match["repo"], match["type"] or match["file"]
        folder, files = self._cached(repo, revision)
        if not wanted and has_other_form(files):
            return None
        try:
            folder, files = self._listed(repo, revision)
        except Exception as error:  # the cache may be enough, as it is for other formats
            if wanted and not gguf_choice.can_choose(files, wanted):
                raise _failure(f"{name!r} is not a file", error, revision) from error
        if not wanted and (has_other_form(files) or not gguf_choice.models(files)):
            return None
        first = gguf_choice.choose_model(repo, files, wanted)
        projector = gguf_choice.choose_projector(files, first)
        return RemoteGguf(
            Snapshot(repo, folder, self.token), gguf_choice.parts_of(first), projector
        )

    def adapter(self, name: str) -> Path:
        if remote := self.remote_gguf(name):
            return self._fetch_gguf(remote, None, remote.parts)
        # The engine looks into a folder itself, and takes a GGUF file only if it is the only one.
        if not os.path.isdir(os.path.expanduser(name)) and (file := gguf_choice.local_file(name)):
            return file
        files = [layout.CONFIG, layout.WEIGHTS[0], *layout.OTHER_TRAINED_WEIGHTS, *_TOKENIZER_FILES]
        return self._resolve(
            name, None, [*files, *layout.SENTENCE_CONFIGS], _other_adapter_files, _module_files
        )

    def snapshot(self, name: str, revision: str | None = None) -> Snapshot:
        folder = self._download(name, revision, _MODEL_CONFIGS)
        for stage in (_module_files, _pickled_module_files):
            if patterns := stage(folder):
                self._download(name, folder.name, patterns)
        return Snapshot(name, folder, self.token)

    def _mistral_vocabulary(self, name: str, revision: str | None) -> Path | None:
        """Mistral's own file, if `name` is one, or has one and it is wanted."""
        folder = Path(os.path.expanduser(name))
        if mistral.is_vocabulary(folder):
            return folder
        if not self.wants_mistral_tokenizer:
            return None
        if is_hub_id(name) and not os.path.exists(folder):
            folder = self._download(name, revision, list(mistral.VOCABULARIES))
        found = mistral.newest_vocabulary(folder)
        # Mistral's first tokenizer.model is read as Hugging Face's, which has the template too.
        if found and found.name not in layout.VOCABULARY:
            return found
        logger.warning("--tokenizer-mode mistral is not acted on: %r has no such file.", name)
        return None

    def _cached(self, repo: str, revision: str | None) -> tuple[Path, list[str]]:
        """The snapshot's folder in the download cache, and the files that it has."""
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                repo,
                revision=revision,
                cache_dir=self.download_dir,
                allow_patterns=[],
                local_files_only=True,
            )
        except Exception:
            return Path(), []
        return Path(folder), gguf_choice.files_under(Path(folder), _MAX_DEPTH)

    def _listed(self, repo: str, revision: str | None) -> tuple[Path, list[str]]:
        """The folder that the snapshot would be downloaded to, and its files on the hub."""
        from huggingface_hub import constants, model_info
        from huggingface_hub.file_download import repo_folder_name

        info = model_info(repo, revision=revision, token=self.token, timeout=_TIMEOUT_SECONDS)
        cache = Path(self.download_dir or constants.HF_HUB_CACHE).expanduser()
        folder = cache / repo_folder_name(repo_id=repo, repo_type="model") / _SNAPSHOTS
        return folder / str(info.sha), [file.rfilename for file in info.siblings or ()]

    def _fetch_gguf(self, remote: RemoteGguf, revision: str | None, files: list[str]) -> Path:
        folder = self._download(remote.snapshot.name, revision, list(map(glob.escape, files)))
        return folder / files[0]

    def _resolve(
        self,
        name: str,
        revision: str | None,
        files: list[str],
        *stages: Callable[[Path], list[str]],
    ) -> Path:
        """Downloads `files`, then the fallback files that each stage says are still needed.

        The stages avoid downloading the same content in two formats.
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
        for stage in stages:
            if patterns := stage(folder):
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


def downloaded_projector(model: Path) -> Path | None:
    """The projector that came with a GGUF file from the hub, which may be in a folder above it."""
    root = next((each for each in model.parents if each.match(f"models--*/{_SNAPSHOTS}/*")), None)
    if root is None or not is_gguf(model):
        return None
    files = gguf_choice.files_under(root, _MAX_DEPTH)
    projector = gguf_choice.choose_projector(files, str(model.relative_to(root)))
    return root / projector if projector else None


def _has_vocabulary(files: list[str]) -> bool:
    return any(fnmatch.filter(files, pattern) for pattern in _ALL_VOCABULARIES)


def _other_vocabulary_files(folder: Path) -> list[str]:
    return [] if (folder / _TOKENIZER).exists() else _OLDER_VOCABULARIES


def _mistral_vocabulary_files(folder: Path) -> list[str]:
    has_settings = layout.files_in(folder, (layout.MODEL_CONFIG, *layout.TOKEN_SETTINGS))
    is_whole = has_settings and layout.files_in(folder, layout.VOCABULARY)
    return [] if is_whole else [mistral.PARAMS, *mistral.VOCABULARIES]


def _other_adapter_files(folder: Path) -> list[str]:
    weights = [] if (folder / layout.WEIGHTS[0]).exists() else layout.WEIGHTS[1:]
    has_tokenizer = layout.files_in(folder, layout.TOKEN_SETTINGS)
    return [*weights, *(_other_vocabulary_files(folder) if has_tokenizer else [])]


def _other_weight_files(folder: Path) -> list[str]:
    shards = _shards(folder)
    if (folder / "model.safetensors").exists() and "model.safetensors" not in shards:
        return []
    return list(map(glob.escape, shards)) or ["*.safetensors"]


def _pickled_files(folder: Path) -> list[str]:
    files = layout.files_in(folder, ["*.safetensors"])
    return [] if any(file.name != layout.WEIGHTS[0] for file in files) else PICKLED_WEIGHTS


def _module_files(folder: Path) -> list[str]:
    """The files in the sub-folders of sentence-transformers' modules."""
    names = ("*.json", "*.txt", "*.model", "*.jinja", "model.safetensors")
    return [
        f"{glob.escape(path)}/{name}" for path in module_paths(folder) if path for name in names
    ]


def _pickled_module_files(folder: Path) -> list[str]:
    paths = (path for path in module_paths(folder) if path.endswith(("Dense", "Transformer")))
    bare = (path for path in paths if not (folder / path / "model.safetensors").exists())
    return [f"{glob.escape(path)}/{PICKLED_WEIGHTS[0]}" for path in bare]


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
