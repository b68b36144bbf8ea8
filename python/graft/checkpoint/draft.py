"""Turns the draft model that --speculative-config names into a path for the engine."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graft.base.files import read_optional_json
from graft.checkpoint.hub import Hub
from graft.errors import CheckpointError, GraftError

logger = logging.getLogger(__name__)

# Models of one family may give a few reserved ids other names.
_MAX_SHARE_RENAMED = 0.01


def with_local_draft(
    config: dict[str, Any], hub: Hub, find_tokenizer: Callable[[], Path]
) -> dict[str, Any]:
    """Downloads the draft if need be. If it cannot be used, warns and returns an empty config.

    `find_tokenizer` gives the target's.
    """
    name, revision = config.get("model"), config.get("revision")
    method = str(config.get("method") or "draft_model")
    is_network = method in ("draft_model", "eagle3", "mtp") or method.endswith("_mtp")
    if not is_network or not isinstance(name, str) or name in ("", "ngram", "[ngram]", "ngram_gpu"):
        return config
    revision = None if revision is None else str(revision)
    try:
        path = hub.model(name, revision, with_projector=False)
        if method == "draft_model":
            tokens = _read_tokens(lambda: hub.tokenizer(name, revision))
            _require_same_tokens(name, tokens, _read_tokens(find_tokenizer))
    except GraftError as error:
        logger.warning("graft runs without speculation, which changes no output. %s", error)
        return {}
    return config | {"model": str(path)}


def _read_tokens(find_tokenizer: Callable[[], Path]) -> dict[int, str]:
    """By id. Empty where there is no tokenizer.json, which a draft does not need."""
    try:
        folder = find_tokenizer()
        model = (
            read_optional_json(folder / "tokenizer.json").get("model") if folder.is_dir() else None
        )
    except GraftError:
        return {}
    vocab = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(vocab, dict):
        return {}
    return {index: token for token, index in vocab.items() if isinstance(index, int)}


def _require_same_tokens(name: str, draft: dict[int, str], target: dict[int, str]) -> None:
    """Either may have more tokens than the other."""
    shared = sorted(draft.keys() & target.keys())
    renamed = [index for index in shared if draft[index] != target[index]]
    if len(renamed) > _MAX_SHARE_RENAMED * len(shared):
        first = renamed[0]
        raise CheckpointError(
            f"The draft model {name!r} has another vocabulary: {len(renamed)} of {len(shared)} ids "
            f"differ, such as {first}, which is {draft[first]!r} there and {target[first]!r} in "
            "the model. Use a draft with the model's tokenizer."
        )
