"""VLLM_MODEL_REDIRECT_PATH: a file that maps model names to local folders."""

import functools
import json
import logging
import os
from pathlib import Path

from graft.errors import OptionError

logger = logging.getLogger(__name__)


def redirected(model: str) -> str:
    """The folder that the table maps `model` to, or else `model` itself."""
    path = Path(os.environ.get("VLLM_MODEL_REDIRECT_PATH", ""))
    if not path.is_file():
        return model
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
        pairs = (line.split() for line in text.splitlines() if line.strip())
        table = json.loads(text) if text.startswith("{") else dict(pairs)
    except (OSError, ValueError) as error:
        raise OptionError(
            f"VLLM_MODEL_REDIRECT_PATH: {path} must hold a JSON object, or a model's name and a "
            f"folder on each line ({error}). Correct the file."
        ) from error
    if target := table.get(model):
        _log_once(model, str(target))
    return str(target or model)


@functools.cache
def _log_once(model: str, target: str) -> None:
    logger.info("VLLM_MODEL_REDIRECT_PATH puts %r in place of %r.", target, model)
