"""The files of an adapter's folder. An adapter may also be one GGUF file, with no companions."""

import os
from collections.abc import Iterable
from pathlib import Path

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
GGUF_WEIGHTS = "*.gguf"  # read only if none of WEIGHTS is there
# The engine refuses an adapter that has one of these files, so they must be downloaded too.
OTHER_TRAINED_WEIGHTS = (
    "vit.safetensors",
    "non_lora_trainables.bin",
    "mm_projector.bin",
    "new_embeddings.safetensors",
)
VOCABULARY = (
    *("tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model"),
    *("vocab.txt", "sentencepiece.bpe.model"),
)
TOKEN_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
MODEL_CONFIG = "config.json"  # where a classifier's labels are
# sentence-transformers lists a model's modules, and gives each but the first a folder.
MODULES = "modules.json"
SENTENCE_CONFIGS = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
_MODULE_FILES = tuple(
    f"[1-9]_*/{name}" for name in (MODEL_CONFIG, "model.safetensors", "pytorch_model.bin")
)
COMPANIONS = (
    *(*VOCABULARY, *TOKEN_SETTINGS, *TEMPLATES, MODEL_CONFIG),
    *(*SENTENCE_CONFIGS, *_MODULE_FILES),
)

Stamp = tuple[tuple[str, int, int, int], ...]


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files in `folder` that match `patterns`, in the order of the patterns."""
    found: list[Path] = []
    for pattern in patterns:
        matches = sorted(folder.glob(pattern)) if "*" in pattern else [folder / pattern]
        found += filter(os.path.isfile, matches)
    return found


def stamp(
    folder: Path, patterns: Iterable[str] = (CONFIG, *WEIGHTS, GGUF_WEIGHTS, *COMPANIONS)
) -> Stamp:
    """A value that changes when a matching file is written or replaced. Empty if none exists."""
    try:
        files = [folder] if os.path.isfile(folder) else files_in(folder, patterns)
        stats = [(file.name, file.stat()) for file in files]
    except (OSError, ValueError):
        return ()
    return tuple((name, s.st_size, s.st_ino, s.st_ctime_ns) for name, s in stats)


def weight_bytes(folder: Path) -> int:
    """The size of the weights on disk, or 0 if they are not there."""
    return next((size for _, size, _, _ in stamp(folder, (*WEIGHTS, GGUF_WEIGHTS))), 0)
