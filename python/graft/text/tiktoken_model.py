"""Turns Kimi's tiktoken.model into a tokenizers pipeline.

The file has only the vocabulary. The rule for words and the reserved tokens are in the checkpoint's
own Python class, which graft does not run.
"""

import base64
from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from graft.base.files import damaged, read_text
from graft.text import word_rules
from graft.text.byte_level import BYTE_OF_CHARACTER

_NUM_RESERVED = 256
_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def read_tiktoken_model(path: Path) -> tuple[Tokenizer, dict[int, AddedToken]]:
    """The pipeline, and the reserved tokens that follow the vocabulary."""
    vocab = _read_ranks(path)
    backend = ranked_pipeline(vocab, word_rules.KIMI)
    reserved = range(len(vocab), len(vocab) + _NUM_RESERVED)
    return backend, {i: AddedToken(f"<|reserved_token_{i}|>", normalized=False) for i in reserved}


def ranked_pipeline(
    vocab: dict[str, int], word_rule: str, leading: Sequence[str] = ()
) -> Tokenizer:
    """Encodes as tiktoken does with these ranks. The `leading` tokens take the first ids."""
    # tiktoken joins whichever neighbours make the token of lowest rank, so every way to cut a token
    # into two others is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    ids = {token: i for i, token in enumerate(leading)}
    ids |= {token: len(leading) + rank for token, rank in vocab.items()}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    to_words = pre_tokenizers.Split(Regex(word_rule), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def spelled(token: bytes) -> str:
    """A token as byte-level vocabularies write it."""
    return token.decode("latin-1").translate(_CHARACTER_OF_BYTE)


def _read_ranks(path: Path) -> dict[str, int]:
    text = read_text(path)
    try:
        ranks = {
            spelled(base64.b64decode(token, validate=True)): int(rank)
            for token, rank in filter(None, map(str.split, text.splitlines()))
        }
    except ValueError as error:
        raise damaged(path, text, "must have a base64 token and its rank on each line") from error
    if sorted(ranks.values()) != list(range(len(ranks))) or BYTE_OF_CHARACTER.keys() - ranks.keys():
        raise damaged(path, text, "must have every byte, and every rank from 0 once")
    return ranks
