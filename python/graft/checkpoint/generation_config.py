"""Sampling defaults from generation_config.json or a GGUF file, applied as vLLM applies them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft.base.files import Json, read_json, read_optional_json
from graft.base.gguf import Metadata, is_gguf
from graft.errors import CheckpointError, InvalidRequestError, OptionError
from graft.types.sampling_params import SamplingParams

_FILE = "generation_config.json"
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}
# By the name under general.sampling.
_GGUF_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class SamplingDefaults:
    # Fields of SamplingParams, for a request that leaves them out.
    values: dict[str, Any]
    # A max_new_tokens set by the operator caps every request. The model's own is only a default.
    max_tokens_cap: int | None


def load_sampling_defaults(model: Path, source: str, overrides: Json | None) -> SamplingDefaults:
    path = (model if source == "auto" else Path(os.path.expanduser(source))) / _FILE
    read = read_optional_json if source == "auto" else read_json
    if is_gguf(path.parent):
        path, read = path.parent, _read_gguf
    stored = {}
    if source != "vllm":
        try:
            stored = _sampling_fields(read(path))
        except InvalidRequestError as error:
            raise CheckpointError(
                f"{path}: {error} Correct it, or pass --generation-config vllm to ignore it."
            ) from error
    chosen = _checked_overrides(overrides or {})
    binding = chosen if source == "auto" else stored | chosen
    return SamplingDefaults(stored | chosen, binding.get("max_tokens"))


def _read_gguf(path: Path) -> Json:
    metadata = Metadata(path)
    stored = {name: metadata.get(f"general.sampling.{k}", float) for k, name in _GGUF_KEYS.items()}
    # They are stored as float32, which turns 0.6 into 0.60000002.
    return {name: float(f"{value:.7g}") for name, value in stored.items() if value is not None}


def _checked_overrides(overrides: Json) -> dict[str, Any]:
    if unknown := sorted(overrides.keys() - _FIELDS.keys()):
        raise OptionError(
            f"override_generation_config: cannot set {unknown}. It takes {', '.join(_FIELDS)}."
        )
    try:
        return _sampling_fields(overrides)
    except InvalidRequestError as error:
        raise OptionError(f"override_generation_config: {error}") from error


def _sampling_fields(config: Json) -> dict[str, Any]:
    values = {field: config[key] for key, field in _FIELDS.items() if config.get(key) is not None}
    for field in ("top_k", "max_tokens"):
        if isinstance(values.get(field), float) and values[field].is_integer():
            values[field] = int(values[field])
    SamplingParams(**values)
    return values
