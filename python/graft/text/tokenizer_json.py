"""Reads tokenizer.json.

Tokenizer.from_file builds three copies of a BPE vocabulary while it parses, and that is the longest
part of a server's start. So the vocabulary and merges go straight to the model's constructor, and
the library parses the rest of the file.
"""

import json
from pathlib import Path
from typing import Any

import pydantic_core
from tokenizers import AddedToken, Tokenizer, models

from graft.base.files import Json, damaged, read_text, read_utf8
from graft.text.tokenizer_config import TOKEN_OPTIONS


def read_tokenizer_json(path: Path) -> Tokenizer:
    data = read_utf8(path)
    try:
        return _build(pydantic_core.from_json(data, cache_strings=False))
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, read_text(path), f"is not a tokenizer ({error!r})") from error


def _build(stored: Json) -> Tokenizer:
    model, added = stored["model"], stored.pop("added_tokens", [])
    bpe = None
    if model.get("type") == "BPE":
        bpe = model["vocab"], _pairs(model["merges"])
        model |= {"vocab": {}, "merges": []}
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    if bpe:
        # The options as the library understood them, with its defaults.
        parsed = json.loads(tokenizer.to_str())["model"]
        names = parsed.keys() - {"type", "vocab", "merges"}
        options = {name: parsed[name] for name in names if parsed[name] is not None}
        tokenizer.model = models.BPE(*bpe, **options)
    # Added tokens get their ids from the vocabulary, so they must come after it.
    tokenizer.add_tokens(
        [AddedToken(one["content"], **{key: one[key] for key in TOKEN_OPTIONS}) for one in added]
    )
    return tokenizer


def _pairs(merges: list[Any]) -> list[Any]:
    if merges and isinstance(merges[0], str):  # as the library wrote them before version 0.20
        return [tuple(line.split(" ")) for line in merges if not line.startswith("#version")]
    return list(map(tuple, merges))
