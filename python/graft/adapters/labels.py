"""What the outputs of an adapter's score head mean."""

from dataclasses import dataclass
from pathlib import Path

from graft.base.files import read_optional_json
from graft.checkpoint.layout import CONFIG, MODEL_CONFIG
from graft.errors import AdapterError, CheckpointError, brief


@dataclass(frozen=True)
class Labels:
    problem_type: str | None = None  # as in transformers' configs


def read_labels(folder: Path, num_labels: int) -> Labels:
    """Also checks the labels' names, which the engine reads from the same files."""
    try:
        config = read_optional_json(folder / CONFIG) | read_optional_json(folder / MODEL_CONFIG)
    except CheckpointError as error:
        raise AdapterError(str(error)) from error
    ids = [str(index) for index in range(num_labels)]
    names = config.get("id2label") or dict.fromkeys(ids)
    if not isinstance(names, dict) or names.keys() != set(ids):
        raise AdapterError(
            f"{folder}: id2label is {brief(names)}, but the score head needs an object with the "
            f"keys 0 to {num_labels - 1}. Correct it or remove it."
        )
    return Labels(config.get("problem_type"))
