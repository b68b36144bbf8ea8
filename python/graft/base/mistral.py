"""The names of the files that Mistral publishes in its own layout."""

import os
import re
from pathlib import Path

PARAMS = "params.json"
TEKKEN = "tekken.json"
# As patterns for a download.
VOCABULARIES = (TEKKEN, "tokenizer.model.v*")
WEIGHTS = ("consolidated*.safetensors", "consolidated.safetensors.index.json")

# The first version has no number. "m1" marks one with tokens for images.
_SENTENCEPIECE = re.compile(r"tokenizer\.model(\.v(?P<version>\d{1,2})(m\d)?)?")
_HUGGING_FACE_VOCABULARIES = ("tokenizer.json", "vocab.json", "tiktoken.model")


def is_vocabulary(path: Path) -> bool:
    is_named = path.name == TEKKEN or _SENTENCEPIECE.fullmatch(path.name) is not None
    return is_named and os.path.isfile(path)


def sentencepiece_version(path: Path) -> int:
    match = _SENTENCEPIECE.fullmatch(path.name)
    return int(match["version"] or 1) if match else 1


def newest_vocabulary(folder: Path) -> Path | None:
    """The file that mistral-common would read, whatever else the folder holds."""
    if is_vocabulary(folder / TEKKEN):
        return folder / TEKKEN
    files = sorted(filter(is_vocabulary, folder.glob("tokenizer.model*")))
    return max(files, key=sentencepiece_version, default=None)


def vocabulary_of(source: Path) -> Path | None:
    """`source` if it is one of Mistral's vocabularies, or that of a folder with no other."""
    if is_vocabulary(source):
        return source

    def has(*names: str) -> bool:
        return any(os.path.exists(source / name) for name in names)

    # Hugging Face's layout may have a tokenizer.model too.
    is_native = has(PARAMS) and not has("config.json", "tokenizer_config.json")
    if has(*_HUGGING_FACE_VOCABULARIES) or (has("tokenizer.model") and not is_native):
        return None
    return newest_vocabulary(source)
