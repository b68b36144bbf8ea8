"""Adapts a tokenizer for llguidance."""

import weakref
from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from graft.text.tokenizer import Tokenizer


def build_vocabulary(tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    """Builds a vocabulary with the detokenizer's bytes, so the grammar matches the text sent.

    The result holds only a weak reference to `tokenizer`, and must not outlive it.
    """
    return LLTokenizer(TokenizerWrapper(_Tokens(tokenizer, size, eos_token_ids)))


class _Tokens:
    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)
        self.bos_token_id = None
        self.eos_token_id = eos_token_ids[0]
        self.tokens = [tokenizer.token_bytes(token_id) for token_id in range(size)]
        self._specials = tokenizer.special_token_ids.union(eos_token_ids)
        self.special_token_ids = sorted(self._specials)
        self._smallest = {
            data: token_id
            for token_id, data in enumerate(self.tokens)
            if len(data.decode(errors="replace")) == 1 and token_id not in self._specials
        }

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that the grammar forces, as a continuation of earlier text."""
        text = data.decode()
        token_ids = self._tokenizer.encode_within_text(text)
        ordinary = [i for i in token_ids if i < len(self.tokens) and i not in self._specials]
        if b"".join(self.tokens[i] for i in ordinary) == data:
            return ordinary
        return [
            token_id for character in text for token_id in self._byte_tokens(character.encode())
        ]

    def _byte_tokens(self, character: bytes) -> list[int]:
        pieces = [character] if character in self._smallest else [bytes([b]) for b in character]
        return [self._smallest[piece] for piece in pieces if piece in self._smallest]
