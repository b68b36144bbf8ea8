"""A made-up byte-level BPE vocabulary of the model's size, so that loading it costs the same."""

import random
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NUM_SPECIAL_TOKENS = 256
MERGES_PER_TOKEN = 280_000 / 128_000  # as in Llama 3
SPACE = "\u0120"  # as byte-level BPE spells it
BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    special_tokens: list[str]
    merges: list[tuple[str, str]]

    @property
    def bos_id(self) -> int:
        return len(self.tokens)

    @property
    def eos_id(self) -> int:
        return self.bos_id + 1

    def tokenizer(self) -> Tokenizer:
        ids = {token: index for index, token in enumerate(self.tokens)}
        tokenizer = Tokenizer(models.BPE(ids, self.merges, ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(self.special_tokens)
        return tokenizer


def word_pieces(rng: random.Random, count: int) -> list[str]:
    """Returns pieces of random words, shortest first. Each part of a piece is a piece or a byte."""
    pieces: dict[str, None] = {}
    while len(pieces) < count:
        syllables = (rng.choice("bcdfghlmnprst") + rng.choice("aeiou") for _ in range(4))
        word = SPACE + "".join(syllables)
        for length in range(2, len(word) + 1):
            pieces.update((word[i : i + length], None) for i in range(len(word) - length + 1))
    return sorted(list(pieces)[:count], key=len)


def make_vocabulary(size: int) -> Vocabulary:
    rng = random.Random(0)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    num_tokens = size - NUM_SPECIAL_TOKENS
    pieces = word_pieces(rng, num_tokens - len(alphabet))
    # As in Llama 3, a token can be merged in more than one way.
    others = [(piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece) - 1)]
    merges = [(piece[:-1], piece[-1]) for piece in pieces]
    merges += rng.sample(others, round(MERGES_PER_TOKEN * num_tokens) - len(merges))
    reserved = [f"<|reserved_special_token_{i}|>" for i in range(NUM_SPECIAL_TOKENS - 2)]
    return Vocabulary(alphabet + pieces, [BOS, EOS, *reserved], merges)
