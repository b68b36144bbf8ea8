"""The part of sentence-transformers' config that concerns text. The engine reads the rest."""

import json
from pathlib import Path

from graft.base.files import Json, read_optional_json
from graft.checkpoint.layout import MODULES
from graft.errors import CheckpointError, brief

# graft never pads, and each request decides whether to truncate.
_IDLE_KEYS = ("padding", "padding_side", "pad_to_multiple_of", "truncation", "return_tensors")


def module_paths(model: Path) -> list[str]:
    """Each module's sub-folder, which is "" for the model's own. The engine reports a bad list."""
    try:
        paths = [Path(one["path"]) for one in json.loads((model / MODULES).read_bytes())]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []
    is_inside = all(not path.is_absolute() and ".." not in path.parts for path in paths)
    return ["/".join(path.parts) for path in paths] if is_inside else []


def transformer_folder(model: Path) -> Path:
    """Early versions saved the transformer and its tokenizer in a sub-folder too."""
    return model.joinpath(*module_paths(model)[:1])


def read_template_variables(model: Path) -> Json | None:
    """The chat template's variables, or None if inputs are not laid out as messages."""
    path = transformer_folder(model) / "sentence_bert_config.json"
    config = read_optional_json(path) if model.is_dir() else {}

    def section(parent: Json, key: str) -> Json:
        value = parent.get(key) or {}
        if not isinstance(value, dict):
            raise CheckpointError(
                f"{path}: {key} must be an object, not {brief(value)}. Correct it."
            )
        return value

    processing = section(config, "processing_kwargs")
    for key in (*section(processing, "common"), *section(processing, "text")):
        if key not in _IDLE_KEYS:
            raise CheckpointError(
                f"{path}: processing_kwargs sets {brief(key)} for the tokenizer, which graft does "
                "not apply. Remove it, and set it in each request if it matters."
            )
    if "message" not in section(config, "modality_config"):
        return None
    return section(processing, "chat_template")
