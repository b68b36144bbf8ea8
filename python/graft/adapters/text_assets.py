"""An adapter's own tokenizer and chat template, with the base model's files as the fallback."""

import hashlib
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

from graft.base import mistral
from graft.base.gguf import is_gguf
from graft.checkpoint.layout import (
    MODEL_CONFIG,
    TEMPLATES,
    TOKEN_SETTINGS,
    VOCABULARY,
    files_in,
)
from graft.errors import AdapterError, CheckpointError
from graft.parsers.detection import CheckpointFormats, detect_formats
from graft.text.chat_template import ChatTemplate, has_chat_template, load_chat_template
from graft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextAssets:
    folder: Path  # or the GGUF file that has the templates
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    formats: CheckpointFormats


def formats_of(tokenizer: Tokenizer, template: ChatTemplate) -> CheckpointFormats:
    response_template = tokenizer.settings.get("response_template")
    return detect_formats(template.all_sources, response_template, tokenizer.special_ids_by_text)


class TextAssetCache:
    """Loads each adapter's TextAssets.

    Trainers save a copy of the tokenizer with every adapter, so identical files share one
    Tokenizer.
    """

    def __init__(self, base: TextAssets, template_override: str | None) -> None:
        self.base = base
        self._base_source = base.tokenizer.source
        self._template_override = template_override
        self._tokenizers = weakref.WeakValueDictionary[str, Tokenizer]()
        self._base_digest: str | None = None
        self._lock = threading.Lock()

    def load(self, folder: Path) -> tuple[TextAssets, str]:
        """The assets for an adapter's requests, and a digest of its tokenizer and templates."""
        own = files_in(folder, (*VOCABULARY, *TOKEN_SETTINGS, *TEMPLATES))
        if not own:
            return self.base, ""
        try:
            tokenizer, digest = self._tokenizer(folder)
            source = folder if has_chat_template(folder) else self.base.folder
            template = load_chat_template(
                source, tokenizer.special_tokens_map, self._template_override
            )
            digest += _digest(files_in(folder, TEMPLATES))
        except (CheckpointError, OSError) as error:
            raise AdapterError(str(error)) from error
        return TextAssets(folder, tokenizer, template, formats_of(tokenizer, template)), digest

    def warnings_of(self, assets: TextAssets) -> list[str]:
        """Warns if the adapter's tokenizer was saved with a training setting that appends EOS."""
        if not _appends_eos(assets.tokenizer) or _appends_eos(self.base.tokenizer):
            return []
        return [
            "Its tokenizer puts the end token after every plain prompt, as add_eos_token does in "
            "training, and the model's does not. Remove the tokenizer's files from its folder, or "
            "send add_special_tokens: false."
        ]

    def _tokenizer(self, folder: Path) -> tuple[Tokenizer, str]:
        files = self._tokenizer_files(folder)
        digest = _digest(files)
        with self._lock:
            if self._base_digest is None:
                self._base_digest = _digest(self._tokenizer_files(self._base_source))
                self._tokenizers[self._base_digest] = self.base.tokenizer
            tokenizer = self._tokenizers.get(digest)
            if tokenizer is None:
                gguf = self._base_source if is_gguf(self._base_source) else None
                tokenizer = self._tokenizers[digest] = _tokenizer_of(files, folder, gguf)
        return tokenizer, digest

    def _tokenizer_files(self, folder: Path) -> list[Path]:
        base = self._base_source
        vocabulary = files_in(folder, VOCABULARY) or files_in(base, VOCABULARY)
        if not files_in(folder, VOCABULARY) and (own := mistral.vocabulary_of(base)):
            vocabulary = [own]
        settings = {f.name: f for one in (base, folder) for f in files_in(one, TOKEN_SETTINGS)}
        if files_in(folder, TOKEN_SETTINGS[:1]):
            # The base's legacy token files must not override the adapter's tokenizer_config.json.
            settings = {file.name: file for file in files_in(folder, TOKEN_SETTINGS)}
        return [*vocabulary, *settings.values(), *files_in(base, [MODEL_CONFIG])]


def _appends_eos(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("a")[-1:] != tokenizer.encode("a", add_special_tokens=False)[-1:]


def _tokenizer_of(files: list[Path], folder: Path, gguf: Path | None) -> Tokenizer:
    with tempfile.TemporaryDirectory(prefix="graft-tokenizer-") as joined:
        for file in files:
            Path(joined, file.name).symlink_to(file.absolute())
        try:
            return Tokenizer(Path(joined), gguf)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(joined, str(folder))) from error


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.name}:{file.stat().st_size}:".encode())
        digest.update(file.read_bytes())
    return digest.hexdigest()
