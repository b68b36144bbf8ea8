"""Reads tokenizer.json into what Tokenizer.from_file gives, in less time.

That function builds three copies of the parsed file on its way to a BPE model. Here the vocabulary
and the merges go straight to the model's constructor, and the library parses only the rest.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import pydantic_core
from tokenizers import AddedToken, Tokenizer, models

from graft.files import Json, damaged, read_text
from graft.text.tokenizer_config import TOKEN_OPTIONS

_BPE_KEYS = ("type", "vocab", "merges")
_BPE_OPTIONS = (
    "dropout",
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)


def read_tokenizer_json(path: Path) -> Tokenizer:
    # Whatever is unusual is left to the library, which also says best what is wrong with a file.
    with contextlib.suppress(Exception):
        return build_bpe_tokenizer(pydantic_core.from_json(path.read_bytes(), cache_strings=False))
    text = read_text(path)
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, text, f"is not a tokenizer ({error})") from error


def build_bpe_tokenizer(stored: Json) -> Tokenizer:
    """Raises for any other model, and for an option that it does not know."""
    model = stored["model"]
    if model["type"] != "BPE" or model.keys() - {*_BPE_KEYS, *_BPE_OPTIONS}:
        raise ValueError("not a plain BPE model")
    # Added tokens get their ids from the vocabulary, so they must come after it.
    hollow: Json = stored | {"model": model | {"vocab": {}, "merges": []}, "added_tokens": []}
    tokenizer = Tokenizer.from_str(json.dumps(hollow))
    options = {name: model[name] for name in _BPE_OPTIONS if model.get(name) is not None}
    tokenizer.model = models.BPE(model["vocab"], _pairs(model["merges"]), **options)
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{name: token[name] for name in TOKEN_OPTIONS})
            for token in stored["added_tokens"]
        ]
    )
    return tokenizer


def _pairs(merges: list[Any]) -> list[Any]:
    if merges and isinstance(merges[0], str):  # as the library wrote them before version 0.20
        return [tuple(line.split(" ")) for line in merges if not line.startswith("#version")]
    return list(map(tuple, merges))
