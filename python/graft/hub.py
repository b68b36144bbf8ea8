"""Turns the name of a model, tokenizer or adapter into a folder, downloading it if need be."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from graft.errors import HubError
from graft.files import read_json

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "model.safetensors",
    _INDEX,
]
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True)
class Hub:
    """Where downloads go and who asks for them. A name that is a local folder is used as it is."""

    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def model(self, name: str, revision: str | None = None) -> Path:
        return self._resolve(name, revision, _MODEL_FILES, _other_weight_files)

    def tokenizer(self, name: str, revision: str | None = None) -> Path:
        older_forms = ["vocab.json", "merges.txt", "tokenizer.model"]
        return self._resolve(
            name, revision, _TOKENIZER_FILES, _unless_present("tokenizer.json", older_forms)
        )

    def adapter(self, name: str) -> Path:
        weights = "adapter_model.safetensors"
        fallback = _unless_present(weights, ["adapter_model.bin"])
        return self._resolve(name, None, ["adapter_config.json", weights], fallback)

    def _resolve(
        self, name: str, revision: str | None, files: list[str], rest: Callable[[Path], list[str]]
    ) -> Path:
        """Fetches `files`, then whatever `rest` finds lacking, so no duplicate form is fetched."""
        local = os.path.expanduser(name)
        if os.path.isdir(local):
            return Path(local)
        if os.path.exists(local):
            raise HubError(f"{name!r} is a file. Name the folder that holds it.")
        if not _HUB_ID.fullmatch(name):
            raise HubError(f"{name!r}: no such folder, and not a hub id (OWNER/NAME). Check it.")
        folder = self._download(name, revision, files)
        if patterns := rest(folder):
            self._download(name, folder.name, patterns)  # a snapshot is named after its commit
        return folder

    def _download(self, name: str, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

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
            )
        except Exception as error:  # its HTTP library, and so its errors, vary with the version
            raise HubError(f"{name!r} is not a folder, and {_explain(error, revision)}") from error
        return Path(folder)


def _unless_present(preferred: str, others: list[str]) -> Callable[[Path], list[str]]:
    return lambda folder: [] if (folder / preferred).exists() else others


def _other_weight_files(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists():
        return []
    if (folder / _INDEX).exists():
        weight_map = read_json(folder / _INDEX).get("weight_map")
        if isinstance(weight_map, dict):
            return sorted({glob.escape(str(shard)) for shard in weight_map.values()})
    return ["*.safetensors"]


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
